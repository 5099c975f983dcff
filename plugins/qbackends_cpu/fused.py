"""RMS norms and rotary embeddings in one C call each. None passes a call on to torch."""

from __future__ import annotations

import torch
from torch import Tensor, empty_like

from .extension import native
from .layout import DTYPES

_CODES = {} if native is None else {t: DTYPES[t] for t in (torch.float32, torch.bfloat16)}
_MOST = 1 << 20
"""These run on one thread and hold the GIL: about a millisecond for this many values."""
_WIDTHS = range(16, 1 << 15)
"""torch adds narrower and wider rows in other orders."""


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    """``weight * (x / sqrt(mean(x * x) + eps))``, over the last dimension."""
    code, shape, count = _CODES.get(x.dtype), x.shape, x.numel()
    if (
        code is None
        or not (shape and (width := shape[-1]) in _WIDTHS and 0 < count <= _MOST)
        or type(eps) is not float
        or not (_is_dense(x, x.dtype, shape) and _is_dense(weight, x.dtype, (width,)))
    ):
        return None
    y = empty_like(x)
    native.rms_norm(code, count // width, width, x.data_ptr(), weight.data_ptr(), y.data_ptr(), eps)
    return y


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
    """Rotate the two halves of x [batch, heads, length, width] by [batch or 1, length, width]."""
    dtype, shape, tables = x.dtype, x.shape, cos.shape
    code = _CODES.get(dtype)
    if code is None or len(shape) != 4 or len(tables) != 3 or not x.is_cpu or x.is_neg():
        return None
    batch, _, length, width = shape
    wanted = (1 if tables[0] == 1 else batch, length, width)
    if not (_is_dense(cos, dtype, wanted) and _is_dense(sin, dtype, wanted)):
        return None
    if width % 2 or not 0 < x.numel() <= _MOST or (strides := x.stride())[3] != 1:
        return None
    y = empty_like(x)
    if (targets := y.stride())[3] != 1:  # x's rows overlap, which leaves their order open
        return None
    native.rotate(
        code, x.data_ptr(), cos.data_ptr(), sin.data_ptr(), y.data_ptr(),
        *shape, *strides, *targets, tables[0],
    )  # fmt: skip
    return y


def _is_dense(x: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> bool:
    return (
        x.dtype is dtype and x.shape == shape and x.is_cpu and x.is_contiguous() and not x.is_neg()
    )
