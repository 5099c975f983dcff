"""GPTQ (Frantar et al., 2022), which minimizes the error in a layer's outputs on real inputs.

This version rounds a group at a time, and searches for each group's grid only when its turn comes,
so that the grid fits the weights as earlier errors have shifted them. It then refines codes and
scales. The result has no permutation. The loops hold weights as [in, rows], where a column is
contiguous.
"""

from collections.abc import Callable
from itertools import groupby

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from qbackends import QuantWeight, Scheme, toolkit
from qbackends.methods import Hessian, Method, Statistics

from . import grid
from .search import search

_CHUNK_ELEMENTS = 1 << 24  # weights solved at once: bounds the scratch for a large output layer
# A card takes no longer over a long column than a short one, so it solves most layers whole.
_ACCELERATOR_CHUNK_ELEMENTS = 1 << 26
_SPAN = 64  # the columns that are rounded between two matmuls
_REFINEMENTS = 2


class Gptq(Method):
    """Rounds one column at a time, and adjusts the remaining ones to compensate for its error."""

    name = "GPTQ"
    features = grid.FEATURES
    decline = staticmethod(grid.decline)
    needs_data = True

    def quantize(
        self, weight: Tensor, scheme: Scheme, statistics: Statistics | None
    ) -> QuantWeight:
        assert statistics is not None
        return quantize(weight, scheme, statistics)


