"""How far a quantized causal language model is from its float original."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from .calibration import blocks, temporary
from .calibration.data import sources
from .errors import CalibrationError, UsageError, describe
from .integrations.pytorch import tree_map_only
from .nn.linear import Linear
from .progress import track
from .weight import row_blocks

_LAYER_TOKENS = 2048  # enough to rank layers, which costs a third forward pass


@dataclass(frozen=True)
class LayerLoss:
    """The error that one quantized layer makes on the float model's inputs.

    For each token, the norm of the error is divided by that of the float output. ``error`` is the
    root mean square of those ratios.
    """

    name: str
    scheme: str
    error: float


@dataclass(frozen=True)
class Evaluation:
    """A model's scores, averaged over every token but the first of each window.

    Attributes:
        kl: the divergence of the model from the reference, in nats per token.
        agreement: the share of tokens for which both models' first choice is the same.
        layers: the error of each layer, largest first.
    """

    tokens: int
    perplexity: float
    float_perplexity: float | None = None
    kl: float | None = None
    agreement: float | None = None
    layers: tuple[LayerLoss, ...] = ()


def read_windows(
    model: nn.Module, data: Any, tokenizer: Any, samples: int | None, length: int | None
) -> list[Tensor]:
    """The windows of token ids, each [1, length], that ``evaluate`` scores."""
    config = getattr(model, "config", None)
    generates = hasattr(model, "can_generate") and model.can_generate()  # type: ignore[operator]
    if not generates or getattr(config, "is_encoder_decoder", False):
        raise UsageError(
            f"Perplexity needs a causal language model, and {type(model).__name__} is not one. "
            "Give a model that continues text."
        )
    for name, value, least in (("samples", samples, 1), ("length", length, 2)):
        if value and (not isinstance(value, Integral) or value < least):
            raise UsageError(f"{name} cannot be {value!r}. Use an integer of {least} or more.")
    found = sources.samples(model, data, tokenizer, length, samples or None)
    windows = [s.kwargs["input_ids"] for s in found if s.joins and s.tokens > 1]
    if not windows:
        raise CalibrationError("The data has no run of two tokens to score. Give a longer text.")
    return windows


def evaluate(
    model: nn.Module,
    data: Any,
    reference: nn.Module | None = None,
    *,
    tokenizer: Any = None,
    samples: int | None = 16,
    length: int | None = None,
) -> Evaluation:
    """Score ``model`` on ``data``, and compare it with the float model ``reference``, if given.

    ``data`` is anything that ``apply`` takes as ``calibration``, other than "self". Text is cut
    into windows of ``length`` tokens that do not overlap. The first ``samples`` are scored, or
    with None or 0, all.
    """
    windows = read_windows(model, data, tokenizer, samples, length)
    sums = torch.zeros(4, dtype=torch.float64, device="cpu")
    losses = _Losses(model, reference)
    tokens = 0
    with (
        temporary.evaluating(model),
        temporary.evaluating(model if reference is None else reference),
    ):
        for window in track(windows, "Evaluating", "window"):
            logits, exact = _logits(model, window), None
            if reference is not None:
                compared = losses.twins if tokens < _LAYER_TOKENS else ()
                with temporary.intercepted(compared, losses.call):
                    exact = _logits(reference, window).to(logits.device)
            sums += _score(logits, exact, window[0, 1:].to(logits.device))
            tokens += len(logits)
    loss, float_loss, kl, agreement = sums / tokens
    if reference is None:
        return Evaluation(tokens, float(loss.exp()))
    ours, theirs = float(loss.exp()), float(float_loss.exp())
    return Evaluation(tokens, ours, theirs, float(kl), float(agreement), losses.ranked())


def _logits(model: Any, window: Tensor) -> Tensor:
    """The logits [length - 1, vocabulary] for the tokens whose successor is in the window."""
    try:
        logits: Tensor = model(input_ids=window.to(model.device), use_cache=False).logits
    except RuntimeError as error:
        if "can't allocate memory" not in str(error):  # torch has no class for this on a CPU
            raise
        raise UsageError(
            f"A window of {window.numel():,} tokens does not fit in memory ({describe(error)}). "
            "Choose a shorter length."
        ) from error
    return logits[0, :-1]


def _score(logits: Tensor, exact: Tensor | None, targets: Tensor) -> Tensor:
    """The sums of the model's loss, the reference's loss, KL, and agreement."""
    if exact is not None and exact.shape != logits.shape:
        raise UsageError(
            f"The model has a vocabulary of {logits.shape[1]} and the reference one of "
            f"{exact.shape[1]}. The reference must be the float model that was quantized."
        )
    sums = torch.zeros(4, dtype=torch.float64, device="cpu")
    for rows in row_blocks(len(logits), logits.shape[1], logits.device):
        ours = logits[rows].float().log_softmax(1)
        sums[0] -= float(ours.gather(1, targets[rows, None]).sum())
        if exact is not None:
            theirs = exact[rows].float().log_softmax(1)
            probs = theirs.exp()
            sums[1] -= float(theirs.gather(1, targets[rows, None]).sum())
            sums[2] += float((probs * (theirs - ours)).masked_fill_(probs == 0, 0).sum())
            sums[3] += int((ours.argmax(1) == theirs.argmax(1)).sum())
    return sums


class _Losses:
    """Gives each quantized layer the inputs of its float twin, and compares their outputs.

    A layer with no twin, such as one expert of many, is measured with its nearest parent that has.
    """

    def __init__(self, model: nn.Module, reference: nn.Module | None) -> None:
        self.twins: dict[nn.Module, tuple[str, str, nn.Module, torch.device]] = {}
        self.sums: dict[nn.Module, tuple[float, int]] = {}
        modules = () if reference is None else reference.named_modules()
        floats = {name: m for name, m in modules if type(m).forward is not nn.Module.forward}
        for name, layer in model.named_modules():
            if isinstance(layer, Linear) and floats.get(name) is not layer:
                while name and name not in floats:
                    name = name.rpartition(".")[0]
                if name:
                    ours = model.get_submodule(name)
                    self.twins[floats[name]] = (name, str(layer.scheme), ours, layer.spec.device)

    def call(
        self, twin: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        name, _, layer, device = self.twins[twin]
        result = forward(*args, **kwargs)
        # The reference may be elsewhere, as when only the quantized model fits on the card.
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
        exact, ours = blocks.first_tensor(result), blocks.first_tensor(layer(*args, **kwargs))
        if exact is not None and ours is not None:
            if exact.shape != ours.shape:
                raise UsageError(
                    f"{name!r} has another shape in the reference, which must be the float model "
                    "that was quantized."
                )
            exact = exact.to(ours.device, torch.float32)
            errors = (ours.float() - exact).norm(dim=-1) / exact.norm(dim=-1).clamp(min=1e-30)
            total, count = self.sums.get(twin, (0.0, 0))
            self.sums[twin] = total + float(errors.square().sum()), count + errors.numel()
        return result

    def ranked(self) -> tuple[LayerLoss, ...]:
        losses = [
            LayerLoss(*self.twins[twin][:2], math.sqrt(total / count))
            for twin, (total, count) in self.sums.items()
            if count
        ]
        return tuple(sorted(losses, key=lambda loss: (not math.isnan(loss.error), -loss.error)))
