"""Spend bytes where they reduce a model's loss most: price each scheme, then fill a knapsack."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..scheme import Scheme
from . import rtn

_SAMPLED_WEIGHTS = 1 << 15
_LEAST_SAMPLED_ROWS = 16


@dataclass(frozen=True)
class Sensitivity:
    """How an error E [out, in] in a weight adds to the loss: by Σ rows[n] columns[j] E[n, j]².

    ``rows`` sums to 1. ``rounding`` is the loss from rounding the layer's inputs to 8 bits, as
    CPU kernels do for weights of fewer. It counts where a few inputs are huge, as in GPT-2's head.
    """

    rows: Tensor
    columns: Tensor
    rounding: float = 0

    def losses(self, weight: Tensor, schemes: Sequence[Scheme], costs: Tensor) -> Tensor:
        """The loss from rounding ``weight`` in each scheme, on grids that suit ``costs`` [in].

        It is measured on a few rows, which are drawn in proportion to their likely share of it.
        """
        count = max(_LEAST_SAMPLED_ROWS, _SAMPLED_WEIGHTS // weight.shape[1])
        sizes = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).cpu().double().square()
        shares = (self.rows * sizes).cumsum(0)
        marks = (torch.arange(count, device="cpu") + 0.5) / count * shares[-1]
        rows, repeats = torch.searchsorted(shares, marks).unique(return_counts=True)
        factors = (repeats * shares[-1] / (count * sizes[rows])).nan_to_num(0)
        sample = weight[rows.to(weight.device)].cpu().float()
        errors = (rtn.quantize(sample, scheme, costs).dequantize() - sample for scheme in schemes)
        losses = torch.stack(
            [factors @ e.double().square() @ self.columns.double() for e in errors]
        )
        return losses + losses.new_tensor([self.rounding * (s.bits < 8) for s in schemes])


class Option(NamedTuple):
    nbytes: int
    loss: float


def allocate(menus: Sequence[Sequence[Option]], room: int) -> list[int]:
    """The index of one option from each menu, for a low total loss in at most ``room`` bytes.

    Their smallest must fit. A greedy choice can leave no room for one large step, such as an output
    layer's. So it is also made with the largest menu held to each option, and the best wins.
    """
    if not menus:
        return []
    large = max(range(len(menus)), key=lambda item: max(menus[item]).nbytes)
    spare = room - sum(min(menu).nbytes for menu in menus) + min(menus[large]).nbytes
    found = [_greedy(menus, room)]
    for index, option in enumerate(menus[large]):
        if option.nbytes <= spare:
            found.append(_greedy([*menus[:large], [option], *menus[large + 1 :]], room))
            found[-1][large] = index
    return min(found, key=lambda chosen: sum(m[i].loss for m, i in zip(menus, chosen, strict=True)))


def _greedy(menus: Sequence[Sequence[Option]], room: int) -> list[int]:
    """From the smallest options, take the upgrade that removes most loss a byte, while one fits."""
    chosen = [min(range(len(menu)), key=menu.__getitem__) for menu in menus]
    room -= sum(menu[index].nbytes for menu, index in zip(menus, chosen, strict=True))
    queue: list[tuple[float, int, int, int]] = []

    def offer(item: int) -> None:
        now = menus[item][chosen[item]]
        upgrades = [
            ((option.loss - now.loss) / extra, extra, item, index)
            for index, option in enumerate(menus[item])
            if 0 < (extra := option.nbytes - now.nbytes) <= room and option.loss < now.loss
        ]
        if upgrades:
            heapq.heappush(queue, min(upgrades))

    for item in range(len(menus)):
        offer(item)
    while queue:
        _, extra, item, index = heapq.heappop(queue)
        if extra <= room:
            chosen[item], room = index, room - extra
        offer(item)
    return chosen