def quantize(weight: Tensor, scheme: Scheme, statistics: Statistics) -> QuantWeight:
    """Quantize a finite float [out, in] matrix so that its outputs change least."""
    rows, width = weight.shape
    hessian = statistics.hessian(scheme.group_width(width))
    step = max(1, (_CHUNK_ELEMENTS if weight.is_cpu else _ACCELERATOR_CHUNK_ELEMENTS) // width)
    parts = []
    for start in range(0, rows, step):
        chunk = slice(start, start + step)
        nonzero = grid.grouped(weight[chunk], scheme).any(2)
        parts.append(_solve(statistics.corrected(weight, chunk, hessian), nonzero, scheme, hessian))
    packed, grids = zip(*parts, strict=True)
    return grid.assemble(scheme, width, torch.cat(packed), grids)


def _solve(
    ideal: Tensor, nonzero: Tensor, scheme: Scheme, hessian: Hessian
) -> tuple[Tensor, dict[str, Tensor]]:
    """Packed codes, and the tensors of their grids."""
    state = _Solver(ideal, nonzero, scheme)
    state.sweep(hessian)
    if scheme.bits < 8 and (scheme.codebook or scheme.multipliers):
        state.descend(hessian.matrix)
    elif scheme.bits < 8:
        for _ in range(_REFINEMENTS):
            state.refit_scales(hessian.matrix)
            state.descend(hessian.matrix)
    return toolkit.pack(state.codes().T, scheme.bits), state.tensors()


class _Solver:
    """The state of a solve: choices and errors [in, rows], and their grids [groups, rows].

    A choice is a code less its zero point or, with a code book, the code itself. ``ideal`` holds
    the float weights to approximate, less any offsets, and an error is its value less the
    dequantized one. With offsets, ``zeros`` holds those. Groups not in ``nonzero`` stay at zero.
    """

    def __init__(self, ideal: Tensor, nonzero: Tensor, scheme: Scheme) -> None:
        self.scheme, self.nonzero, width = scheme, nonzero, ideal.shape[1]
        self.size = scheme.group_width(width)
        self.floats: dict[str, Tensor] = {}
        if scheme.multipliers:  # a block's groups are rounded far apart, so its floats come first
            groups = grid.grouped(ideal, scheme)
            widest = grid.fit(groups.amin(2) * nonzero, groups.amax(2) * nonzero, scheme)
            self.floats = grid.storable(*widest, scheme, width)[2]
        self.ideal = ideal.T.clone(memory_format=torch.contiguous_format)
        self.scales, self.zeros = ideal.new_empty(2, *nonzero.T.shape).unbind()
        self.choices = torch.empty_like(self.ideal)
        self.errors = torch.empty_like(self.ideal)

    def codes(self) -> Tensor:
        """The codes [in, rows], as float32."""
        if self.scheme.codebook or self.scheme.offsets:
            return self.choices
        zeros = self.zeros.repeat_interleave(self.size, dim=0)
        return zeros[: len(self.choices)].add_(self.choices)

    def tensors(self) -> dict[str, Tensor]:
        """The tensors that store the grids."""
        grids = self.scales.T.contiguous(), self.zeros.T.contiguous()
        return grid.storable(*grids, self.scheme, len(self.ideal), self.floats)[2]

    def _rounder(self, group: int) -> Callable[[int, Tensor, Tensor], None]:
        """For a group's present grid, a function that rounds a column and writes out its error.

        Columns go one by one, so each operator here is launched millions of times for a model.
        """
        scheme, levels, scales = self.scheme, self.scheme.levels, self.scales[group]
        zeros = torch.zeros_like(scales) if scheme.offsets else self.zeros[group]
        divisors, lowest, highest = grid.divisor(scales), -zeros, (1 << scheme.bits) - 1 - zeros

        def round_column(column: int, wanted: Tensor, error: Tensor) -> None:
            steps = torch.div(wanted, divisors, out=self.choices[column])
            if levels is None:
                steps.round_().clamp_(lowest, highest)
            else:
                steps = grid.decode(steps.copy_(grid.nearest(steps, levels)), zeros, scheme)
            torch.addcmul(self.ideal[column], steps, scales, value=-1, out=error)

        return round_column

    def _choose_grid(self, group: int, target: Tensor, costs: Tensor) -> None:
        """Give ``group`` the grid that rounds ``target`` [size, rows] best."""
        scheme, nonzero = self.scheme, self.nonzero[:, group, None]
        block = group * self.size // scheme.block_width(len(self.ideal))

        def stored(values: Tensor, name: str) -> Tensor:
            values = values * nonzero
            if scheme.multipliers is None:
                return values
            floats = self.floats[name][:, block, None]
            return grid.multiples(values, floats, scheme.multipliers)[1]

        def snap(scales: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor]:
            return stored(scales, "scales"), stored(zeros, "offsets") if scheme.offsets else zeros

        scales, zeros = search(target.T, costs, scheme, snap)
        self.scales[group], self.zeros[group] = scales[:, 0], zeros[:, 0]
        if scheme.offsets:
            self.ideal[group * self.size : (group + 1) * self.size] -= self.zeros[group]

    def sweep(self, hessian: Hessian) -> None:
        """Round each column in turn, shifted to compensate for the errors before it."""
        errors, diagonal, start = torch.empty_like(self.ideal), hessian.root.diagonal(), 0
        for group, members in groupby(hessian.order.tolist(), lambda column: column // self.size):
            columns = list(members)
            run = slice(start, start + len(columns))
            feedback = (hessian.root[: run.stop, run] / diagonal[run]).T
            wanted, near = feedback[:, :start] @ errors[:start], feedback[:, run].contiguous()
            # The weights at which the group would cost least, if it needed no rounding.
            shift = solve_triangular(near, wanted, upper=False) if start else wanted
            self._choose_grid(group, self.ideal[hessian.order[run]] + shift, diagonal[run].square())
            wanted += self.ideal[hessian.order[run]]
            round_column, own = self._rounder(group), errors[run]
            for first in range(0, len(columns), _SPAN):
                span = slice(first, first + _SPAN)
                wanted[span].addmm_(near[span, :first], own[:first])
                for i, column in enumerate(columns[span], first):
                    round_column(column, wanted[i].addmv_(own[first:i].T, near[i, first:i]), own[i])
            start = run.stop
        self.errors[hessian.order] = errors

    def refit_scales(self, matrix: Tensor) -> None:
        """Give each group in turn the least-squares scale for its codes, on an integer grid."""
        for group, scales in enumerate(self.scales):
            span = slice(group * self.size, (group + 1) * self.size)
            steps = self.choices[span]
            slope = (steps * (matrix[span] @ self.errors)).sum(0)
            curvature = (steps * (matrix[span, span] @ steps)).sum(0)
            change = (slope / curvature).nan_to_num(0).clamp(-scales / 2, scales / 2)
            scales.copy_(grid.fit_float16(scales + change))
            self.errors[span] = self.ideal[span] - steps * scales

    def descend(self, matrix: Tensor) -> None:
        """Coordinate descent: give each column in turn its best codes, with all others fixed."""
        rounders = [self._rounder(group) for group in range(len(self.scales))]
        for start in range(0, len(matrix), _SPAN):
            span = slice(start, start + _SPAN)
            pull = matrix[span] / matrix.diagonal()[span, None]
            pull[:, span].fill_diagonal_(0)
            near, recent = pull[:, span].clone(), self.errors[span]
            pull[:, span] = 0
            wanted = torch.addmm(self.ideal[span], pull, self.errors)
            for i in range(len(near)):
                round_column = rounders[(start + i) // self.size]
                round_column(start + i, wanted[i].addmv_(recent.T, near[i]), recent[i])
