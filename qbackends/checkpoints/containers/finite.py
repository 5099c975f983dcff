"""Which NaN and inf values make a checkpoint unusable. Loading and saving refuse the same ones."""

from __future__ import annotations

import math

from torch import Tensor

from ...weight import FLOATS


def not_finite(values: Tensor) -> str | None:
    """The word "NaN" or "inf", if ``values`` holds one."""
    # A sum is many times quicker than a test of each value, but may overflow.
    if values.dtype not in FLOATS or math.isfinite(values.sum()) or bool(values.isfinite().all()):
        return None
    return "NaN" if bool(values.isnan().any()) else "inf"


def spoils(name: str, found: str) -> bool:
    """Whether the value ``found`` in the tensor ``name`` would spoil every output.

    Bounds and masks are infinite by design, and an unused tensor may never have been set.
    """
    role = name.rpartition(".")[2]
    return role.endswith(("weight", "_proj")) or (role, found) == ("bias", "NaN")
