"""PTX that turns two codes at a time into 16-bit floats: ``code - zero``, or a code book's levels.

$0 is the result, $1 two elements, and $2 twice the float ``-(offset + zero)``.
"""

import triton


@triton.constexpr_function
def decode_pair(shift: int, bits: int, book: str, bfloat: bool) -> str:
    """For the codes at bit ``shift``. ``book`` is "e4m3", or 16 little-endian floats in hex."""
    if book == "e4m3":
        return str(widen_fp8(shift, bfloat))
    return str(look_up(shift, book) if book else center(shift, bits, bfloat))


@triton.constexpr_function
def place(shift: int, bits: int, bfloat: bool) -> int:
    """The bit of a mantissa that ``center`` puts a code at.

    A float16's has 10 bits, so it can take most codes of a byte where they lie, with no shift.
    """
    return 0 if bfloat or shift % 8 + bits > 10 else shift % 8


@triton.constexpr_function
def offset(shift: int, bits: int, bfloat: bool) -> int:
    """What the masking step of ``center`` adds to the codes that lie at bit ``shift``."""
    if bfloat:
        return -128 if bits == 8 else 128
    return 1024 >> int(place(shift, bits, bfloat))


@triton.constexpr_function
def center(shift: int, bits: int, bfloat: bool) -> str:
    """Put a code into the mantissa of a power of two, where its lowest bit is worth 1."""
    at = int(place(shift, bits, bfloat))
    kind, one, power = ("bf16x2", 0x3F80, 0x4300) if bfloat else ("f16x2", 0x3C00, 0x6400)
    twice = 0x10001
    mask = min((1 << bits) - 1, 0x7F if bfloat else 0xFF) << at
    text = f"mov.b32 one, {one * twice}; shr.b32 both, $1, {shift - at}; "
    # 0xEA is (a & b) | c, and 0x6A is (a & b) ^ c.
    text += f"lop3.b32 code, both, {mask * twice}, {(power - (at << 10)) * twice}, 0xEA; "
    if bfloat and bits == 8:
        # A bfloat16 holds 7 bits. The eighth lands in an exponent, to choose -256 or -128.
        text += f"lop3.b32 top, both, {0x80 * twice}, {0xC380 * twice}, 0x6A; "
        text += "fma.rn.bf16x2 code, code, one, top; "
    # Before sm_90, fma is the only arithmetic on bfloat16.
    return "{ .reg .b32 one, both, code, top; " + text + f"fma.rn.{kind} $0, code, one, $2; " + "}"


@triton.constexpr_function
def widen_fp8(shift: int, bfloat: bool) -> str:
    """Move an E4M3 number's bits into place, and multiply by the gap between the two biases."""
    kind, down, gap = ("bf16x2", 4, 0x7B80) if bfloat else ("f16x2", 1, 0x5C00)
    twice = 0x10001
    text = f"mov.b32 gap, {gap * twice}; mov.b32 none, 0; shl.b32 top, $1, {8 - shift}; "
    text += f"shr.b32 size, top, {down}; and.b32 size, size, {(0x7F00 >> down) * twice}; "
    text += f"lop3.b32 size, top, {hex(0x8000 * twice)}, size, 0xEA; "
    return (
        "{ .reg .b32 gap, none, top, size; " + text + f"fma.rn.{kind} $0, size, gap, none; " + "}"
    )


@triton.constexpr_function
def look_up(shift: int, book: str) -> str:
    """Read a table that lies in registers. ``prmt`` picks four bytes of eight, by four nibbles.

    All but the last three instructions are the same for the four planes, and the assembler keeps
    one copy of them: three instructions a weight, where a load from memory would stall.
    """
    table = bytes.fromhex(book)
    # A code's low three bits pick a byte in each half of the table. Its top bit picks the half.
    text = f"and.b32 within, $1, {0x77777777}; shr.b32 half, $1, 1; "
    text += f"lop3.b32 half, half, {0x44444444}, {0x32103210}, 0xEA; "
    for element in ("first", "second"):
        for name, column in (("low", table[0::2]), ("high", table[1::2])):
            a, b, c, d = [int.from_bytes(column[i : i + 4], "little") for i in (0, 4, 8, 12)]
            text += f"prmt.b32 lower, {a}, {b}, within; prmt.b32 upper, {c}, {d}, within; "
            text += f"prmt.b32 {name}, lower, upper, half; "
        text += f"prmt.b32 {element}, low, high, {0x5140 if shift < 8 else 0x7362}; "
        text += "shr.b32 within, within, 16; shr.b32 half, half, 16; " * (element == "first")
    text += f"prmt.b32 $0, first, second, {0x7632 if shift % 8 else 0x5410}; "
    return "{ .reg .b32 within, half, lower, upper, low, high, first, second; " + text + "}"
