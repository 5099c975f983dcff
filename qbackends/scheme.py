"""How a weight is quantized: bits, groups, symmetry, code book and kind of scale."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from .codebooks import CODEBOOKS, MULTIPLIERS
from .errors import UsageError

BITS = (2, 3, 4, 5, 6, 8)
COMMON_BITS = (2, 3, 4, 8)
"""The widths that are no feature, so that any backend or format may be offered them."""
FEATURES = frozenset({"5 bits", "6 bits", "offsets", "multipliers", "iq4", "e2m1", "e4m3"})
"""Every feature of this release. A plugin lists the ones that it knows by name."""

_NAMES = {
    "q4_0": "int4-g32-sym",
    "q5_0": "int5-g32-sym",
    "q8_0": "int8-g32-sym",
    "q4_1": "int4-g32-offset",
    "q5_1": "int5-g32-offset",
    "q2_k": "int2-g16-offset-uint4",
    "q3_k": "int3-g16-sym-int6",
    "q4_k": "int4-g32-offset-uint6",
    "q5_k": "int5-g32-offset-uint6",
    "q6_k": "int6-g16-sym-int8",
    "iq4_nl": "iq4-g32",
    "iq4_xs": "iq4-g32-int6",
    "mxfp4": "e2m1-g32-e8m0",
    "nvfp4": "e2m1-g16-e4m3",
    "fp8": "e4m3",
}
_GRAMMAR = re.compile(
    rf"(?:int(\d{{1,2}})|({'|'.join(CODEBOOKS)}))(?:-(?:g(\d{{1,9}})|(row)))?"
    rf"(?:-(sym|asym|offset))?(?:-({'|'.join(MULTIPLIERS)}))?"
)
_EXAMPLES = "'int8', 'int4', 'int4-g64', 'int4-g32-sym', 'int3-g64', 'nf4', 'q4_k' or 'fp8'"


@dataclass(frozen=True)
class Scheme:
    """A quantization grid.

    Attributes:
        bits: 2, 3, 4, 5, 6 or 8.
        group_size: inputs that share a scale, or None for a whole row. The last group of a
            row may be partial.
        symmetric: the zero point is ``2 ** (bits - 1)`` everywhere, and is not stored.
        codebook: "nf4", "fp4", "iq4", "e2m1" or "e4m3" if codes index a table instead of a line.
        offsets: a group of an asymmetric scheme has a float offset instead of a zero point.
        multipliers: for two-level scales, the type of a group's small factor: "uint4", "uint6",
            "int6" or "int8", with a float for each 256 inputs; "e8m0" or "e4m3", with one a row.
    """

    bits: int = 8
    group_size: int | None = None
    symmetric: bool = True
    codebook: str | None = None
    offsets: bool = field(default=False, kw_only=True)
    multipliers: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if type(self.bits) is not int or self.bits not in BITS:
            raise UsageError(f"A scheme cannot have {self.bits!r} bits. Use 2, 3, 4, 5, 6 or 8.")
        size = self.group_size
        if size is not None and (type(size) is not int or size < 1):
            raise UsageError(
                f"A scheme cannot have a group size of {size!r}. "
                "Use a positive integer, or None for one group a row."
            )
        if self.codebook is not None and (
            len(CODEBOOKS.get(self.codebook, ())) != 1 << self.bits or not self.symmetric
        ):
            raise UsageError(
                f"A scheme cannot have the code book {self.codebook!r} here. The code books are "
                "symmetric: 'nf4', 'fp4', 'iq4' and 'e2m1' have 4 bits, and 'e4m3' has 8."
            )
        if self.offsets and self.symmetric:
            raise UsageError("A scheme with offsets is not symmetric. Pass symmetric=False.")
        if self.multipliers is not None and (
            self.multipliers not in MULTIPLIERS or 256 % (size or 512) or self.has_zeros
        ):
            raise UsageError(
                f"A scheme cannot have the multipliers {self.multipliers!r} here. They are "
                f"{', '.join(MULTIPLIERS)}, and need a group size that divides 256, and a "
                "symmetric scheme or offsets."
            )

    @classmethod
    def parse(cls, scheme: Scheme | str, in_features: int | None = None) -> Scheme:
        """Read ``<type>[-g<size>|-row][-sym|-asym|-offset][-<multipliers>]``, or a name such as
        "q4_k". The type is ``int<bits>`` or a code book. A Scheme passes through.

        Integer schemes are asymmetric unless they say otherwise, except that int8 without
        groups is symmetric. Below 8 bits, the group size when none is given is the largest
        of 128, 64 and 32 that divides ``in_features``, or else 128. For a code book it is 64.
        """
        if isinstance(scheme, Scheme):
            return scheme
        name = scheme.strip().lower() if isinstance(scheme, str) else ""
        if (match := _GRAMMAR.fullmatch(_NAMES.get(name, name))) is None:
            if (kind := name.rpartition("_")[0]) in _NAMES:  # as in llama.cpp's Q4_K_M
                raise UsageError(
                    f"Unknown scheme {scheme!r}: that is a mix of types. Use {kind!r}, with 'q6_k' "
                    "for the head."
                )
            raise UsageError(f"Unknown scheme {scheme!r}. Use one such as {_EXAMPLES}.")
        width, codebook, group, row, symmetry, multipliers = match.groups()
        bits = int(width or len(CODEBOOKS[codebook]).bit_length() - 1)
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
        offsets = symmetry == "offset"
        try:
            return cls(bits, size, symmetric, codebook, offsets=offsets, multipliers=multipliers)
        except UsageError as error:
            raise UsageError(f"Unknown scheme {scheme!r}. {error}") from None

    def __str__(self) -> str:
        text = self.codebook or f"int{self.bits}"
        if self.group_size is None:
            text += "" if self.bits == 8 else "-row"
        elif not (self.codebook and self.bits == 4 and self.group_size == 64):
            text += f"-g{self.group_size}"
        if self.offsets:
            text += "-offset"
        elif self.symmetric != _symmetric_by_default(self.bits, self.group_size, self.codebook):
            text += "-sym" if self.symmetric else "-asym"
        text += f"-{self.multipliers}" if self.multipliers else ""
        names = (name for name, spelled in _NAMES.items() if spelled == text and self.features)
        return next(names, text)

    @property
    def levels(self) -> tuple[float, ...] | None:
        """The value of each code at a scale of 1, for a code-book scheme."""
        return CODEBOOKS[self.codebook] if self.codebook else None

    @property
    def has_zeros(self) -> bool:
        """Whether zero points are stored."""
        return not (self.symmetric or self.offsets)

    @property
    def features(self) -> frozenset[str]:
        """What this scheme needs beyond 2, 3, 4 or 8 bits, integer zero points, NF4 and FP4: some
        of "5 bits", "6 bits", "offsets", "multipliers", "iq4", "e2m1" and "e4m3".

        Backends, formats and methods list the features that they know, and the core never gives
        them a scheme that has any other.
        """
        parts = [f"{self.bits} bits", self.codebook]
        parts += ["offsets"] * self.offsets + ["multipliers"] * bool(self.multipliers)
        return FEATURES.intersection(parts)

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

    def block_width(self, in_features: int) -> int:
        """The number of inputs that share a float scale: a group, unless scales have two levels."""
        if self.multipliers is None:
            return self.group_width(in_features)
        return min(MULTIPLIERS[self.multipliers].block_size or in_features, in_features)

    def blocks(self, in_features: int) -> int:
        """The number of float scales in a row."""
        return -(-in_features // self.block_width(in_features))


def _symmetric_by_default(bits: int, group_size: int | None, codebook: str | None) -> bool:
    return codebook is not None or (bits == 8 and group_size is None)
