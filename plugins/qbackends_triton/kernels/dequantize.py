"""Write part of the weight in floats: a block for the vendor's matmul, or an embedding's rows."""

import triton
import triton.language as tl

from .common import OFFSETS, decode, inline, load_grid, read_grid, store


@triton.jit
def dequantize(
    codes: tl.tensor,
    grids: tl.tensor,
    fine: tl.tensor,
    levels: tl.tensor,
    block: tl.tensor,
    n: tl.tensor,
    width: tl.tensor,
    magic: tl.tensor,
    first_output: tl.tensor,
    first_chunk: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    GRID: tl.constexpr,
    BOOK: tl.constexpr,
    PLANE: tl.constexpr,
    SHARE: tl.constexpr,
    PTX: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Fill block [count, columns] from that output and chunk on, one tile to a program."""
    CHUNK: tl.constexpr = 16 // BITS * PLANE
    chunks = (columns + (CHUNK - 1)) // CHUNK
    chunk = tl.program_id(0) % chunks
    lines = tl.program_id(0) // chunks * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    outputs = tl.where(lines < count, first_output + lines, n)
    _write(
        codes, grids, fine, levels, n, width, magic, outputs, first_chunk + chunk,
        block + lines.to(tl.int64) * columns + chunk * CHUNK, columns - chunk * CHUNK,
        BITS, GROUP, GRID, BOOK, PLANE, SHARE, PTX,
    )  # fmt: skip


@triton.jit
def gather(
    codes: tl.tensor,
    grids: tl.tensor,
    fine: tl.tensor,
    levels: tl.tensor,
    index: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    width: tl.tensor,
    magic: tl.tensor,
    count: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    GRID: tl.constexpr,
    BOOK: tl.constexpr,
    PLANE: tl.constexpr,
    SHARE: tl.constexpr,
    PTX: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Fill rows [count, width] with the outputs that index [count] names."""
    CHUNK: tl.constexpr = 16 // BITS * PLANE
    chunks = (width + (CHUNK - 1)) // CHUNK
    chunk = tl.program_id(0) % chunks
    lines = tl.program_id(0) // chunks * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    named = tl.load(index + lines, mask=lines < count, other=0)
    known = (named >= 0) & (named < n)
    tl.device_assert(known, "an id is outside the embedding: check the tokenizer")
    outputs = tl.where(known & (lines < count), named.to(tl.int32), n)
    _write(
        codes, grids, fine, levels, n, width, magic, outputs, chunk,
        rows + lines.to(tl.int64) * width + chunk * CHUNK, width - chunk * CHUNK,
        BITS, GROUP, GRID, BOOK, PLANE, SHARE, PTX,
    )  # fmt: skip


@inline
def _write(
    codes: tl.tensor,
    grids: tl.tensor,
    fine: tl.tensor,
    levels: tl.tensor,
    n: tl.tensor,
    width: tl.tensor,
    magic: tl.tensor,
    outputs: tl.tensor,
    chunk: tl.tensor,
    targets: tl.tensor,
    room: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    GRID: tl.constexpr,
    BOOK: tl.constexpr,
    PLANE: tl.constexpr,
    SHARE: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """Write at most ``room`` weights of a chunk to ``targets``, for each of ``outputs`` below n."""
    PLANES: tl.constexpr = 16 // BITS
    within = tl.arange(0, PLANE)[None, :]
    pointers = codes + (chunk.to(tl.int64) * n + outputs) * PLANE + within
    elements = tl.load(pointers, mask=outputs < n, eviction_policy="evict_first")
    start = chunk * (PLANES * PLANE)
    if GROUP % PLANE != 0:  # each weight looks up its own group
        start += within
    # All loads come before the first store, which the compiler may not move them past.
    grid: tl.tuple = ()
    for plane in tl.static_range(0, PLANES, SHARE):
        grid += (load_grid(grids, fine, start + plane * PLANE, outputs, n, width, GROUP, GRID),)
    for plane in tl.static_range(PLANES):
        scale, zero, offsets = read_grid(grid[plane // SHARE], BITS, GRID, BOOK)
        weights = decode(elements, zero, magic, levels, plane * BITS, BITS, BOOK, PTX) * scale
        if OFFSETS & GRID:
            weights += offsets
        place = plane * PLANE + within
        store(targets + place, weights, (outputs < n) & (place < room))
