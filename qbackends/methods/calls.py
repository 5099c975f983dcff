"""Find a method, ask it about a scheme, and check what it makes."""

from __future__ import annotations

import torch
from torch import Tensor

from ..errors import UsageError, WeightError, describe
from ..registry import automatic, discover
from ..scheme import Scheme
from ..trial import is_out_of_memory
from ..weight import QuantWeight
from .base import Method, Statistics

ROUNDING, GPTQ = "rounding", "gptq"


def find(name: str) -> Method:
    found = discover()
    if not isinstance(name, str) or (method := found.methods.get(name.strip().lower())) is None:
        automatic()  # raises its own error if no plugin at all is installed
        raise UsageError(f"Cannot find the method {name!r}. {found.remedy('methods')}")
    return method


def choose(name: str | None, has_data: bool, has_size: bool = False) -> Method:
    """The method that a call's ``method=`` and ``calibration=`` ask for."""
    method = find((GPTQ if has_data else ROUNDING) if name is None else name)
    if method.needs_data and not has_data:
        raise UsageError(f"The method {method.name} needs calibration data. Give some, or 'self'.")
    if has_data and not (method.needs_data or has_size):
        raise UsageError(f"The method {method.name} would not use calibration data. Drop one.")
    return method


def declined(method: Method, scheme: Scheme) -> str | None:
    """Why ``method`` does not make ``scheme``. It is asked only about schemes that it knows."""
    return scheme.unsupported(method.features) or method.decline(scheme)


def check(method: Method, scheme: Scheme, what: str = "this weight") -> None:
    if reason := declined(method, scheme):
        raise UsageError(
            f"Cannot quantize {what} by {method.name}: {reason}. Choose another method, or "
            "another scheme. The head has a scheme of its own (head=, or --head)."
        )


def quantize(
    method: Method, matrix: Tensor, scheme: Scheme, statistics: Statistics | None, what: str
) -> QuantWeight:
    """``method.quantize``, or an error that names ``what`` if the result is not what was asked."""
    try:
        with torch.no_grad():
            weight = method.quantize(matrix.detach(), scheme, statistics)
        if not isinstance(weight, QuantWeight):
            raise WeightError(f"it is a {type(weight).__name__}, not a QuantWeight.")
        found = weight.scheme, (weight.out_features, weight.in_features), weight.device
        if found != (scheme, matrix.shape, matrix.device):
            asked = f"{scheme}, {len(matrix)}x{matrix.shape[1]} on {matrix.device}"
            raise WeightError(f"it is {weight!r} on {weight.device}, not {asked}.")
        weight.check_values()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = (str(error) if isinstance(error, WeightError) else describe(error)).rstrip(".")
        raise WeightError(
            f"The method {method.name} made no valid weight for {what} ({cause}). "
            "Use another method, or repair its plugin."
        ) from error
    return weight
