"""The tables that codes index: code books for weights, and multipliers for scales."""

from math import isnan, nan
from typing import NamedTuple


def _small_floats(exponent_bits: int, mantissa_bits: int) -> list[float]:
    """The magnitudes of a float format that has subnormals and no infinity, in code order."""
    steps, bias = 1 << mantissa_bits, (1 << exponent_bits - 1) - 1
    return [
        (mantissa / steps + (exponent > 0)) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(1 << exponent_bits)
        for mantissa in range(steps)
    ]


_E2M1 = _small_floats(2, 1)
_E4M3 = [*_small_floats(4, 3)[:-1], nan]
_FP4 = (0.0, 0.0625 / 12, 8 / 12, 1.0, 4 / 12, 6 / 12, 2 / 12, 3 / 12)

# NF4 is from QLoRA (Dettmers et al., 2023); it and FP4 are in bitsandbytes' code order. IQ4 is
# llama.cpp's. E2M1 and E4M3 are the Open Compute Project's. New ones go last: files hold the index.
CODEBOOKS: dict[str, tuple[float, ...]] = {
    "nf4": (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
    "fp4": (*_FP4, 0.0, *(-value for value in _FP4[1:])),
    "iq4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    "e2m1": (*_E2M1, *(-value for value in _E2M1)),
    "e4m3": (*_E4M3, *(-value for value in _E4M3)),
}  # fmt: skip


class Multipliers(NamedTuple):
    """A kind of two-level scale: each group has a small code, and each block a float."""

    bits: int
    block_size: int | None
    """The inputs that share a float, or None for a whole row."""
    levels: tuple[float, ...]


# The integers are those of llama.cpp's K-quants. New ones go last here too.
MULTIPLIERS = {
    "uint4": Multipliers(4, 256, tuple(range(16))),
    "uint6": Multipliers(6, 256, tuple(range(64))),
    "int6": Multipliers(6, 256, tuple(range(-32, 32))),
    "int8": Multipliers(8, 256, tuple(range(-128, 128))),
    "e8m0": Multipliers(8, None, (*(2.0**power for power in range(-127, 128)), nan)),
    "e4m3": Multipliers(8, None, CODEBOOKS["e4m3"]),
}


def largest(levels: tuple[float, ...]) -> float:
    """The largest magnitude in a table."""
    return max(abs(value) for value in levels if not isnan(value))
