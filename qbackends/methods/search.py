"""Search for the grid that rounds each group with the least weighted error."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from ..constants import table
from ..scheme import Scheme
from ..weight import row_blocks
from . import grid

_CLIPS = {
    2: (1.0, 0.85, 0.7, 0.6, 0.5, 0.4),
    3: (1.0, 0.92, 0.84, 0.76, 0.68),
    4: (1.0, 0.95, 0.9, 0.85, 0.78),
    5: (1.0, 0.95, 0.9),
    6: (1.0, 0.96),
    8: (1.0,),
}
_CODEBOOK_CLIPS = {"iq4": (1.0, 0.94, 0.88, 0.8, 1.08)}


def search(weight: Tensor, costs: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Each group's scale and zero point: the clipping of either end that costs least.

    ``weight`` is float32 [out, in], and ``costs`` [in] weights each column's squared error.
    """
    clips = _CODEBOOK_CLIPS.get(scheme.codebook, (1.0,)) if scheme.codebook else _CLIPS[scheme.bits]
    ends = zip(clips, clips, strict=True) if scheme.symmetric else product(clips, clips)
    lows, highs = (table(end, weight.device).view(-1, 1, 1) for end in zip(*ends, strict=True))
    costs = grid.grouped(costs[None], scheme)
    found = []
    for rows in _blocks(len(weight), weight.shape[1], weight.device):
        groups = grid.grouped(weight[rows].contiguous(), scheme)
        scales, zeros = grid.fit(groups.amin(2) * lows, groups.amax(2) * highs, scheme)
        found.append(_best(groups, scales, zeros, scheme, costs))
    scales, zeros = (torch.cat(part) for part in zip(*found, strict=True))
    return scales, zeros


def _blocks(count: int, size: int, device: torch.device) -> Iterator[slice]:
    """A block is read once for each clipping, so a CPU takes small ones that stay in its cache."""
    return row_blocks(count, size * (8 if device.type == "cpu" else 1), device)


def _best(
    groups: Tensor, scales: Tensor, zeros: Tensor, scheme: Scheme, costs: Tensor
) -> tuple[Tensor, Tensor]:
    """For each of ``groups`` [rows, groups, size], the best of its grids [grids, rows, groups].

    The earliest wins a tie.
    """
    if len(scales) == 1:
        return scales[0], zeros[0]
    losses = []
    for some in _blocks(len(scales), groups.numel(), groups.device):
        scale, zero = scales[some, ..., None], zeros[some, ..., None]
        steps = grid.decode(grid.encode(groups, scale, zero, scheme), zero, scheme)
        errors = steps.mul_(scale).sub_(groups - zero if scheme.offsets else groups)
        losses.append(errors.square_().mul_(costs).sum(3))
    winner = torch.cat(losses).min(0, keepdim=True).indices
    return scales.gather(0, winner)[0], zeros.gather(0, winner)[0]
