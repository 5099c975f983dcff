"""Quantization methods, which turn a float matrix into a ``QuantWeight``.

The names below are what a plugin needs to add one. ``calls`` finds and runs methods, ``rtn`` is
rounding as the core itself uses it, and ``allocation`` shares out a size budget.
"""

from .base import Method, Statistics
from .hessian import Hessian

__all__ = ["Hessian", "Method", "Statistics"]
