"""Up to some dozens of rows, on tensor cores."""

import triton
import triton.language as tl

from .common import INTERPRETED, centered, inline, load_grid, scale_and_zero, store_sums, widen
from .ptx import center, offset


@triton.jit
def mma(
    codes: tl.tensor,
    grids: tl.tensor,
    fine: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    magic: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    m: tl.tensor,
    steps: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    FINE: tl.constexpr,
    PLANE: tl.constexpr,
    SHARE: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STAGES: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """A program sums ``steps`` chunks, for ROWS rows and OUTPUTS outputs.

    It computes W @ x.T, since the left operand may stay in registers and the right may be
    narrow. The tensor cores see the integers ``code - zero``, which 16-bit floats hold exactly.
    Each group's sum is scaled afterwards in float32, so no weight is ever rounded.
    """
    PLANES: tl.constexpr = 16 // BITS
    row_tiles = (m + (ROWS - 1)) // ROWS
    rows = tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS)
    outputs = tl.program_id(0) // row_tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    within = tl.arange(0, PLANE)
    tile = codes + outputs.to(tl.int64)[:, None] * PLANE + within[None, :]
    lines = x + rows.to(tl.int64)[None, :] * k + within[:, None]

    sums = tl.full((OUTPUTS, ROWS), 0, tl.float32)
    if GROUP == 0:
        grid = load_grid(grids, fine, tl.full((), 0, tl.int32), outputs, n, k, GROUP, FINE)
    for step in tl.range(steps, num_stages=STAGES):
        chunk = tl.program_id(1) * steps + step
        start = chunk * (PLANES * PLANE)
        # Whatever a masked load leaves here is a finite code, and meets inputs of 0.
        inside = outputs < tl.where(start < k, n, 0)
        elements = tl.load(tile + chunk.to(tl.int64) * n * PLANE, mask=inside[:, None])
        for run in tl.static_range(0, PLANES, SHARE):
            if GROUP > 0:
                grid = load_grid(grids, fine, start + run * PLANE, outputs, n, k, GROUP, FINE)
            scale, zero = scale_and_zero(grid, FINE)
            dot = tl.full((OUTPUTS, ROWS), 0, tl.float32)
            for plane in tl.static_range(run, run + SHARE):
                first = start + plane * PLANE
                inside_x = (first + within < k)[:, None] & (rows < m)[None, :]
                values = tl.load(lines + first, mask=inside_x, other=0.0)
                dot = _multiply(elements, zero, magic, values, dot, plane * BITS, BITS, PTX)
            sums = tl.fma(dot, scale[:, None], sums)
    store_sums(y, partials, sums, rows[None, :], outputs[:, None], m, n)


@inline
def _multiply(
    elements: tl.tensor,
    zero: tl.tensor,
    magic: tl.tensor,
    values: tl.tensor,
    dot: tl.tensor,
    SHIFT: tl.constexpr,
    BITS: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """``dot`` plus one plane's ``(code - zero) @ values``."""
    BFLOAT: tl.constexpr = values.dtype != tl.float16
    HALF: tl.constexpr = tl.bfloat16 if BFLOAT else tl.float16
    if PTX:
        origin = (-offset(SHIFT, BITS, BFLOAT) - zero.to(tl.float32)).to(HALF)
        weights = tl.inline_asm_elementwise(
            center(SHIFT, BITS, BFLOAT),
            "=r,r,r",
            [elements, origin[:, None]],
            dtype=origin.dtype,
            is_pure=True,
            pack=2,
        )
    else:
        weights = centered(elements, zero[:, None], magic, SHIFT, BITS)
    if values.dtype == tl.float32:
        # Three bfloat16 numbers hold the 24 bits of a float32. TF32 would keep 11.
        for _ in tl.static_range(3):
            part = (values.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
            values -= part
            dot = _dot(weights, part, dot, HALF)
    else:
        dot = _dot(weights, values, dot, HALF)
    return dot


@inline
def _dot(left: tl.tensor, right: tl.tensor, dot: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """``dot + left @ right``, for factors that the dtype HALF holds exactly."""
    if INTERPRETED:  # the interpreter would multiply bfloat16's bits as integers
        dot = tl.dot(left, widen(right), dot)
    else:
        dot = tl.dot(left.to(HALF), right.to(HALF), dot)
    return dot
