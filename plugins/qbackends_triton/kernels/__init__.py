"""The Triton kernels. Importing this imports Triton, and fixes whether they are interpreted.

Each takes its tensors, then its integers, then its constants. They share these:

- ``codes``, ``grids``, ``fine``: the tensors that ``layout`` makes. ``levels``: any code book.
- ``n``, ``k``: outputs and inputs. ``k`` is padded to a multiple of 16, and ``width`` is not.
- ``GRID``: the flags of ``Layout.grid``.
- ``BOOK``: the code book again, as text for ``ptx``; empty for an integer scheme.
- ``SHARE``: this many planes in a row have the same scale.
- ``magic``: the bits of the float 2**23. As an argument it stays in a register, where masking
  a code and making it a float is one instruction; as a second literal it would take two.

Masks that depend on a scalar are written ``i < tl.where(flag, n, 0)``, because the interpreter
gives ``flag & (i < n)`` the wrong dtype.
"""

from .common import INTERPRETED
from .dequantize import dequantize, gather
from .gemv import gemv
from .mma import mma
from .reduce import reduce
from .skinny import skinny

__all__ = ["INTERPRETED", "dequantize", "gather", "gemv", "mma", "reduce", "skinny"]
