"""Device functions that the kernels share."""

import triton
import triton.language as tl

from .. import layout

FINE, OFFSETS = tl.constexpr(layout.FINE), tl.constexpr(layout.OFFSETS)
INTEGER, E8M0 = tl.constexpr(layout.INTEGER), tl.constexpr(layout.E8M0)
TWO_LEVELS = tl.constexpr(layout.INTEGER | layout.E8M0 | layout.E4M3)
BLOCK = tl.constexpr(layout.BLOCK)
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
    GRID: tl.constexpr,
) -> tl.tuple:
    """The entries of ``grids`` and ``fine`` for the groups that hold input ``start``."""
    groups = outputs
    if GROUP > 0:
        groups = (start.to(tl.uint32) // GROUP).to(tl.int64) * n + outputs
    blocks = groups
    if TWO_LEVELS & GRID:
        blocks = outputs
        if INTEGER & GRID:
            blocks = (start.to(tl.uint32) // BLOCK).to(tl.int64) * n + outputs
    inside = outputs < tl.where(start < k, n, 0)
    WORD: tl.constexpr = tl.int64 if OFFSETS & GRID else tl.int32
    words = tl.load(grids.to(tl.pointer_type(WORD)) + blocks, mask=inside, other=0)
    small = words
    if (FINE | TWO_LEVELS) & GRID:
        SMALL: tl.constexpr = tl.uint16 if OFFSETS & GRID else tl.uint8
        small = tl.load(fine.to(tl.pointer_type(SMALL)) + groups, mask=inside, other=0).to(tl.int32)
    return words, small


@inline
def read_grid(
    grid: tl.tuple, BITS: tl.constexpr, GRID: tl.constexpr, BOOK: tl.constexpr
) -> tl.tuple:
    """float32 scales, int32 zero points and float32 offsets, from what ``load_grid`` gave.

    The offsets mean nothing without the flag OFFSETS.
    """
    word = grid[0].to(tl.int32)
    zero = word & 0xFF
    if (OFFSETS | TWO_LEVELS) & GRID:
        zero = tl.full(word.shape, 0 if OFFSETS & GRID else 1 << BITS - 1, tl.int32)
    elif BOOK == "":
        word &= -0x100
    if FINE & GRID:
        word |= grid[1]
    scale = word.to(tl.float32, bitcast=True)
    offsets = scale
    if OFFSETS & GRID:
        offsets = (grid[0] >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    if TWO_LEVELS & GRID:
        scale *= _multiplier(grid[1] & 0xFF, GRID)
        offsets *= _multiplier(grid[1] >> 8, GRID)
    return scale, zero, offsets


@inline
def _multiplier(byte: tl.tensor, GRID: tl.constexpr) -> tl.tensor:
    if INTEGER & GRID:
        value = (byte << 24 >> 24).to(tl.float32)
    elif E8M0 & GRID:  # its least value is a subnormal float32
        value = tl.maximum(byte << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        value = _e4m3(byte)
    return value


@inline
def _e4m3(codes: tl.tensor) -> tl.tensor:
    """The FP8 number in each lowest byte. Its bits, moved into a float16, are 1/256 of it."""
    half = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).to(tl.int16).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * 256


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
    elif BOOK == "e4m3":
        values = _e4m3(elements.to(tl.int32) >> SHIFT)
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
