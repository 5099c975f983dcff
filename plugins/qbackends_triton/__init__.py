"""The Triton backend. Importing this does not import Triton."""

from collections.abc import Iterable

import qbackends

from .linear import TritonLinear


@qbackends.hookimpl
def qbackends_quant_linears() -> Iterable[type[qbackends.QuantLinear]]:
    return [TritonLinear]
