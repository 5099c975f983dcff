"""Round to nearest: quantization that needs no data."""

import torch
from torch import Tensor

from .. import bitpack
from ..errors import WeightError
from ..scheme import FEATURES, Scheme
from ..weight import QuantWeight, row_blocks
from . import grid
from .base import Method, Statistics
from .search import search


class Rounding(Method):
    """Gives each weight the nearest value on a grid that spans its group.

    Given ``costs`` [in], the cost of a squared error in each column, it searches for better grids.
    """

    name = "rounding"
    features = FEATURES

    def __init__(self, costs: Tensor | None = None) -> None:
        self.costs = costs

    def quantize(
        self, weight: Tensor, scheme: Scheme, statistics: Statistics | None = None
    ) -> QuantWeight:
        return quantize(weight, scheme, self.costs)


ROUNDING = Rounding()


def check_float(weight: Tensor, what: str) -> None:
    """Raise WeightError, naming ``what``, unless ``weight`` is a matrix of finite floats."""
    if weight.is_meta:
        raise WeightError(f"{what} is on the meta device and has no values. Load it first.")
    if weight.ndim != 2 or not weight.is_floating_point() or weight.numel() == 0:
        raise WeightError(
            f"{what} is {weight.dtype} {list(weight.shape)}. "
            "Only a float matrix with at least one value can be quantized."
        )
    values = weight.detach()
    # aminmax propagates NaN and makes no copy of a contiguous tensor.
    bounds = torch.stack((values.T if values.T.is_contiguous() else values).aminmax())
    if not bool(bounds.float().isfinite().all()):
        raise WeightError(
            f"{what} holds NaN or inf, so no scale fits it. "
            "Reload the model from an undamaged checkpoint, or leave this layer out with skip=."
        )


@torch.no_grad()
def quantize(weight: Tensor, scheme: Scheme, costs: Tensor | None = None) -> QuantWeight:
    """Round a finite float [out, in] matrix, a block of rows at a time."""
    ROUNDING.check(scheme)
    rows, width = weight.shape
    packed = weight.new_empty(rows, bitpack.words(width, scheme.bits), dtype=torch.int32)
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
        packed[block] = bitpack.pack(codes.flatten(1)[:, :width], scheme.bits)
        grids.append(tensors)
    return grid.assemble(scheme, width, packed, grids)
