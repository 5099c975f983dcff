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
    dtype, shape, count = x.dtype, weight.shape, x.numel()
    if (
        (code := _CODES.get(dtype)) is None
        or not (0 < count <= _MOST and len(shape) == 1 and (width := shape[0]) in _WIDTHS)
        or not (type(eps) is float and x.ndim and x.shape[-1] == width)
        or not _are_dense(x, weight, dtype)
    ):
        return None
    y = empty_like(x)
    native.rms_norm(code, count // width, width, x.data_ptr(), weight.data_ptr(), y.data_ptr(), eps)
    return y


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
    """Rotate the two halves of x [batch, heads, length, width] by [batch or 1, length, width]."""
    dtype, shape, tables = x.dtype, x.shape, cos.shape
    if (code := _CODES.get(dtype)) is None or len(shape) != 4 or not x.is_cpu or x.is_neg():
        return None
    batch, heads, length, width = shape
    if (
        (tables != (1, length, width) and tables != (batch, length, width))
        or not (sin.shape == tables and _are_dense(cos, sin, dtype))
        or not (0 < batch * heads * length * width <= _MOST and width % 2 == 0)
    ):
        return None
    y = empty_like(x)
    strides = x.stride() + y.stride()
    if strides[3] != 1 or strides[7] != 1:
        return None
    native.rotate(
        code, x.data_ptr(), cos.data_ptr(), sin.data_ptr(), y.data_ptr(),
        batch, heads, length, width, *strides, tables[0],
    )  # fmt: skip
    return y


def _are_dense(a: Tensor, b: Tensor, dtype: torch.dtype) -> bool:
    return (
        a.dtype is b.dtype is dtype
        and (a.is_cpu and a.is_contiguous() and not a.is_neg())
        and (b.is_cpu and b.is_contiguous() and not b.is_neg())
    )
