"""Device functions that the kernels share."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))

# tl.sum and tl.zeros cannot be interpreted if anything imported Triton before TRITON_INTERPRET
# was set. tl.reduce with this function, and tl.full, always can.
ADD = tl.standard._sum_combine

# The interpreter patches all of Triton anew for each call of a jitted function, which would be
# most of its time. To it, a device function is plain Python anyway.
inline = (lambda function: function) if INTERPRETED else triton.jit


@inline
def load_grid(
    grids: tl.tensor,
    fine: tl.tensor,
    start: tl.tensor,
    outputs: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    GROUP: tl.constexpr,
    FINE: tl.constexpr,
) -> tl.tuple:
    """The grid words of the groups that hold input ``start``, and their scales' lowest bytes."""
    offsets = outputs
    if GROUP > 0:
        offsets = (start.to(tl.uint32) // GROUP).to(tl.int64) * n + outputs
    inside = outputs < tl.where(start < k, n, 0)
    words = tl.load(grids + offsets, mask=inside, other=0)
    lowest = words
    if FINE:
        lowest = tl.load(fine + offsets, mask=inside, other=0).to(tl.int32)
    return words, lowest


@inline
def scale_and_zero(grid: tl.tuple, FINE: tl.constexpr, BOOK: tl.constexpr) -> tl.tuple:
    """float32 scales and int32 zero points, from what ``load_grid`` gave."""
    scale = grid[0]
    if BOOK == "":
        scale &= -0x100
    if FINE:
        scale |= grid[1]
    return scale.to(tl.float32, bitcast=True), grid[0] & 0xFF


@inline
def decode(
    elements: tl.tensor,
    zero: tl.tensor,
    magic: tl.tensor,
    levels: tl.tensor,
    SHIFT: tl.constexpr,
    BITS: tl.constexpr,
    BOOK: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """The codes at bit ``SHIFT`` of ``elements`` as float32 at a scale of 1, exactly."""
    if BOOK == "":
        # In the float 2**(23 - SHIFT) that bit is worth 1, so the code needs no shift, and no
        # conversion, which would run at a quarter of the rate or less.
        base = magic - (SHIFT << 23)
        code = (elements.to(tl.int32) & ((1 << BITS) - 1 << SHIFT)) | base
        origin = zero * (1 << SHIFT) + base
        values = code.to(tl.float32, bitcast=True) - origin.to(tl.float32, bitcast=True)
    else:
        pointers = levels + (elements.to(tl.int32) >> SHIFT & 15)
        if PTX:  # tl.load would deal the codes out to the threads anew
            values = tl.inline_asm_elementwise(
                "ld.global.nc.f32 $0, [$1];", "=f,l", [pointers], tl.float32, is_pure=True, pack=1
            )
        else:
            values = tl.load(pointers)
    return values


@inline
def widen(values: tl.tensor) -> tl.tensor:
    """Any float dtype -> float32."""
    if INTERPRETED and values.dtype == tl.bfloat16:  # the interpreter's own cast is slow
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        wide = bits.to(tl.float32, bitcast=True)
    else:
        wide = values.to(tl.float32)
    return wide


@inline
def store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Store float32 ``values``, rounded to the nearest of the pointers' dtype."""
    if INTERPRETED and pointers.dtype.element_ty == tl.bfloat16:  # the interpreter truncates
        bits = values.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        tl.store(pointers, bits.to(tl.uint16).to(tl.bfloat16, bitcast=True), mask=mask)
    else:
        tl.store(pointers, values.to(pointers.dtype.element_ty), mask=mask)
