"""How a weight is quantized: bits, groups, symmetry and code book."""

from __future__ import annotations

import re
from dataclasses import dataclass

from .errors import UsageError

BITS = (2, 3, 4, 8)

# NF4 is from QLoRA (Dettmers et al., 2023). Both tables are in bitsandbytes' code order.
_FP4_MAGNITUDES = (0.0, 0.0625 / 12, 8 / 12, 1.0, 4 / 12, 6 / 12, 2 / 12, 3 / 12)
CODEBOOKS: dict[str, tuple[float, ...]] = {
    "nf4": (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
    "fp4": (*_FP4_MAGNITUDES, 0.0, *(-value for value in _FP4_MAGNITUDES[1:])),
}  # fmt: skip

_GRAMMAR = re.compile(r"(?:int(\d{1,2})|(nf4|fp4))(?:-(?:g(\d{1,9})|(row)))?(?:-(sym|asym))?")
_EXAMPLES = "'int8', 'int4', 'int4-g64', 'int4-g32-sym', 'int3-g64', 'int2-g32' or 'nf4'"


@dataclass(frozen=True)
class Scheme:
    """A quantization grid.

    Attributes:
        bits: 2, 3, 4 or 8.
        group_size: inputs that share a scale, or None for a whole row. The last group of a
            row may be partial.
        symmetric: the zero point is ``2 ** (bits - 1)`` everywhere, and is not stored.
        codebook: "nf4" or "fp4" if codes index a table of 16 values instead of a line.
    """

    bits: int = 8
    group_size: int | None = None
    symmetric: bool = True
    codebook: str | None = None

    def __post_init__(self) -> None:
        if type(self.bits) is not int or self.bits not in BITS:
            raise UsageError(f"A scheme cannot have {self.bits!r} bits. Use 2, 3, 4 or 8.")
        size = self.group_size
        if size is not None and (type(size) is not int or size < 1):
            raise UsageError(
                f"A scheme cannot have a group size of {size!r}. "
                "Use a positive integer, or None for one group a row."
            )
        if self.codebook is not None and (
            self.codebook not in CODEBOOKS or self.bits != 4 or not self.symmetric
        ):
            raise UsageError(
                f"A scheme cannot have the code book {self.codebook!r} here. "
                "The code books are 'nf4' and 'fp4'; both are 4-bit and symmetric."
            )

    @classmethod
    def parse(cls, scheme: Scheme | str, in_features: int | None = None) -> Scheme:
        """Read ``int<bits>|nf4|fp4[-g<size>|-row][-sym|-asym]``; a Scheme passes through.

        Integer schemes are asymmetric unless they say otherwise, except that int8 without
        groups is symmetric. Below 8 bits, the group size when none is given is the largest
        of 128, 64 and 32 that divides ``in_features``, or else 128.
        """
        if isinstance(scheme, Scheme):
            return scheme
        match = _GRAMMAR.fullmatch(scheme.strip().lower()) if isinstance(scheme, str) else None
        if match is None:
            raise UsageError(f"Unknown scheme {scheme!r}. Use one such as {_EXAMPLES}.")
        width, codebook, group, row, symmetry = match.groups()
        bits = int(width or 4)
        size: int | None
        if group:
            size = int(group)
        elif row or bits == 8:
            size = None
        elif codebook:
            size = 64
        else:
            size = next((g for g in (128, 64, 32) if (in_features or 0) % g == 0), 128)
        symmetric = symmetry == "sym" if symmetry else _symmetric_by_default(bits, size, codebook)
        try:
            return cls(bits, size, symmetric, codebook)
        except UsageError as error:
            raise UsageError(f"Unknown scheme {scheme!r}. {error}") from None

    def __str__(self) -> str:
        text = self.codebook or f"int{self.bits}"
        if self.group_size is None:
            text += "" if self.bits == 8 else "-row"
        elif not (self.codebook and self.group_size == 64):
            text += f"-g{self.group_size}"
        if self.symmetric != _symmetric_by_default(self.bits, self.group_size, self.codebook):
            text += "-sym" if self.symmetric else "-asym"
        return text

    @property
    def levels(self) -> tuple[float, ...] | None:
        """The value of each of the 16 codes at a scale of 1, for a code-book scheme."""
        return CODEBOOKS[self.codebook] if self.codebook else None

    @property
    def features(self) -> frozenset[str]:
        """What this scheme needs beyond 2, 3, 4 or 8 bits, integer zero points, NF4 and FP4.

        Backends, formats and methods list the features that they know, and the core never gives
        them a scheme that has any other. Every scheme that exists today has none.
        """
        return frozenset()

    def unsupported(self, known: frozenset[str]) -> str | None:
        """Why something that knows only the features ``known`` cannot take this scheme, or None."""
        if missing := self.features - frozenset(known):
            return f"it does not know the features of {self}: {', '.join(sorted(missing))}"
        return None

    def group_width(self, in_features: int) -> int:
        """The number of inputs in a whole group of a layer this wide."""
        return min(self.group_size or in_features, in_features)

    def groups(self, in_features: int) -> int:
        """The number of groups in a row, counting a partial last one."""
        return -(-in_features // self.group_width(in_features))


def _symmetric_by_default(bits: int, group_size: int | None, codebook: str | None) -> bool:
    return codebook is not None or (bits == 8 and group_size is None)
