"""Sum what the passes hold at a layer into a Hessian and a drift term."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..errors import CalibrationError
from ..integrations import distributed
from ..selection import layer_name
from .streams import Pair

_STRIP = 192  # rows of XᵀX in one product: narrow strips skip nearly half of a symmetric matrix


@dataclass(frozen=True)
class Statistics:
    """Sums over the tokens of a layer's inputs X in the quantized pass, and F in the float one.

    Attributes:
        product: XᵀX [in, in].
        cross: for each half of the tokens, (F - X)ᵀX [2, in, in] if ``shareable``, or else
            EᵀX [2, out, in], where E is what the outputs lack. None if the layer does not aim.
        shareable: nothing here depends on the layer's weight.
        sources: the tensors that were summed, with their versions.
    """

    tokens: int
    product: Tensor
    cross: Tensor | None
    shareable: bool
    sources: list[tuple[weakref.ref[Tensor], int]]

    def drift(self, weight: Tensor, rows: slice) -> Tensor:
        """EᵀX [2, rows, in] for some rows of the layer's ``weight``."""
        assert self.cross is not None
        return weight[rows].float() @ self.cross if self.shareable else self.cross[:, rows]

    def describes(self, inputs: Sequence[Tensor]) -> bool:
        """Whether ``inputs`` are the very tensors that were summed."""
        return len(inputs) == len(self.sources) and all(
            source() is tensor and version == tensor._version
            for (source, version), tensor in zip(self.sources, inputs, strict=True)
        )


def inputs_at(layer: nn.Module, pairs: Sequence[Pair]) -> list[Tensor]:
    """The inputs of every pass that waits at ``layer``."""
    return [s.input for pair in pairs for s in pair if s.stop is layer and s.input is not None]


def collect(
    name: str, layer: nn.Module, weight: Tensor, pairs: Sequence[Pair], aims: bool, writes: bool
) -> Statistics:
    """Sum over every process's passes that wait at ``layer``, or raise if they are not finite.

    Args:
        aims: both passes hold the same tokens in the same rows, so they can be compared.
        writes: the layer's output is added to the residual stream, whose drift it can undo.
    """
    outputs, width = weight.shape
    shareable = not aims or (not writes and width <= 2 * outputs)
    weight = weight if shareable else weight.float()
    product = weight.new_zeros(width, width, dtype=torch.float32)
    cross = product.new_zeros(2, width if shareable else outputs, width) if aims else None
    tokens = 0
    for pair in pairs:
        given = pair.rounded.input
        if pair.rounded.stop is not layer or given is None:
            continue
        real = pair.batch.real_rows(given)
        x = _rows(given, real, product)
        if not len(x):
            continue
        tokens += len(x)
        for start in range(0, width, _STRIP):
            strip = slice(start, start + _STRIP)
            product[strip, start:].addmm_(x[:, strip].T, x[:, start:])
        if cross is not None:
            assert pair.exact.input is not None
            lack = _rows(pair.exact.input, real, product) - x
            if not shareable:
                lack = nn.functional.linear(lack, weight)
            if writes and pair.drift is not None:
                lack += _rows(pair.drift, real, product)
            middle = (len(x) + tokens % 2) // 2
            cross[0].addmm_(lack[:middle].T, x[:middle])
            cross[1].addmm_(lack[middle:].T, x[middle:])
    product.triu_().add_(product.triu(1).T)
    for total in (product, cross):
        if total is not None:
            distributed.add_up(total)
            if not total.isfinite().all():
                raise CalibrationError(
                    f"The inputs of {layer_name(name)} hold NaN or inf, or are too large to "
                    "square, so nothing was quantized. Remove such values from the calibration "
                    "data; if the model overflows in float16, load it in bfloat16 or float32."
                )
    # A tensor made in inference mode has no version, so a write to it would go unseen.
    sources = [
        (weakref.ref(x), x._version) for x in inputs_at(layer, pairs) if not x.is_inference()
    ]
    return Statistics(sum(distributed.gather(tokens)), product, cross, shareable, sources)


def _rows(tensor: Tensor, real: Tensor | None, like: Tensor) -> Tensor:
    rows = tensor.reshape(-1, tensor.shape[-1]).to(like)
    return rows if real is None else rows[real.to(rows.device)]
