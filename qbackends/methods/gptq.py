"""GPTQ (Frantar et al., 2022), which minimizes the error in a layer's outputs on real inputs.

This version adds a search for clipping ranges, and refines codes and scales after the first sweep.
Columns are rounded in the Hessian's order, but each keeps the grid of its own group, so the
result has no permutation. The loops hold weights as [in, rows], where a column is contiguous.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .. import bitpack
from ..scheme import FEATURES, Scheme
from ..weight import QuantWeight
from . import grid
from .base import Method, Statistics
from .hessian import Hessian
from .search import search

_CHUNK_ELEMENTS = 1 << 24  # weights solved at once: bounds the scratch for a large output layer
# A card takes no longer over a long column than a short one, so it solves most layers whole.
_ACCELERATOR_CHUNK_ELEMENTS = 1 << 26
_SPAN = 64  # the columns that are rounded between two matmuls
_REFINEMENTS = 2


class Gptq(Method):
    """Rounds one column at a time, and adjusts the remaining ones to compensate for its error."""

    name = "GPTQ"
    features = FEATURES
    needs_data = True

    def quantize(
        self, weight: Tensor, scheme: Scheme, statistics: Statistics | None = None
    ) -> QuantWeight:
        assert statistics is not None
        drift = None if statistics.cross is None else partial(statistics.drift, weight)
        return quantize(weight, scheme, statistics.hessian, drift)


GPTQ = Gptq()


@torch.no_grad()
def quantize(
    weight: Tensor,
    scheme: Scheme,
    hessian: Hessian,
    drift: Callable[[slice], Tensor] | None = None,
) -> QuantWeight:
    """Quantize a finite float [out, in] matrix so that its outputs change least.

    ``drift`` gives, for a run of rows, the argument of ``Hessian.regress``: the error that earlier
    layers have caused in those outputs. The weights are then adjusted to cancel it.
    """
    GPTQ.check(scheme)
    rows, width = weight.shape
    step = max(1, (_CHUNK_ELEMENTS if weight.is_cpu else _ACCELERATOR_CHUNK_ELEMENTS) // width)
    parts = []
    for start in range(0, rows, step):
        chunk = slice(start, start + step)
        ideal = weight[chunk].float()
        nonzero = grid.grouped(ideal, scheme).any(2)
        if drift is not None:
            ideal = ideal + hessian.regress(drift(chunk))
        parts.append(_solve(ideal, nonzero, scheme, hessian))
    packed, grids = zip(*parts, strict=True)
    return grid.assemble(scheme, width, torch.cat(packed), grids)


def _solve(
    ideal: Tensor, nonzero: Tensor, scheme: Scheme, hessian: Hessian
) -> tuple[Tensor, dict[str, Tensor]]:
    """Packed codes, and the tensors of their grids. Groups not in ``nonzero`` stay at zero."""
    width = ideal.shape[1]
    scales, zeros = search(ideal, hessian.costs(), scheme)
    zeros = zeros * nonzero if scheme.offsets else zeros
    scales, zeros, tensors = grid.storable(scales * nonzero, zeros, scheme, width)
    if scheme.offsets:  # once they are taken off, the errors are those of a zero point of 0
        ideal = ideal - zeros.repeat_interleave(scheme.group_width(width), dim=1)[:, :width]
        zeros = torch.zeros_like(zeros)
    state = _Solver(ideal, scales, zeros, scheme)
    state.sweep(hessian)
    if scheme.bits < 8:
        for _ in range(_REFINEMENTS):
            if not (scheme.codebook or scheme.multipliers):
                state.refit_scales(hessian.matrix)
                tensors["scales"] = state.scales.T
            state.descend(hessian.matrix)
    return bitpack.pack(state.codes().T, scheme.bits), tensors


class _Solver:
    """The state of a solve: choices and errors [in, rows], and their grids [groups, rows].

    A choice is a code less its zero point or, with a code book, the code itself. ``ideal`` holds
    the float weights to approximate, and an error is its value less the dequantized one.
    """

    def __init__(self, ideal: Tensor, scales: Tensor, zeros: Tensor, scheme: Scheme) -> None:
        self.scheme = scheme
        self.size = scheme.group_width(ideal.shape[1])
        self.ideal, self.scales, self.zeros = (t.T.contiguous() for t in (ideal, scales, zeros))
        self.choices = torch.empty_like(self.ideal)
        self.errors = torch.empty_like(self.ideal)

    def codes(self) -> Tensor:
        """The codes [in, rows], as float32."""
        if self.scheme.codebook:
            return self.choices
        zeros = self.zeros.repeat_interleave(self.size, dim=0)
        return zeros[: len(self.choices)].add_(self.choices)

    def _rounder(self) -> Callable[[int, Tensor, Tensor], None]:
        """For the present scales, a function that rounds a column and writes out its error.

        Columns go one by one, so each operator here is launched millions of times for a model.
        """
        scheme, levels, top = self.scheme, self.scheme.levels, (1 << self.scheme.bits) - 1
        parts = self.scales, grid.divisor(self.scales), self.zeros, -self.zeros, top - self.zeros
        groups = list(zip(*parts, strict=True))

        def round_column(column: int, wanted: Tensor, error: Tensor) -> None:
            scales, divisors, zeros, lowest, highest = groups[column // self.size]
            steps = torch.div(wanted, divisors, out=self.choices[column])
            if levels is None:
                steps.round_().clamp_(lowest, highest)
            else:
                steps = grid.decode(steps.copy_(grid.nearest(steps, levels)), zeros, scheme)
            torch.addcmul(self.ideal[column], steps, scales, value=-1, out=error)

        return round_column

    def sweep(self, hessian: Hessian) -> None:
        """Round each column in turn, shifted to compensate for the errors before it."""
        order, errors = hessian.order.tolist(), torch.empty_like(self.ideal)
        round_column = self._rounder()
        for start in range(0, len(order), _SPAN):
            span = slice(start, start + _SPAN)
            feedback = (hessian.root[: span.stop, span] / hessian.root.diagonal()[span]).T
            wanted = self.ideal[hessian.order[span]].addmm_(feedback[:, :start], errors[:start])
            near, recent = feedback[:, span].contiguous(), errors[span]
            for i, column in enumerate(order[span]):
                round_column(column, wanted[i].addmv_(recent[:i].T, near[i, :i]), recent[i])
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
        round_column = self._rounder()
        for start in range(0, len(matrix), _SPAN):
            span = slice(start, start + _SPAN)
            pull = matrix[span] / matrix.diagonal()[span, None]
            pull[:, span].fill_diagonal_(0)
            near, recent = pull[:, span].clone(), self.errors[span]
            pull[:, span] = 0
            wanted = torch.addmm(self.ideal[span], pull, self.errors)
            for i in range(len(near)):
                round_column(start + i, wanted[i].addmv_(recent.T, near[i]), recent[i])
