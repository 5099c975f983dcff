"""The ``cpu`` backend: C kernels for every scheme, with the instruction set chosen at run time."""

from collections.abc import Iterable

import qbackends
from qbackends.decode import Decoder

from .decoder import CpuDecoder
from .linear import CpuLinear

__all__ = ["CpuLinear"]


@qbackends.hookimpl
def qbackends_quant_linears() -> Iterable[type[qbackends.QuantLinear]]:
    return [CpuLinear]


@qbackends.hookimpl
def qbackends_decoders() -> Iterable[type[Decoder]]:
    return [CpuDecoder]
