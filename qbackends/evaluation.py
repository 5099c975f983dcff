"""How far a quantized model is from its float original."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import chain
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from .calibration import blocks, temporary
from .calibration.data import batches, sources
from .calibration.data.batches import Batch
from .errors import CalibrationError, Error, UsageError, describe, warn
from .integrations import sentence_transformers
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
    """A model's scores. Those that do not apply to its kind are None.

    A causal language model's are averaged over every token but the first of each window. Any other
    model's are averaged over the vectors that it outputs, for each text or for each token.

    Attributes:
        kl: the divergence of the model's predictions from the reference's, in nats.
        agreement: the share of predictions for which both models' first choice is the same.
        layers: the error of each layer, largest first.
        output: the name of the output that was compared, if the model is not causal.
        output_error: the norm of that output's error, divided by the norm of the reference's.
        cosine: the mean cosine similarity of its vectors to the reference's, unless it is logits.
    """

    tokens: int
    perplexity: float | None
    float_perplexity: float | None = None
    kl: float | None = None
    agreement: float | None = None
    layers: tuple[LayerLoss, ...] = ()
    output: str | None = None
    output_error: float | None = None
    cosine: float | None = None


def is_causal(model: Any) -> bool:
    """Whether ``model`` continues text, and so has a perplexity."""
    generates = hasattr(model, "can_generate") and model.can_generate()
    return generates and not getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def read_samples(
    model: nn.Module, data: Any, tokenizer: Any, samples: int | None, length: int | None
) -> list[Batch]:
    """The samples that ``evaluate`` scores."""
    for name, value, least in (("samples", samples, 1), ("length", length, 2)):
        if value and (not isinstance(value, Integral) or value < least):
            raise UsageError(f"{name} cannot be {value!r}. Use an integer of {least} or more.")
    found = sources.samples(model, data, tokenizer, length, samples or None)
    if not is_causal(model):
        return batches.join(found)
    if not (windows := [sample for sample in found if sample.joins and sample.tokens > 1]):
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

    A causal language model is scored by its predictions of the next token. Any other model, such as
    an encoder, is scored by how far its outputs move, and so needs ``reference``.

    ``data`` is anything that ``apply`` takes as ``calibration``, other than "self". Text is cut
    into windows of ``length`` tokens that do not overlap. The first ``samples`` are scored, or
    with None or 0, all.
    """
    for given in (model, model if reference is None else reference):
        if not isinstance(given, nn.Module):
            raise UsageError(
                f"evaluate takes each model as a torch.nn.Module, not a {type(given).__name__}. "
                "To open a checkpoint, use qbackends.load."
            )
    if reference is None and not is_causal(model):
        raise UsageError(
            f"{type(model).__name__} is not a causal language model, so it is scored by how far "
            "its outputs are from the float model's. Give that model as the reference."
        )
    found = read_samples(model, data, tokenizer, samples, length)
    if reference is model:
        warn(
            "The reference is the model itself, so the score is perfect. apply works in place: "
            "quantize a copy.deepcopy of the float model, or load that model again."
        )
    with (
        temporary.evaluating(model),
        temporary.evaluating(model if reference is None else reference),
    ):
        if reference is None or is_causal(model):
            return _score_text(model, reference, [sample.kwargs["input_ids"] for sample in found])
        return _compare_outputs(model, reference, found)


def _score_text(model: nn.Module, reference: nn.Module | None, windows: list[Tensor]) -> Evaluation:
    if hasattr(reference, "can_generate") and not is_causal(reference):
        raise _not_the_original(f"The reference, a {type(reference).__name__}, continues no text")
    sums = torch.zeros(4, dtype=torch.float64, device="cpu")
    losses = _Losses(model, reference)
    tokens = 0
    for window in track(windows, "Evaluating", "window"):
        logits, exact = _logits(model, window), None
        if reference is not None:
            with losses.measuring(tokens):
                exact = _reference_logits(reference, window).to(logits.device)
        sums += _score(logits, exact, window[0, 1:].to(logits.device))
        tokens += len(logits)
    loss, float_loss, kl, agreement = sums / tokens
    if reference is None:
        return Evaluation(tokens, float(loss.exp()))
    ours, theirs = float(loss.exp()), float(float_loss.exp())
    return Evaluation(tokens, ours, theirs, float(kl), float(agreement), losses.ranked())


