"""Some dozens of rows, on tensor cores."""

import triton
import triton.language as tl

from .common import INTERPRETED, OFFSETS, decode, inline, load_grid, read_grid, store, widen
from .ptx import decode_pair, offset


@triton.jit
def mma(
    codes: tl.tensor,
    grids: tl.tensor,
    fine: tl.tensor,
    levels: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    magic: tl.tensor,
    m: tl.tensor,
    steps: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    GRID: tl.constexpr,
    BOOK: tl.constexpr,
    PLANE: tl.constexpr,
    SHARE: tl.constexpr,
    PTX: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program sums ``steps`` chunks, for ROWS rows and OUTPUTS outputs.

    It computes W @ x.T, since the left operand may stay in registers and the right may be
    narrow. The tensor cores see the integers ``code - zero``, which 16-bit floats hold exactly.
    Each group's sum is scaled afterwards in float32, so no weight is ever rounded. A code book's
    levels are rounded to the input's dtype. An offset multiplies the sum of its group's inputs,
    which is their product with weights of 1.

    It writes y [m, n], or if K is split across programs, its slice of partials [splits, m, n].
    """
    PLANES: tl.constexpr = 16 // BITS
    HALF: tl.constexpr = tl.float16 if x.dtype.element_ty == tl.float16 else tl.bfloat16
    row_tiles = (m + (ROWS - 1)) // ROWS
    first_row = tl.program_id(0) % row_tiles * ROWS
    rows = first_row + tl.arange(0, ROWS)
    outputs = tl.program_id(0) // row_tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    within = tl.arange(0, PLANE)
    tile = codes + outputs.to(tl.int64)[:, None] * PLANE + within[None, :]
    lines = x + rows.to(tl.int64)[None, :] * k + within[:, None]

    sums = tl.full((OUTPUTS, ROWS), 0, tl.float32)
    if GROUP == 0:
        grid = load_grid(grids, fine, tl.full((), 0, tl.int32), outputs, n, k, GROUP, GRID)
    for step in tl.range(steps, num_stages=STAGES):
        chunk = tl.program_id(1) * steps + step
        start = chunk * (PLANES * PLANE)
        # Whatever a masked load leaves here is a finite code, and meets inputs of 0.
        inside = outputs < tl.where(start < k, n, 0)
        elements = tl.load(tile + chunk.to(tl.int64) * n * PLANE, mask=inside[:, None])
        for run in tl.static_range(0, PLANES, SHARE):
            if GROUP > 0:
                grid = load_grid(grids, fine, start + run * PLANE, outputs, n, k, GROUP, GRID)
            scale, zero, offsets = read_grid(grid, BITS, GRID, BOOK)
            dot = tl.full((OUTPUTS, ROWS), 0, tl.float32)
            inputs = dot
            for plane in tl.static_range(run, run + SHARE):
                first = start + plane * PLANE
                inside_x = (first + within < k)[:, None] & (rows < m)[None, :]
                values = tl.load(lines + first, mask=inside_x, other=0.0)
                weights = _weights(
                    elements, zero, magic, levels, plane * BITS, BITS, BOOK, PTX, HALF
                )
                dot = _multiply(weights, values, dot, HALF)
                if OFFSETS & GRID:
                    inputs = _multiply(tl.full(weights.shape, 1, tl.float32), values, inputs, HALF)
            sums = tl.fma(dot, scale[:, None], sums)
            if OFFSETS & GRID:
                sums = tl.fma(inputs, offsets[:, None], sums)
    if tl.num_programs(1) == 1:
        _write(y, sums, first_row, outputs, m, n)
    else:
        _write(partials + tl.program_id(1).to(tl.int64) * m * n, sums, first_row, outputs, m, n)


@inline
def _write(
    result: tl.tensor,
    sums: tl.tensor,
    first_row: tl.tensor,
    outputs: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
) -> None:
    """Store [output, row] in result [m, n], 16 rows at a time: each value takes an address."""
    if sums.shape[1] > 16:
        halves = tl.reshape(sums, (sums.shape[0], 2, sums.shape[1] // 2))
        low, high = tl.split(tl.permute(halves, (0, 2, 1)))
        _write(result, low, first_row, outputs, m, n)
        if first_row + low.shape[1] < m:
            _write(result, high, first_row + low.shape[1], outputs, m, n)
    else:
        rows = first_row + tl.arange(0, sums.shape[1])[None, :]
        inside = outputs[:, None] < tl.where(rows < m, n, 0)
        store(result + rows.to(tl.int64) * n + outputs[:, None], sums, inside)


@inline
def _weights(
    elements: tl.tensor,
    zero: tl.tensor,
    magic: tl.tensor,
    levels: tl.tensor,
    SHIFT: tl.constexpr,
    BITS: tl.constexpr,
    BOOK: tl.constexpr,
    PTX: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    """One plane's weights at a scale of 1."""
    BFLOAT: tl.constexpr = tl.bfloat16 == HALF
    if PTX:
        origin = (-offset(SHIFT, BITS, BFLOAT) - zero.to(tl.float32)).to(HALF)
        weights = tl.inline_asm_elementwise(
            decode_pair(SHIFT, BITS, BOOK, BFLOAT),
            "=r,r,r",
            [elements, origin[:, None]],
            dtype=origin.dtype,
            is_pure=True,
            pack=2,
        )
    else:
        weights = decode(elements, zero[:, None], magic, levels, SHIFT, BITS, BOOK, PTX)
    return weights


@inline
def _multiply(
    weights: tl.tensor, values: tl.tensor, dot: tl.tensor, HALF: tl.constexpr
) -> tl.tensor:
    """``dot + weights @ values``, for weights that the dtype HALF holds exactly."""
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
