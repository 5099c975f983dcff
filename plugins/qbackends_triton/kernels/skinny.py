"""Up to 16 rows of 16-bit inputs, on NVIDIA's tensor cores, in one launch. Memory bounds it."""

import triton
import triton.language as tl

from .common import ADD, OFFSETS, decode, inline, load_grid, read_grid, store, widen
from .ptx import decode_pair, offset, place


@triton.jit
def skinny(
    codes: tl.tensor,
    grids: tl.tensor,
    fine: tl.tensor,
    levels: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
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
    CHUNKS: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    """A program sums all of K for OUTPUTS outputs. In each step, each of its warps takes a chunk.

    A warp loads a *strip*, one plane of 8 outputs or of 8 rows, with four threads to each. That
    is how the tensor cores want their operands, except for the order along K, which does not
    matter since both share it. So no value moves between threads until the loop ends.
    """
    PLANES: tl.constexpr = 16 // BITS
    CHUNK: tl.constexpr = PLANES * PLANE
    THREADS: tl.constexpr = CHUNKS * 32
    HALF: tl.constexpr = x.dtype.element_ty
    first_output = tl.program_id(0) * OUTPUTS
    word = tl.arange(0, PLANE // 8)[None, :]

    # Loads are flat, [strip, warp, output or row, thread], and Triton deals them out in order.
    slot = tl.arange(0, OUTPUTS // 8 * THREADS)
    outputs = first_output + slot // 4 % 8 + slot // THREADS * 8
    chunk = slot % THREADS // 32
    weights = codes.to(tl.pointer_type(tl.int32))
    weights += (chunk.to(tl.int64) * n + first_output) * (PLANE // 2)
    weights = (weights + slot % 32 * (PLANE // 8) + slot // THREADS * (4 * PLANE))[:, None] + word
    start = chunk * CHUNK

    seat = tl.arange(0, ROWS // 8 * THREADS)
    rows = seat // 4 % 8 + seat // THREADS * 8
    pair = seat % THREADS // 32 * (CHUNK // 2) + seat % 4 * (PLANE // 8)
    inputs = x.to(tl.pointer_type(tl.int32)) + rows.to(tl.int64) * (k // 16 * 8)
    inputs = (inputs + pair)[:, None] + word
    left = tl.where(rows < m, k, 0) - pair * 2

    sums = tl.full((OUTPUTS // 8 * THREADS, ROWS // 4), 0, tl.float32)
    words, grid = _fetch(
        weights, grids, fine, start, outputs, n, k, BITS, GROUP, GRID, PLANE, SHARE
    )
    if PREFETCH:
        values = _inputs(inputs, left, BITS, PLANE)
    for step in range(steps):
        # The next step's weights travel while this step's are multiplied. With PREFETCH its inputs
        # do too, which takes more registers.
        if not PREFETCH:
            values = _inputs(inputs, left, BITS, PLANE)
        weights += n.to(tl.int64) * (CHUNKS * PLANE // 2)
        inputs += CHUNKS * CHUNK // 2
        start += CHUNKS * CHUNK
        left -= CHUNKS * CHUNK
        next_words, next_grid = _fetch(
            weights, grids, fine, start, outputs, n, k, BITS, GROUP, GRID, PLANE, SHARE
        )
        if PREFETCH:
            next_values = _inputs(inputs, left, BITS, PLANE)
        # Without a branch here, the compiler moves those loads to the end of the step.
        if step * (CHUNKS * CHUNK) < k:
            sums = _accumulate(
                sums, words, grid, values, magic, levels, HALF, BITS, GRID, BOOK, SHARE, PTX, CHUNKS
            )
        words, grid = next_words, next_grid
        if PREFETCH:
            values = next_values

    total = tl.reduce(tl.reshape(sums, (OUTPUTS // 8, CHUNKS, 8, 4, ROWS // 8, 2)), 1, ADD)
    total = tl.reshape(tl.permute(total, (3, 2, 4, 0, 1)), (ROWS, OUTPUTS))
    lines, columns = tl.arange(0, ROWS)[:, None], first_output + tl.arange(0, OUTPUTS)[None, :]
    store(y + lines.to(tl.int64) * n + columns, total, (lines < m) & (columns < n))


@inline
def _fetch(
    weights: tl.tensor,
    grids: tl.tensor,
    fine: tl.tensor,
    start: tl.tensor,
    outputs: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    GRID: tl.constexpr,
    PLANE: tl.constexpr,
    SHARE: tl.constexpr,
) -> tl.tuple:
    """One step's codes, and a grid for each SHARE planes."""
    # Whatever a masked load leaves here is a finite code, and meets a scale of 0.
    inside = (start < k) & (outputs < n)
    words = tl.load(weights, mask=inside[:, None], eviction_policy="evict_first")
    grid: tl.tuple = ()
    for plane in tl.static_range(0, 16 // BITS, SHARE):
        grid += (load_grid(grids, fine, start + plane * PLANE, outputs, n, k, GROUP, GRID),)
    return words, grid


@inline
def _inputs(
    inputs: tl.tensor, left: tl.tensor, BITS: tl.constexpr, PLANE: tl.constexpr
) -> tl.tuple:
    """One step's inputs for each plane, where rows have ``left`` more."""
    values: tl.tuple = ()
    for plane in tl.static_range(16 // BITS):
        wanted = (left > plane * PLANE)[:, None]
        values += (tl.load(inputs + plane * PLANE // 2, mask=wanted, other=0),)
    return values


@inline
def _accumulate(
    sums: tl.tensor,
    words: tl.tensor,
    grid: tl.tuple,
    values: tl.tuple,
    magic: tl.tensor,
    levels: tl.tensor,
    HALF: tl.constexpr,
    BITS: tl.constexpr,
    GRID: tl.constexpr,
    BOOK: tl.constexpr,
    SHARE: tl.constexpr,
    PTX: tl.constexpr,
    WARPS: tl.constexpr,
) -> tl.tensor:
    """``sums`` plus one step's product. As in ``mma``, a group's sum is scaled afterwards."""
    STRIPS: tl.constexpr = words.shape[0] // (WARPS * 32)
    ROWS: tl.constexpr = sums.shape[1] * 4
    for run in tl.static_range(0, 16 // BITS, SHARE):
        scale, zero, offsets = read_grid(grid[run // SHARE], BITS, GRID, BOOK)
        dot = tl.full((WARPS, STRIPS * 8, ROWS), 0, tl.float32)
        inputs = dot
        for plane in tl.static_range(run, run + SHARE):
            if PTX:
                pairs = _decode_pairs(words, zero, plane * BITS, BITS, BOOK, tl.bfloat16 == HALF)
                weights = _halves(pairs, PTX).to(HALF, bitcast=True)
                factors = _halves(values[plane], PTX).to(HALF, bitcast=True)
            else:
                elements, zeros = _halves(words, PTX), zero[:, None, None]
                weights = decode(elements, zeros, magic, levels, plane * BITS, BITS, BOOK, PTX)
                factors = widen(_halves(values[plane], PTX).to(HALF, bitcast=True))
            right = tl.permute(_operand(factors, WARPS), (0, 2, 1))
            dot = tl.dot(_operand(weights, WARPS), right, dot)
            if OFFSETS & GRID:
                ones = tl.full((WARPS, STRIPS * 8, right.shape[1]), 1, right.dtype)
                inputs = tl.dot(ones, right, inputs)
        sums = tl.fma(_own(dot), scale[:, None], sums)
        if OFFSETS & GRID:
            sums = tl.fma(_own(inputs), offsets[:, None], sums)
    return sums


@inline
def _own(dot: tl.tensor) -> tl.tensor:
    """[warp, output, row] -> [slot, the rows that its thread holds]. No value moves."""
    WARPS: tl.constexpr = dot.shape[0]
    STRIPS: tl.constexpr = dot.shape[1] // 8
    ROWS: tl.constexpr = dot.shape[2]
    own = tl.permute(tl.reshape(dot, (WARPS, STRIPS, 8, ROWS // 8, 4, 2)), (1, 0, 2, 4, 3, 5))
    return tl.reshape(own, (STRIPS * WARPS * 32, ROWS // 4))


@inline
def _operand(strips: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """[slot, word, 2] -> [warp, output or row, K], in the order that leaves each value in place."""
    STRIPS: tl.constexpr = strips.shape[0] // (WARPS * 32)
    WORDS: tl.constexpr = strips.shape[1]
    spread = tl.reshape(strips, (STRIPS, WARPS, 8, 4, WORDS, 2))
    return tl.reshape(tl.permute(spread, (1, 0, 2, 4, 3, 5)), (WARPS, STRIPS * 8, WORDS * 8))


@inline
def _decode_pairs(
    words: tl.tensor,
    zero: tl.tensor,
    SHIFT: tl.constexpr,
    BITS: tl.constexpr,
    BOOK: tl.constexpr,
    BFLOAT: tl.constexpr,
) -> tl.tensor:
    """The two 16-bit floats of each word's codes at bit ``SHIFT``, still in one int32."""
    if BFLOAT:
        origin = (-offset(SHIFT, BITS, BFLOAT) - zero.to(tl.float32)).to(tl.int32, bitcast=True)
        twice = (origin >> 16 & 0xFFFF) * 0x10001
    else:  # the zero point goes into the mantissa of -offset, as a code does into that of offset
        PLACE: tl.constexpr = place(SHIFT, BITS, BFLOAT)
        twice = zero * (0x10001 << PLACE) + ((0xE400 - (PLACE << 10)) * 0x10001 - (1 << 32))
    return tl.inline_asm_elementwise(
        decode_pair(SHIFT, BITS, BOOK, BFLOAT),
        "=r,r,r",
        [words, twice[:, None]],
        dtype=tl.int32,
        is_pure=True,
        pack=1,
    )


@inline
def _halves(words: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """int32 [a, b] -> int16 [a, b, 2]."""
    halves = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))
    if PTX:
        # This copy costs nothing, and hides the join. Seeing one, Triton 3.6 would want the
        # operands in another order, and shuffle them between threads.
        halves = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [halves], dtype=tl.int16, is_pure=False, pack=2
        )
    return halves
