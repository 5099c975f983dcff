"""PTX that turns two codes at a time into the 16-bit floats ``code - zero``, exactly.

$0 is the result, $1 two elements, and $2 twice the float ``-(offset + zero)``.
"""

import triton


@triton.constexpr_function
def offset(shift: int, bits: int, bfloat: bool) -> int:
    """What the masking step of ``center`` adds to the codes that lie at bit ``shift``."""
    if bfloat:
        return -128 if bits == 8 else 128
    return 1024 >> shift % 8


@triton.constexpr_function
def center(shift: int, bits: int, bfloat: bool) -> str:
    """Put a code into the mantissa of a power of two, where its lowest bit is worth 1."""
    # The 10 bits of a float16's mantissa hold a whole byte, so only the high byte needs a shift.
    place = 0 if bfloat else shift % 8
    kind, one, power = ("bf16x2", 0x3F80, 0x4300) if bfloat else ("f16x2", 0x3C00, 0x6400)
    twice = 0x10001
    mask = min((1 << bits) - 1, 0x7F if bfloat else 0xFF) << place
    text = f"mov.b32 one, {one * twice}; shr.b32 both, $1, {shift - place}; "
    # 0xEA is (a & b) | c, and 0x6A is (a & b) ^ c.
    text += f"lop3.b32 code, both, {mask * twice}, {(power - (place << 10)) * twice}, 0xEA; "
    if bfloat and bits == 8:
        # A bfloat16 holds 7 bits. The eighth lands in an exponent, to choose -256 or -128.
        text += f"lop3.b32 top, both, {0x80 * twice}, {0xC380 * twice}, 0x6A; "
        text += "fma.rn.bf16x2 code, code, one, top; "
    # Before sm_90, fma is the only arithmetic on bfloat16.
    return "{ .reg .b32 one, both, code, top; " + text + f"fma.rn.{kind} $0, code, one, $2; " + "}"