def _compare_outputs(model: nn.Module, reference: nn.Module, samples: list[Batch]) -> Evaluation:
    losses = _Losses(model, reference)
    sums = torch.zeros(5, dtype=torch.float64, device="cpu")
    tokens = vectors = 0
    for batch in track(samples, "Evaluating", "batch"):
        name, ours = _output(model, batch)
        with losses.measuring(tokens):
            float_name, exact = _output(reference, batch)
        if (name, ours.shape) != (float_name, exact.shape):
            raise _not_the_original(
                f"The model gives {name} of shape {list(ours.shape)}, and the reference "
                f"{float_name} of shape {list(exact.shape)}"
            )
        for rows in row_blocks(len(ours), ours.shape[1], ours.device):
            sums += _distances(ours[rows].float(), exact[rows].to(ours.device, torch.float32))
        tokens, vectors = tokens + batch.tokens, vectors + len(ours)
    error = float((sums[0] / sums[1]).sqrt()) if sums[0] else 0.0
    cosine, kl, agreement = (sums[2:] / vectors).tolist()
    result = Evaluation(tokens, None, layers=losses.ranked(), output=name, output_error=error)
    if ours.shape[1] == 1:  # a single score has neither a direction nor a distribution
        return result
    problem = getattr(getattr(reference, "config", None), "problem_type", None)
    if name.endswith(("logits", "scores")) and problem in (None, "single_label_classification"):
        return replace(result, kl=kl, agreement=agreement)
    return replace(result, cosine=cosine)


def _output(model: nn.Module, batch: Batch) -> tuple[str, Tensor]:
    """The name of the model's main output, and its vectors [count, width] without padding."""
    tensors = chain(model.parameters(), model.buffers())
    device = next((tensor.device for tensor in tensors if not tensor.is_meta), torch.device("cpu"))
    try:
        result = batch.run(model, device)
    except (Error, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise CalibrationError(
            f"{type(model).__name__} fails on a batch of the data ({batch}): {describe(error)}. "
            "Give inputs that its forward accepts, or a shorter length if memory ran out."
        ) from error
    named = result if isinstance(result, Mapping) else {"output": result}
    outputs = {str(k): t for k, v in named.items() if (t := blocks.first_tensor(v)) is not None}
    if sentence_transformers.is_model(model):
        outputs = {key: outputs[key] for key in sentence_transformers.OUTPUTS if key in outputs}
    if not outputs:
        raise UsageError(
            f"{type(model).__name__} returns no float tensor to compare. Evaluate the part of it "
            "that does, against the same part of the reference."
        )
    if {"start_logits", "end_logits"} <= outputs.keys():  # each is a choice among the tokens
        return "span logits", torch.cat([outputs["start_logits"], outputs["end_logits"]])
    name = "logits" if "logits" in outputs else next(iter(outputs))
    output = outputs[name] if outputs[name].ndim > 1 else outputs[name].reshape(-1, 1)
    real = batch.real_rows(output)
    rows = output.flatten(1) if output.ndim > 3 else output.flatten(0, -2)  # an image is one vector
    return name, rows if real is None else rows[real.to(rows.device)]


def _distances(ours: Tensor, exact: Tensor) -> Tensor:
    """The sums of the squared error, the reference's squares, cosines, KL, and agreement."""
    terms = (
        (ours - exact).square(),
        exact.square(),
        nn.functional.cosine_similarity(ours, exact, dim=1),
        _kl(ours.log_softmax(1), exact.log_softmax(1)),
        ours.argmax(1) == exact.argmax(1),
    )
    return torch.tensor([float(term.sum()) for term in terms], dtype=torch.float64, device="cpu")


def _kl(ours: Tensor, exact: Tensor) -> Tensor:
    """The terms of the KL divergence, from log-probabilities."""
    probs = exact.exp()
    return (probs * (exact - ours)).masked_fill_(probs == 0, 0)


def _not_the_original(cause: str) -> UsageError:
    return UsageError(f"{cause}. The reference must be the float model that was quantized.")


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


def _reference_logits(reference: nn.Module, window: Tensor) -> Tensor:
    """The reference may be any module that is called as the model is, such as a wrapper."""
    try:
        return _logits(reference, window)
    except (AttributeError, TypeError) as error:
        raise _not_the_original(
            f"The reference, a {type(reference).__name__}, gives no logits ({describe(error)})"
        ) from error


def _score(logits: Tensor, exact: Tensor | None, targets: Tensor) -> Tensor:
    """The sums of the model's loss, the reference's loss, KL, and agreement."""
    if exact is not None and exact.shape != logits.shape:
        raise _not_the_original(
            f"The model has a vocabulary of {logits.shape[1]} and the reference one of "
            f"{exact.shape[1]}"
        )
    sums = torch.zeros(4, dtype=torch.float64, device="cpu")
    for rows in row_blocks(len(logits), logits.shape[1], logits.device):
        ours = logits[rows].float().log_softmax(1)
        sums[0] -= float(ours.gather(1, targets[rows, None]).sum())
        if exact is not None:
            theirs = exact[rows].float().log_softmax(1)
            sums[1] -= float(theirs.gather(1, targets[rows, None]).sum())
            sums[2] += float(_kl(ours, theirs).sum())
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

    def measuring(self, tokens: int) -> AbstractContextManager[None]:
        """Measure the layers during a call of the reference, unless ``tokens`` were enough."""
        return temporary.intercepted(self.twins if tokens < _LAYER_TOKENS else (), self.call)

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
                raise _not_the_original(f"{name!r} has another shape in the reference")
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
