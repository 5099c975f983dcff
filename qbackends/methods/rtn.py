"""Round to nearest, which the core needs wherever no caller has chosen a method."""

import torch
from torch import Tensor

from ..errors import WeightError
from ..scheme import Scheme
from ..weight import QuantWeight
from . import calls
from .base import Statistics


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
    """Round a finite float [out, in] matrix. ``costs`` are those of ``Statistics``."""
    rounding = calls.find(calls.ROUNDING)
    calls.check(rounding, scheme)
    return rounding.quantize(weight, scheme, None if costs is None else Statistics(costs))
