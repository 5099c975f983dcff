"""Search for the grid that rounds each group with the least weighted error."""

from collections.abc import Callable, Iterator
from itertools import product

import torch
from torch import Tensor

from qbackends import Scheme
from qbackends.toolkit import row_blocks, table

from . import grid

Snap = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Moves scales and zero points [..., rows, groups] to the nearest that can be stored."""

_CLIPS = {
    2: (1.0, 0.8, 0.62, 0.45),
    3: (1.0, 0.89, 0.79, 0.69),
    4: (1.0, 0.94, 0.87, 1.05),
    5: (1.0, 0.97, 0.93, 1.03),
    6: (1.0, 0.98, 0.96),
    8: (1.0,),
}


def search(
    weight: Tensor, costs: Tensor, scheme: Scheme, snap: Snap | None = None
) -> tuple[Tensor, Tensor]:
    """Each group's scale and zero point, of several that clip either end of it, that costs least.

    ``weight`` is float32 [out, in], and ``costs`` [in] weights each column's squared error.
    """
    # Plain int8 and the other code books keep the grids that their own tools make.
    is_free = scheme != Scheme(8) and scheme.codebook in (None, "iq4")
    clips = _CLIPS[scheme.bits] if is_free else (1.0,)
    ends = zip(clips, clips, strict=True) if scheme.symmetric else product(clips, clips)
    lows, highs = (table(end, weight.device).view(-1, 1, 1) for end in zip(*ends, strict=True))
    groups = grid.grouped(weight.contiguous(), scheme)
    costs = grid.grouped(costs[None].clamp(min=1e-30), scheme)[0]  # idle inputs count alike
    costs = costs / costs.amax(1, keepdim=True)
    scales, zeros = grid.fit(groups.amin(2) * lows, groups.amax(2) * highs, scheme)
    parts = list(_parts(scales, groups))
    for part in parts if is_free else ():
        scales[part], zeros[part] = _refit(
            groups[part[1]], scales[part], zeros[part], scheme, costs
        )
    scales, zeros = snap(scales, zeros) if snap else (scales, zeros)
    if len(scales) == 1:
        return scales[0], zeros[0]
    losses = torch.empty_like(scales)
    for part in parts:
        losses[part] = _losses(groups[part[1]], scales[part], zeros[part], scheme, costs)
    winner = losses.min(0, keepdim=True).indices  # the earliest wins a tie
    return scales.gather(0, winner)[0], zeros.gather(0, winner)[0]


def _parts(scales: Tensor, groups: Tensor) -> Iterator[tuple[slice, slice]]:
    """Runs of grids and of rows. A CPU takes small ones, which stay in its cache."""
    factor, width = 16 if groups.is_cpu else 1, groups.shape[1:].numel()
    for rows in row_blocks(len(groups), factor * width, groups.device):
        size = factor * width * (rows.stop - rows.start)
        yield from ((some, rows) for some in row_blocks(len(scales), size, groups.device))


def _steps(groups: Tensor, scales: Tensor, zeros: Tensor, scheme: Scheme) -> Tensor:
    """``groups`` [rows, groups, size], rounded on grids [grids, rows, groups], at a scale of 1."""
    scales, zeros = scales[..., None], zeros[..., None]
    return grid.decode(grid.encode(groups, scales, zeros, scheme), zeros, scheme)


def _refit(
    groups: Tensor, scales: Tensor, zeros: Tensor, scheme: Scheme, costs: Tensor
) -> tuple[Tensor, Tensor]:
    """The scales and offsets that fit the codes of these grids best, by least squares."""
    steps = _steps(groups, scales, zeros, scheme)
    if scheme.offsets:
        shares = costs / costs.sum(1, keepdim=True)
        middle = (steps * shares).sum(3)
        steps -= middle[..., None]
    weighted = steps * costs
    best = (weighted * groups).sum(3) / weighted.mul_(steps).sum(3)
    growth = (best / scales).nan_to_num(1).clamp(0.5, 1.5)
    scales = grid.fit_float16(scales.abs() * growth) * scales.sign()
    if scheme.offsets:
        zeros = -grid.fit_float16((scales * middle - (groups * shares).sum(2)).clamp(min=0))
    return scales, zeros


def _losses(groups: Tensor, scales: Tensor, zeros: Tensor, scheme: Scheme, costs: Tensor) -> Tensor:
    errors = _steps(groups, scales, zeros, scheme).mul_(scales[..., None]).sub_(groups)
    if scheme.offsets:
        errors += zeros[..., None]
    return errors.square_().mul_(costs).sum(3)
