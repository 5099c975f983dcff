"""The ``cpu`` backend: C kernels for every scheme, with the instruction set chosen at run time."""

from collections.abc import Iterable

import qbackends

from .linear import CpuLinear

__all__ = ["CpuLinear"]


@qbackends.hookimpl
def qbackends_quant_linears() -> Iterable[type[qbackends.QuantLinear]]:
    return [CpuLinear]
