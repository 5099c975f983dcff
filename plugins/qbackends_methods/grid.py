"""Fit a scheme's grid to groups of weights, and round onto it.

A grid is a float32 scale and a zero point. For a scheme with offsets, ``zeros`` holds the offsets.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from qbackends import QuantWeight, Scheme, toolkit
from qbackends.toolkit import MULTIPLIERS, divide, largest, narrowed, table

FEATURES = frozenset({"5 bits", "6 bits", "offsets", "multipliers", "iq4", "e2m1", "e4m3"})


def decline(scheme: Scheme) -> str | None:
    if scheme.offsets and scheme.multipliers == "e8m0":
        return "a power of two is too coarse for an offset; use other multipliers"
    return None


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
    if by_half := _by_half_step(levels):  # a look-up takes a fifth of the time of a search
        reach = len(by_half) // 2
        halves = (2 * steps).nan_to_num_().ceil_().clamp_(-reach, reach).add_(reach).int()
        return table(by_half, steps.device).index_select(0, halves.flatten()).view(steps.shape)
    codes, borders = (table(part, steps.device) for part in _ranked(levels))
    return codes[torch.bucketize(steps.contiguous(), borders)]


@cache
def _by_half_step(levels: tuple[float, ...]) -> tuple[float, ...]:
    """If the levels are small integers, the code nearest to each multiple of 1/2 around zero."""
    if not all(isinstance(level, int) for level in levels):
        return ()
    (codes, borders), reach = _ranked(levels), 2 * int(largest(levels))
    return tuple(float(codes[bisect_left(borders, half / 2)]) for half in range(-reach, reach + 1))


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
    levels = table(scheme.levels, codes.device)
    return levels.index_select(0, codes.int().flatten()).view(codes.shape)


def storable(
    scales: Tensor,
    zeros: Tensor,
    scheme: Scheme,
    width: int,
    floats: Mapping[str, Tensor] | None = None,
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """The nearest grids that the scheme can store, and the tensors that store them.

    Two-level scales keep the blocks' "scales" and "offsets" in ``floats``, if it is given.
    """
    tensors = {"scales": scales}
    if not scheme.symmetric:
        tensors |= {"offsets": zeros} if scheme.offsets else {"zeros": zeros.to(torch.uint8)}
    if scheme.multipliers is None:
        return scales, zeros, tensors
    kind, groups = scheme.multipliers, scales.shape[1]
    count = -(-scheme.block_width(width) // scheme.group_width(width))
    products = {"offsets": zeros}
    for name, values in list(tensors.items()):
        blocks = torch.unflatten(pad(values, (0, -groups % count)), 1, (-1, count))
        tensors[name] = floats[name] if floats else _block_floats(blocks, kind)
        codes, multiplied = multiples(blocks, tensors[name][..., None], kind)
        products[name] = multiplied.flatten(1)[:, :groups]
        packed = toolkit.pack(codes.flatten(1)[:, :groups], MULTIPLIERS[kind].bits)
        tensors["multipliers" if name == "scales" else "offset_multipliers"] = packed
    return products["scales"], products["offsets"], tensors


def _block_floats(blocks: Tensor, kind: str) -> Tensor:
    """The float [rows, blocks] whose multiples span each of ``blocks`` [rows, blocks, groups]."""
    low, high = blocks.amin(2), blocks.amax(2)
    if kind == "e8m0":  # powers of two have all the range already
        return torch.ones_like(low)
    top = max(level for level in MULTIPLIERS[kind].levels if level > 0)
    floats = fit_float16(divide(high.maximum(-low), top), slack=1.5)
    return torch.where(high < -low, -floats, floats)


def multiples(values: Tensor, floats: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """The codes of the multipliers that take ``floats`` nearest to ``values``, and the products."""
    levels = MULTIPLIERS[kind].levels
    if kind == "e8m0":
        steps = values.abs() * (9 / 7)  # a scale may shrink by a seventh, not by a third
    else:
        steps = values / divisor(floats)
        if min(levels) == 0:  # the codes of a symmetric grid can take the sign instead
            steps = steps.abs()
        least = min(level for level in levels if level > 0)
        steps = steps.sign() * steps.abs().clamp(min=least)
    codes = nearest(steps, levels)
    return codes, table(levels, values.device)[codes.long()] * floats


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
