"""Calibration text that a causal language model writes itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import CalibrationError
from ..integrations import distributed
from ..model.plan import Target
from ..progress import track
from . import temporary
from .data.batches import blamed
from .data.inputs import Inputs
from .data.sources import MOST_TOKENS, too_many

_TEXTS = 128
_LENGTH = 256  # a token's cost, and the cache, grow with the length of its text


def can_write(model: Any) -> bool:
    """Whether ``model`` is a causal language model."""
    generates = hasattr(model, "can_generate") and model.can_generate()
    return bool(generates) and not Inputs(model).has_decoder_input


def generate_texts(
    model: Any,
    targets: Sequence[Target],
    device: torch.device,
    texts: int | None,
    length: int | None,
) -> dict[str, Tensor]:
    """This process's share of ``texts`` texts, as model inputs, sampled at a temperature of 1.

    Each starts from a random token, so that they cover many subjects. Every other text has the
    model's BOS token before that, if there is one.
    """
    inputs = Inputs(model)
    if not can_write(model) or inputs.vocabulary is None:
        raise CalibrationError(
            f'Calibrating on "self" needs a causal language model, and {type(model).__name__} is '
            "not one. Calibrate on data instead."
        )
    texts = texts or _TEXTS
    length = max(2, min(length or _LENGTH, inputs.positions or _LENGTH))
    if texts * length > MOST_TOKENS:
        raise too_many(length, "all of which the model would have to write")
    generator = torch.Generator().manual_seed(0)
    draws = torch.rand(texts, length, generator=generator, device="cpu", dtype=torch.float32)
    prompts = (draws[:, :2] * inputs.vocabulary).long().clamp_(max=inputs.vocabulary - 1)
    has_bos = torch.zeros(texts, dtype=torch.bool, device="cpu")
    if isinstance(inputs.bos, int) and 0 <= inputs.bos < inputs.vocabulary:
        has_bos[::2] = True
        prompts[has_bos, 0] = inputs.bos
    mine = torch.arange(texts, device="cpu")[distributed.rank() % texts :: distributed.count()]
    widest = max((target.spec.in_features for target in targets), default=1)
    step = min(64, max(8, (1 << 18) // widest))  # a wider model has a larger cache for each text
    written = []
    for rows in track(mine.split(step), "Writing calibration text", "batch"):
        sampler = _Sampler(draws[rows].to(device), prompts[rows, 1], has_bos[rows])
        written.append(_generate(model, prompts[rows, :1].to(device), sampler).cpu())
    ids = torch.cat(written)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


class _Sampler:
    """A logits processor that samples with the given draws, not with torch's global generator."""

    def __init__(self, draws: Tensor, second_tokens: Tensor, has_bos: Tensor) -> None:
        self.draws = draws
        self.second_tokens, self.has_bos = second_tokens.to(draws.device), has_bos.to(draws.device)

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        totals = scores.float().softmax(1).cumsum(1)
        if not totals[:, -1].isfinite().all():
            raise CalibrationError(
                "The model's logits hold NaN or inf, so it cannot write calibration text. "
                "If it overflows in float16, load it in bfloat16 or float32; otherwise its "
                "weights are damaged, so fetch them again."
            )
        position = ids.shape[1]
        chosen = torch.searchsorted(totals, self.draws[:, position, None] * totals[:, -1:])
        if position == 1:
            chosen = torch.where(self.has_bos[:, None], self.second_tokens[:, None], chosen)
        return torch.zeros_like(scores).scatter_(1, chosen.clamp_(max=scores.shape[1] - 1), 1)


def _generate(model: Any, prompts: Tensor, sampler: _Sampler) -> Tensor:
    from transformers import GenerationConfig, LogitsProcessorList

    # The model's own settings would stop at the end of a text, and bend its distribution.
    settings = GenerationConfig(max_length=sampler.draws.shape[1])
    with (
        blamed("The model cannot write its own calibration text", "Calibrate on data instead."),
        temporary.overridden([(vars(model), "generation_config", settings)]),
    ):
        written: Tensor = model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            logits_processor=LogitsProcessorList([sampler]),
        )
    return written
