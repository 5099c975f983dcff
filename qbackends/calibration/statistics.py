"""Sum the inputs of the passes that wait at a layer into its statistics."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..errors import CalibrationError
from ..integrations import distributed
from ..methods.base import Statistics
from ..model.plan import Target
from ..selection import layer_name
from .passes import Pair

_STRIP = 192  # rows of XᵀX in one matmul: narrow strips skip nearly half of a symmetric matrix


def inputs_at(layer: nn.Module, pairs: Sequence[Pair]) -> list[Tensor]:
    """The inputs of every pass that waits at ``layer``."""
    return [p.input for pair in pairs for p in pair if p.stop is layer and p.input is not None]


def collect(
    target: Target, weight: Tensor, pairs: Sequence[Pair], with_drift: bool, is_residual: bool
) -> Statistics:
    """Sum over every process's passes that wait at ``target``, or raise if they are not finite.

    Args:
        with_drift: both passes hold the same tokens in the same rows, so they can be compared.
        is_residual: the layer's output is added to the residual stream, whose drift it can undo.
    """
    outputs, width = weight.shape
    shareable = not with_drift or (not is_residual and width <= 2 * outputs)
    weight = weight if shareable else weight.float()
    gram = weight.new_zeros(width, width, dtype=torch.float32)
    cross = gram.new_zeros(2, width if shareable else outputs, width) if with_drift else None
    tokens = 0
    for pair in pairs:
        given = pair.quantized.input
        if pair.quantized.stop is not target.module or given is None:
            continue
        real = pair.batch.real_rows(given)
        x = _rows(given, real, gram)
        if not len(x):
            continue
        tokens += len(x)
        for start in range(0, width, _STRIP):
            strip = slice(start, start + _STRIP)
            gram[strip, start:].addmm_(x[:, strip].T, x[:, start:])
        if cross is not None:
            assert pair.float.input is not None
            drift = _rows(pair.float.input, real, gram) - x
            if not shareable:
                drift = nn.functional.linear(drift, weight)
            if is_residual and pair.drift is not None:
                drift += _rows(pair.drift, real, gram)
            middle = (len(x) + tokens % 2) // 2
            cross[0].addmm_(drift[:middle].T, x[:middle])
            cross[1].addmm_(drift[middle:].T, x[middle:])
    gram.triu_().add_(gram.triu(1).T)
    for total in (gram, cross):
        if total is not None:
            distributed.add_up(total)
            if not total.isfinite().all():
                raise CalibrationError(
                    f"The inputs of {layer_name(target.name)} hold NaN or inf, or are too large to "
                    "square, so nothing was quantized. Remove such values from the calibration "
                    "data; if the model overflows in float16, load it in bfloat16 or float32."
                )
    tokens = sum(distributed.gather(tokens))
    return Statistics(gram.diagonal(), gram, tokens, cross, shareable, bool(target.tied))


def _rows(tensor: Tensor, real: Tensor | None, like: Tensor) -> Tensor:
    rows = tensor.reshape(-1, tensor.shape[-1]).to(like)
    return rows if real is None else rows[real.to(rows.device)]
