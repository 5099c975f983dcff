"""Fit a scheme's grid to groups of weights, and round onto it.

A grid is a float32 scale and a zero point. For a scheme with offsets, ``zeros`` holds the offsets.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import bitpack
from ..codebooks import MULTIPLIERS, Multipliers, largest
from ..constants import divide, table
from ..scheme import Scheme
from ..weight import QuantWeight, narrowed


def grouped(weight: Tensor, scheme: Scheme) -> Tensor:
    """Reshape [rows, in] to [rows, groups, size]. Padding is zero, which every grid holds."""
    width = weight.shape[1]
    size = scheme.group_width(width)
    if width % size:
        weight = pad(weight, (0, -width % size))
    return torch.unflatten(weight, 1, (-1, size))


def fit(low: Tensor, high: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """The float32 scales and zero points of the finest grid that spans low..high and zero."""
    low, high = low.clamp(max=0), high.clamp(min=0)
    top = (1 << scheme.bits) - 1
    if scheme.offsets:
        low = -fit_float16(-low)
        return fit_float16(divide(high, top) - divide(low, top)), low
    if not scheme.symmetric:
        scales = fit_float16(divide(high, top) - divide(low, top))
        return scales, (-low / divisor(scales)).round().clamp(0, top)
    reach = torch.maximum(-low, high)
    if scheme.codebook == "iq4" or (scheme.multipliers and not scheme.codebook):
        # The negative side of these grids is the longer, so it takes a group's larger end.
        longer, shorter = (127, 113) if scheme.codebook else (top // 2 + 1, top / 2)
        scales = torch.maximum(divide(reach, longer), divide(high.minimum(-low), shorter))
        scales = fit_float16(scales) * torch.where(high > -low, -1, 1)
    elif scheme.levels:
        scales = divide(reach, largest(scheme.levels))
    elif scheme.bits == 8 and scheme.group_size is None:
        scales = divide(reach, 127)  # LLM.int8()'s own grid, so its files and kernels are exact
    else:
        scales = fit_float16(divide(reach, top / 2))
    return scales, torch.full_like(scales, 1 << scheme.bits - 1)


def encode(values: Tensor, scales: Tensor, zeros: Tensor, scheme: Scheme) -> Tensor:
    """The nearest code of each value, as float32. ``scales`` and ``zeros`` broadcast."""
    if scheme.offsets:
        return ((values - zeros) / divisor(scales)).round_().clamp_(0, (1 << scheme.bits) - 1)
    steps = values / divisor(scales)
    if scheme.levels is None:
        return steps.round_().add_(zeros).clamp_(0, (1 << scheme.bits) - 1)
    return nearest(steps, scheme.levels)


def nearest(steps: Tensor, levels: tuple[float, ...]) -> Tensor:
    """The code of the level that is nearest to each of ``steps``, as float32."""
    codes, borders = (table(part, steps.device) for part in _ranked(levels))
    return codes[torch.bucketize(steps.contiguous(), borders)]


@cache
def _ranked(levels: tuple[float, ...]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """A code book's codes in the order of their values, and the midpoints between those."""
    values = np.array(levels, dtype=np.float32)
    codes = values.argsort(kind="stable")[: np.isfinite(values).sum()]
    return tuple(codes.tolist()), tuple((values[codes[1:]] / 2 + values[codes[:-1]] / 2).tolist())


def decode(codes: Tensor, zeros: Tensor, scheme: Scheme) -> Tensor:
    """The value of each float32 code at a scale of 1, before any offset."""
    if scheme.levels is None:
        return codes if scheme.offsets else codes - zeros
    return table(scheme.levels, codes.device)[codes.long()]


def storable(
    scales: Tensor, zeros: Tensor, scheme: Scheme, width: int
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """The nearest grids that the scheme can store, and the tensors that store them."""
    tensors = {"scales": scales}
    if not scheme.symmetric:
        tensors |= {"offsets": zeros} if scheme.offsets else {"zeros": zeros.to(torch.uint8)}
    if scheme.multipliers is not None:
        kind = MULTIPLIERS[scheme.multipliers]
        count = -(-scheme.block_width(width) // scheme.group_width(width))
        scales, tensors["scales"], tensors["multipliers"] = _two_levels(scales, kind, count)
        if scheme.offsets:
            zeros, tensors["offsets"], tensors["offset_multipliers"] = _two_levels(
                zeros, kind, count
            )
    return scales, zeros, tensors


def _two_levels(values: Tensor, kind: Multipliers, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """``values`` [rows, groups] as a float for each ``count`` groups, times a multiplier for each
    group. It gives their products, the floats and the packed multipliers."""
    groups = values.shape[1]
    blocks = torch.unflatten(pad(values, (0, -groups % count)), 1, (-1, count))
    low, high = blocks.amin(2, keepdim=True), blocks.amax(2, keepdim=True)
    if kind is MULTIPLIERS["e8m0"]:
        # Powers of two have all the range already. A scale may shrink by a seventh, not a third.
        floats, steps = torch.ones_like(low), blocks.abs() * (9 / 7)
    else:
        top = max(level for level in kind.levels if level > 0)
        floats = fit_float16(divide(high.maximum(-low), top), slack=1.5)
        floats = torch.where(high < -low, -floats, floats)
        steps = blocks / divisor(floats)
        if min(kind.levels) == 0:  # the codes of a symmetric grid can take the sign instead
            steps = steps.abs()
        least = min(level for level in kind.levels if level > 0)
        steps = steps.sign() * steps.abs().clamp(min=least)
    codes = nearest(steps, kind.levels)
    products = table(kind.levels, values.device)[codes.long()] * floats
    packed = bitpack.pack(codes.flatten(1)[:, :groups], kind.bits)
    return products.flatten(1)[:, :groups], floats.squeeze(2), packed


def assemble(
    scheme: Scheme, width: int, packed: Tensor, grids: Sequence[dict[str, Tensor]]
) -> QuantWeight:
    """A weight from its codes, and the tensors from ``storable`` for each run of its rows."""
    tensors = {name: torch.cat([run[name] for run in grids]) for name in grids[0]}
    floats = {name: narrowed(t) for name, t in tensors.items() if t.is_floating_point()}
    return QuantWeight(scheme, width, packed, **tensors | floats)


def divisor(scales: Tensor) -> Tensor:
    """``scales``, with 1 in place of each 0, so that it is safe to divide by."""
    return torch.where(scales == 0, 1, scales)


def fit_float16(scales: Tensor, slack: float = 1.02) -> Tensor:
    """Round scales up to float16 values, which other formats hold, where that grows them little."""
    half = scales.half()
    short = half.float() < scales * (1 - 2**-20)
    rounded = (half.view(torch.int16) + short).view(torch.float16).float()
    return torch.where(rounded <= scales * slack, rounded, scales)
