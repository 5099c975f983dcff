"""A few rows, without tensor cores. Memory bounds it."""

import triton
import triton.language as tl

from .common import ADD, OFFSETS, decode, inline, load_grid, read_grid, store, widen


@triton.jit
def gemv(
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
) -> None:
    """A program sums ``steps`` times CHUNKS chunks, for ROWS rows and OUTPUTS outputs.

    Tensors are [output, thread, 8]. A thread reads 16 bytes of each of several outputs, which
    share its inputs, and talks to no other thread until the loop ends.
    """
    PLANES: tl.constexpr = 16 // BITS
    LANES: tl.constexpr = PLANE // 8  # threads to a chunk of one output
    THREADS: tl.constexpr = CHUNKS * 8 * LANES
    EACH: tl.constexpr = OUTPUTS // 8  # outputs to a thread

    row_tiles = (m + (ROWS - 1)) // ROWS
    first_row = tl.program_id(0) % row_tiles * ROWS
    first_output = tl.program_id(0) // row_tiles * OUTPUTS

    # Loads are flat, because Triton then deals them out to the threads in order.
    slot = tl.arange(0, EACH * THREADS)
    outputs = first_output + slot // THREADS * 8 + slot // LANES % 8
    chunk = slot % THREADS // (8 * LANES)
    pointers = codes.to(tl.pointer_type(tl.int32)) + slot % LANES * 4
    pointers += (chunk.to(tl.int64) * n + outputs) * (PLANE // 2)
    pointers = pointers[:, None] + tl.arange(0, 4)[None, :]
    start = chunk * (PLANES * PLANE)
    thread = tl.arange(0, THREADS)
    inputs = thread // (8 * LANES) * (PLANES * PLANE) + thread % LANES * 8

    sums = (tl.full((EACH, THREADS), 0, tl.float32),) * ROWS
    words, grid = _fetch(
        pointers, grids, fine, start, outputs, n, k, GROUP, GRID, PLANE, PLANES, SHARE
    )
    if ROWS == 1:
        values = _inputs(x, first_row, inputs, m, k, PLANE, PLANES, ROWS)
    for step in range(steps):
        # The next step's weights travel while this step's are multiplied. So do its inputs,
        # where there are registers for them.
        if ROWS > 1:
            values = _inputs(x, first_row, inputs, m, k, PLANE, PLANES, ROWS)
        pointers += n.to(tl.int64) * (CHUNKS * PLANE // 2)
        start += CHUNKS * PLANES * PLANE
        inputs += CHUNKS * PLANES * PLANE
        next_words, next_grid = _fetch(
            pointers, grids, fine, start, outputs, n, k, GROUP, GRID, PLANE, PLANES, SHARE
        )
        if ROWS == 1:
            next_values = _inputs(x, first_row, inputs, m, k, PLANE, PLANES, ROWS)
        # Without a branch here, the compiler moves those loads to the end of the step.
        if step * (CHUNKS * PLANES * PLANE) < k:
            sums = _accumulate(
                sums, words, grid, values, magic, levels, BITS, GRID, BOOK, SHARE, PTX, ROWS
            )
        words, grid = next_words, next_grid
        if ROWS == 1:
            values = next_values

    columns = first_output + tl.arange(0, OUTPUTS)
    for row in tl.static_range(ROWS):
        total = tl.reduce(tl.reshape(sums[row], (EACH, CHUNKS, 8, LANES)), 3, ADD)
        total = tl.reshape(tl.reduce(total, 1, ADD), (OUTPUTS,))
        inside = columns < tl.where(first_row + row < m, n, 0)
        store(y + (first_row + row).to(tl.int64) * n + columns, total, inside)


@inline
def _accumulate(
    sums: tl.tuple,
    words: tl.tensor,
    grid: tl.tuple,
    values: tl.tuple,
    magic: tl.tensor,
    levels: tl.tensor,
    BITS: tl.constexpr,
    GRID: tl.constexpr,
    BOOK: tl.constexpr,
    SHARE: tl.constexpr,
    PTX: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """Each row's ``sums``, plus one step's weights times its ``values``."""
    EACH: tl.constexpr = sums[0].shape[0]
    THREADS: tl.constexpr = sums[0].shape[1]
    pairs = tl.reshape(words, (EACH, THREADS, 4))
    elements = tl.reshape(tl.join(pairs, pairs >> 16), (EACH, THREADS, 8))
    for plane in tl.static_range(16 // BITS):
        scale, zero, offsets = read_grid(grid[plane // SHARE], BITS, GRID, BOOK)
        scale = tl.reshape(scale, (EACH, THREADS))
        zero = tl.reshape(zero, (EACH, THREADS, 1))
        weights = _unstack(decode(elements, zero, magic, levels, plane * BITS, BITS, BOOK, PTX))
        updated: tl.tuple = ()
        for row in tl.static_range(ROWS):
            factors = _unstack(widen(values[plane * ROWS + row])[None, :, :])
            # A chain of fused multiply-adds. A sum over an axis takes half as many more.
            dot = weights[0] * factors[0]
            for i in tl.static_range(1, 8):
                dot = tl.fma(weights[i], factors[i], dot)
            total = tl.fma(dot, scale, sums[row])
            if OFFSETS & GRID:
                inputs = factors[0]
                for i in tl.static_range(1, 8):
                    inputs += factors[i]
                total += inputs * tl.reshape(offsets, (EACH, THREADS))
            updated += (total,)
        sums = updated
    return sums


@inline
def _fetch(
    pointers: tl.tensor,
    grids: tl.tensor,
    fine: tl.tensor,
    start: tl.tensor,
    outputs: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    GROUP: tl.constexpr,
    GRID: tl.constexpr,
    PLANE: tl.constexpr,
    PLANES: tl.constexpr,
    SHARE: tl.constexpr,
) -> tl.tuple:
    """The chunks that begin at the inputs ``start``, and a grid for each SHARE planes."""
    # Whatever a masked load leaves here is a finite code, and meets a scale of 0.
    inside = (start < k) & (outputs < n)
    words = tl.load(pointers, mask=inside[:, None], eviction_policy="evict_first")
    grid: tl.tuple = ()
    for plane in tl.static_range(0, PLANES, SHARE):
        grid += (load_grid(grids, fine, start + plane * PLANE, outputs, n, k, GROUP, GRID),)
    return words, grid


@inline
def _inputs(
    x: tl.tensor,
    first_row: tl.tensor,
    inputs: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    PLANE: tl.constexpr,
    PLANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """[thread, 8] for each plane and row: what meets the chunks that begin at ``inputs``."""
    values: tl.tuple = ()
    for plane in tl.static_range(PLANES):
        for row in tl.static_range(ROWS):
            pointers = (x + (first_row + row).to(tl.int64) * k + inputs + plane * PLANE)[:, None]
            inside = (inputs + plane * PLANE < tl.where(first_row + row < m, k, 0))[:, None]
            if x.dtype.element_ty == tl.float32:
                # A load of more than 16 bytes would be spread over two threads.
                low = tl.load(pointers + tl.arange(0, 4)[None, :], mask=inside, other=0.0)
                high = tl.load(pointers + tl.arange(4, 8)[None, :], mask=inside, other=0.0)
                eight = tl.reshape(tl.permute(tl.join(low, high), (0, 2, 1)), (low.shape[0], 8))
            else:
                eight = tl.load(pointers + tl.arange(0, 8)[None, :], mask=inside, other=0.0)
            values += (eight,)
    return values


@inline
def _unstack(tile: tl.tensor) -> tl.tuple:
    """[a, b, 8] -> 8 times [a, b]. It only renames registers."""
    even, odd = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1], 2, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    a, b = tl.split(first)
    c, d = tl.split(second)
    e, f = tl.split(third)
    g, h = tl.split(fourth)
    return a, c, e, g, b, d, f, h
