"""Round to nearest: quantization that needs no data."""

import torch
from torch import Tensor

from qbackends import QuantWeight, Scheme, toolkit
from qbackends.methods import Method, Statistics
from qbackends.toolkit import row_blocks

from . import grid
from .search import search


class Rounding(Method):
    """Gives each weight the nearest value on a grid that spans its group.

    Given the cost of a squared error in each column, it searches for better grids.
    """

    name = "rounding"
    features = grid.FEATURES
    decline = staticmethod(grid.decline)

    def quantize(
        self, weight: Tensor, scheme: Scheme, statistics: Statistics | None
    ) -> QuantWeight:
        return quantize(weight, scheme, statistics.costs if statistics else None)


def quantize(weight: Tensor, scheme: Scheme, costs: Tensor | None = None) -> QuantWeight:
    """Round a finite float [out, in] matrix, a block of rows at a time."""
    rows, width = weight.shape
    packed = weight.new_empty(rows, toolkit.words(width, scheme.bits), dtype=torch.int32)
    grids = []
    for block in row_blocks(rows, width, weight.device) if rows else [slice(0)]:
        values = weight[block].float().contiguous()
        groups = grid.grouped(values, scheme)
        if costs is None:
            fitted = grid.fit(groups.amin(2), groups.amax(2), scheme)
        else:
            fitted = search(values, costs.to(values.device), scheme)
        scale, zero, tensors = grid.storable(*fitted, scheme, width)
        codes = grid.encode(groups, scale.unsqueeze(2), zero.unsqueeze(2), scheme)
        packed[block] = toolkit.pack(codes.flatten(1)[:, :width], scheme.bits)
        grids.append(tensors)
    return grid.assemble(scheme, width, packed, grids)
