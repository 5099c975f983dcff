"""Many rows: write a block of the weight in floats, for the vendor's matmul."""

import triton
import triton.language as tl

from .common import centered, load_grid, scale_and_zero, store


@triton.jit
def dequantize(
    codes: tl.tensor,
    grids: tl.tensor,
    fine: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    magic: tl.tensor,
    block: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    FINE: tl.constexpr,
    PLANE: tl.constexpr,
    SHARE: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Fill block [count, k] from output ``first`` on. A program does one chunk of OUTPUTS."""
    PLANES: tl.constexpr = 16 // BITS
    chunks = (k + (PLANES * PLANE - 1)) // (PLANES * PLANE)
    chunk = tl.program_id(0) % chunks
    lines = tl.program_id(0) // chunks * OUTPUTS + tl.arange(0, OUTPUTS)
    outputs = first + lines
    within = tl.arange(0, PLANE)[None, :]
    inside = (lines < count)[:, None]
    pointers = codes + (chunk.to(tl.int64) * n + outputs)[:, None] * PLANE + within
    elements = tl.load(pointers, mask=inside, eviction_policy="evict_first")
    start = chunk * (PLANES * PLANE)
    # All loads come before the first store, which the compiler may not move them past.
    grid: tl.tuple = ()
    for plane in tl.static_range(0, PLANES, SHARE):
        grid += (load_grid(grids, fine, start + plane * PLANE, outputs, n, k, GROUP, FINE),)
    for plane in tl.static_range(PLANES):
        scale, zero = scale_and_zero(grid[plane // SHARE], FINE)
        weights = centered(elements, zero[:, None], magic, plane * BITS, BITS) * scale[:, None]
        columns = start + plane * PLANE + within
        store(block + lines.to(tl.int64)[:, None] * k + columns, weights, inside & (columns < k))
