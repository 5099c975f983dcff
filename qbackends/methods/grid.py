"""Fit a scheme's grid to groups of weights, and round onto it."""

from collections.abc import Iterable
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..constants import divide, table
from ..scheme import Scheme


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
    if not scheme.symmetric:
        scales = fit_float16(divide(high, top) - divide(low, top))
        return scales, (-low / divisor(scales)).round().clamp(0, top)
    reach = torch.maximum(-low, high)
    if scheme.codebook:
        scales = reach
    elif scheme.bits == 8 and scheme.group_size is None:
        scales = divide(reach, 127)  # LLM.int8()'s own grid, so its files and kernels are exact
    else:
        scales = fit_float16(divide(reach, top / 2))
    return scales, torch.full_like(scales, 1 << scheme.bits - 1)


def encode(values: Tensor, scales: Tensor, zeros: Tensor, scheme: Scheme) -> Tensor:
    """The nearest code of each value, as float32. ``scales`` and ``zeros`` broadcast."""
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
    codes = values.argsort(kind="stable")
    return tuple(codes.tolist()), tuple(((values[codes[1:]] + values[codes[:-1]]) / 2).tolist())


def decode(codes: Tensor, zeros: Tensor, scheme: Scheme) -> Tensor:
    """The value of each float32 code at a scale of 1."""
    if scheme.levels is None:
        return codes - zeros
    return table(scheme.levels, codes.device)[codes.long()]


def best(
    groups: Tensor,
    grids: Iterable[tuple[Tensor, Tensor]],
    scheme: Scheme,
    costs: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """For each of ``groups`` [rows, groups, size], the scale and zero point that round it best.

    ``costs`` weights each squared error. The earliest of ``grids`` wins a tie.
    """
    scales, zeros = (torch.stack(part) for part in zip(*grids, strict=True))
    if len(scales) == 1:
        return scales[0], zeros[0]
    losses = []
    for scale, zero in zip(scales.unsqueeze(3), zeros.unsqueeze(3), strict=True):
        steps = decode(encode(groups, scale, zero, scheme), zero, scheme)
        errors = steps.mul_(scale).sub_(groups).square_()
        losses.append((errors if costs is None else errors.mul_(costs)).sum(2))
    winner = torch.stack(losses).min(0, keepdim=True).indices
    return scales.gather(0, winner)[0], zeros.gather(0, winner)[0]


def divisor(scales: Tensor) -> Tensor:
    """``scales``, with 1 in place of each 0, so that it is safe to divide by."""
    return torch.where(scales == 0, 1, scales)


def fit_float16(scales: Tensor) -> Tensor:
    """Round scales up to float16 values, which GPTQ and AWQ files hold, where that costs < 2%."""
    half = scales.half()
    short = half.float() < scales * (1 - 2**-20)
    rounded = (half.view(torch.int16) + short).view(torch.float16).float()
    return torch.where(rounded <= scales * 1.02, rounded, scales)
