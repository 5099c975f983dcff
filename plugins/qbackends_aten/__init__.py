"""The aten backend: torch's own packed int4 and int8 products, which need no compiler."""

from collections.abc import Iterable

import qbackends

from .linear import AtenLinear


@qbackends.hookimpl
def qbackends_quant_linears() -> Iterable[type[qbackends.QuantLinear]]:
    return [AtenLinear]
