"""The small steps between products, in C. None passes a call on to torch."""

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
    if steps_around(x, (weight, eps), None, None) is None:
        return None
    y, width = empty_like(x), x.shape[-1]
    native.rms_norm(
        _CODES[x.dtype], x.numel() // width, width, x.data_ptr(), weight.data_ptr(), y.data_ptr(),
        eps,
    )  # fmt: skip
    return y


def steps_around(
    x: Tensor, norm: tuple[Tensor, float] | None, times: Tensor | None, plus: Tensor | None
) -> tuple[int, int, int, float] | None:
    """What C needs for the steps round a product of ``x``: three addresses or 0, and epsilon.

    The caller checks the shape of ``plus``.
    """
    dtype, shape = x.dtype, x.shape
    if dtype not in _CODES or not (shape and 0 < x.numel() <= _MOST and _address(x, dtype)):
        return None
    weight_at = times_at = plus_at = 0
    weight, eps = norm or (None, 0.0)
    if weight is not None and not (
        weight.shape == (width := shape[-1],)
        and width in _WIDTHS
        and type(eps) is float
        and (weight_at := _address(weight, dtype))
    ):
        return None
    if times is not None and not (times.shape == shape and (times_at := _address(times, dtype))):
        return None
    if plus is not None and not (plus_at := _address(plus, dtype)):
        return None
    return weight_at, times_at, plus_at, eps


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
    """Rotate the two halves of x [batch, heads, length, width] by [batch or 1, length, width]."""
    dtype, shape, tables = x.dtype, x.shape, cos.shape
    if (code := _CODES.get(dtype)) is None or len(shape) != 4 or not x.is_cpu or x.is_neg():
        return None
    batch, heads, length, width = shape
    if (
        (tables != (1, length, width) and tables != (batch, length, width))
        or sin.shape != tables
        or not ((cos_at := _address(cos, dtype)) and (sin_at := _address(sin, dtype)))
        or not (0 < batch * heads * length * width <= _MOST and width % 2 == 0)
    ):
        return None
    y = empty_like(x)
    strides = x.stride() + y.stride()
    if strides[3] != 1 or strides[7] != 1:
        return None
    native.rotate(
        code, x.data_ptr(), cos_at, sin_at, y.data_ptr(),
        batch, heads, length, width, *strides, tables[0],
    )  # fmt: skip
    return y


def _address(x: Tensor, dtype: torch.dtype) -> int:
    """Where ``x`` is, if C can read it as one run of ``dtype``; otherwise 0."""
    dense = x.dtype is dtype and x.is_cpu and x.is_contiguous() and not x.is_neg()
    return x.data_ptr() if dense else 0
