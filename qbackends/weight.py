"""The canonical quantized weight, which methods and formats make and backends consume."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import bitpack
from .codebooks import MULTIPLIERS
from .constants import table
from .errors import WeightError
from .scheme import Scheme

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
"""The dtypes that float weights and activations may have."""
TENSORS = ("packed", "scales", "zeros", "perm", "offsets", "multipliers", "offset_multipliers")
"""The tensors that a weight may have. All but ``perm`` have a row for each output."""
BLOCK_ELEMENTS = 1 << 20
"""The most weights that are held in float at once: 4 MiB, which stays in a CPU's cache."""
ACCELERATOR_BLOCK_ELEMENTS = 1 << 24
"""The same on any other device: 64 MiB, so that a kernel runs for longer than its launch takes."""


def block_elements(device: torch.device | None) -> int:
    """The most weights that are held in float at once on ``device``. None is the CPU."""
    return BLOCK_ELEMENTS if device is None or device.type == "cpu" else ACCELERATOR_BLOCK_ELEMENTS


def row_blocks(rows: int, width: int, device: torch.device | None = None) -> Iterator[slice]:
    """Split ``rows`` rows into slices of about ``block_elements(device)`` values."""
    step = max(1, block_elements(device) // max(width, 1))
    for start in range(0, rows, step):
        yield slice(start, min(start + step, rows))


def fits(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether ``dtype`` holds every value of ``tensor`` exactly."""
    parts = tensor.detach().flatten().split(block_elements(tensor.device))
    return all(torch.equal(part.to(dtype).to(part.dtype), part) for part in parts)


def narrowed(scales: Tensor) -> Tensor:
    """``scales`` in float16 or bfloat16 if that is exact, and in float32 otherwise."""
    wide = scales.float()
    for dtype in (torch.float16, torch.bfloat16):
        narrow = wide.to(dtype)
        if torch.equal(narrow.float(), wide):
            return narrow
    return wide


@dataclass(frozen=True, eq=False, repr=False)
class QuantWeight:
    """A quantized [out_features, in_features] matrix. Never write to its tensors.

    Stored column ``j`` of row ``n``, in group ``g = j // group_size``, has the value
    ``scales[n, g] * (code - zeros[n, g])``, or ``scales[n, g] * levels[code]`` with a code book,
    or ``scales[n, g] * code + offsets[n, g]``. With two-level scales, a group's scale and offset
    are those of its block times its own multipliers: ``one_level`` works them out.

    Attributes:
        packed: int32 [out, ceil(in * bits / 32)]. Each row is a little-endian bit stream of
            unsigned codes, lowest bits first; spare bits at its end are zero.
        scales: [out, blocks] in float32, float16 or bfloat16. They may be zero or negative.
            With one level of scales, a block is a group.
        zeros: uint8 [out, groups] true zero points, if the scheme has them.
        offsets: like ``scales``, if the scheme has them.
        multipliers: a code for each group, packed like ``packed``, if the scheme has them.
        offset_multipliers: the same for the offsets, if the scheme has both.
        perm: for act-order, int64 [in]: stored column ``j`` multiplies input ``perm[j]``.
            A plugin never sees one.
    """

    scheme: Scheme
    in_features: int
    packed: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    perm: Tensor | None = None
    _: KW_ONLY
    offsets: Tensor | None = None
    multipliers: Tensor | None = None
    offset_multipliers: Tensor | None = None

    def __post_init__(self) -> None:
        scheme, width = self.scheme, self.in_features
        if width < 1 or self.packed.ndim != 2:
            raise WeightError(
                f"A quantized weight needs at least one input and 2-D codes, not {width} inputs "
                f"and codes of shape {list(self.packed.shape)}."
            )
        needed = {
            "zero points": (scheme.has_zeros, self.zeros),
            "offsets": (scheme.offsets, self.offsets),
            "multipliers": (scheme.multipliers, self.multipliers),
            "offset_multipliers": (scheme.offsets and scheme.multipliers, self.offset_multipliers),
        }
        for what, (is_needed, tensor) in needed.items():
            if bool(is_needed) != (tensor is not None):
                need = "needs" if is_needed else "takes no"
                raise WeightError(f"The scheme {scheme} {need} {what}.")
        rows, groups = self.out_features, scheme.groups(width)
        self._expect("packed", (rows, bitpack.words(width, scheme.bits)), torch.int32)
        for name in ("scales", "offsets"):
            self._expect(name, (rows, scheme.blocks(width)), *FLOATS[:3])
        self._expect("zeros", (rows, groups), torch.uint8)
        self._expect("perm", (width,), torch.int64)
        for name in ("multipliers", "offset_multipliers") if scheme.multipliers else ():
            words = bitpack.words(groups, MULTIPLIERS[scheme.multipliers or ""].bits)
            self._expect(name, (rows, words), torch.int32)

    def _expect(self, name: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> None:
        tensor = getattr(self, name)
        if tensor is not None and (tensor.shape != shape or tensor.dtype not in dtypes):
            raise WeightError(
                f"'{name}' is {tensor.dtype} {list(tensor.shape)}, but {self.scheme} with "
                f"{self.in_features} inputs needs {dtypes[0]} {list(shape)}."
            )

    @classmethod
    def from_codes(
        cls,
        scheme: Scheme,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        perm: Tensor | None = None,
        **others: Tensor | None,
    ) -> QuantWeight:
        """Build one from unpacked integer codes [out, in], each in [0, 2**bits).

        ``others`` are ``offsets`` and the multipliers, as the constructor takes them.
        """
        if codes.numel() and not 0 <= int(codes.min()) <= int(codes.max()) < 1 << scheme.bits:
            raise WeightError(f"Codes for {scheme} must lie in 0..{(1 << scheme.bits) - 1}.")
        packed = bitpack.pack(codes, scheme.bits)
        return cls(scheme, codes.shape[1], packed, scales, zeros, perm, **others)

    @property
    def out_features(self) -> int:
        return self.packed.shape[0]

    @property
    def device(self) -> torch.device:
        return self.packed.device

    def codes(self) -> Tensor:
        """The unpacked codes: new uint8 [out, in], in stored column order."""
        return bitpack.unpack(self.packed, self.scheme.bits, self.in_features)

    def select(self, rows: slice | Tensor) -> QuantWeight:
        """The weight made of some output rows, given as a slice or a 1-D index."""
        tensors: dict[str, Any] = {k: t[rows] for k, t in self.tensors().items() if k != "perm"}
        return replace(self, **tensors)

    def blocks(self) -> Iterator[tuple[slice, QuantWeight]]:
        """Runs of rows that are small enough to dequantize at once."""
        for rows in row_blocks(self.out_features, self.in_features, self.device):
            yield rows, self.select(rows)

    def to(self, device: torch.device | str) -> QuantWeight:
        """The same weight on another device."""
        tensors = {name: tensor.to(device) for name, tensor in self.tensors().items()}
        return QuantWeight(self.scheme, self.in_features, **tensors)

    def tensors(self) -> dict[str, Tensor]:
        """The tensors that this weight has, by field name."""
        return {name: tensor for name in TENSORS if (tensor := getattr(self, name)) is not None}

    def one_level(self) -> QuantWeight:
        """The same values with no multipliers: each group has its own scale and offset."""
        scheme, width = self.scheme, self.in_features
        if scheme.multipliers is None:
            return self
        kind, groups = MULTIPLIERS[scheme.multipliers], scheme.groups(width)
        starts = torch.arange(groups, device=self.device) * scheme.group_width(width)

        def multiplied(floats: Any, packed: Any) -> Tensor:
            factors = _looked_up(bitpack.unpack(packed, kind.bits, groups), kind.levels)
            return factors.mul_(floats.float().index_select(1, starts // scheme.block_width(width)))

        return QuantWeight(
            replace(scheme, multipliers=None),
            width,
            self.packed,
            multiplied(self.scales, self.multipliers),
            perm=self.perm,
            offsets=multiplied(self.offsets, self.offset_multipliers) if scheme.offsets else None,
        )

    def dequantize(self) -> Tensor:
        """New float32 [out, in], in input order. This defines what is correct."""
        scheme, width = self.scheme, self.in_features
        if scheme.multipliers is not None:
            return self.one_level().dequantize()
        groups, size = scheme.groups(width), scheme.group_width(width)
        codes = self.codes()
        if groups * size != width:
            codes = pad(codes, (0, groups * size - width))
        codes = codes.unflatten(1, (groups, size))
        if scheme.levels is not None:
            values = _looked_up(codes, scheme.levels)
        elif self.zeros is not None:
            values = codes.float().sub_(self.zeros.float().unsqueeze(2))
        else:
            values = codes.float() if scheme.offsets else codes.float().sub_(1 << scheme.bits - 1)
        values = values.mul_(self.scales.float().unsqueeze(2))
        if self.offsets is not None:
            values = values.add_(self.offsets.float().unsqueeze(2))
        values = values.flatten(1)[:, :width]
        if self.perm is not None:
            values = values.index_select(1, self.perm.argsort())
        return values.contiguous()

    def check_values(self) -> None:
        """Raise WeightError for values that no quantizer makes. Construction checks shapes only."""
        for name in ("scales", "offsets"):
            if (tensor := getattr(self, name)) is not None and not bool(tensor.isfinite().all()):
                raise WeightError(f"'{name}' holds NaN or inf.")
        kinds = {"packed": self.scheme.codebook}
        kinds |= dict.fromkeys(("multipliers", "offset_multipliers"), self.scheme.multipliers)
        for name, tensor in self.tensors().items():
            # NaN is the byte with all bits set, but for the sign if the type has one.
            if (sign := {"e4m3": 128, "e8m0": 0}.get(kinds.get(name) or "")) is not None:
                parts = tensor.flatten().view(torch.uint8).split(block_elements(self.device))
                if any(len(part) and int((part | sign).max()) == 255 for part in parts):
                    raise WeightError(f"'{name}' holds the code for NaN.")
        if self.zeros is not None and bool((self.zeros > (1 << self.scheme.bits) - 1).any()):
            raise WeightError(f"'zeros' holds a value that does not fit {self.scheme.bits} bits.")
        if self.perm is not None:
            columns = torch.arange(self.in_features, device=self.perm.device)
            if not torch.equal(self.perm.sort().values, columns):
                raise WeightError("'perm' does not name each input exactly once.")

    def __repr__(self) -> str:
        order = "" if self.perm is None else ", act-order"
        return f"QuantWeight({self.scheme}, {self.out_features}x{self.in_features}{order})"


def restate(weight: QuantWeight, scheme: Scheme) -> QuantWeight:
    """The same values in smaller groups, or with zero points spelled out."""
    if scheme == weight.scheme:
        return weight
    width, zeros = weight.in_features, weight.zeros
    if scheme.has_zeros and zeros is None:
        zeros = torch.full_like(weight.scales, 1 << scheme.bits - 1, dtype=torch.uint8)
    starts = torch.arange(0, width, scheme.group_width(width), device=weight.device)
    source = starts // weight.scheme.group_width(width)
    grids = {"scales": weight.scales, "zeros": zeros, "offsets": weight.offsets}
    restated: dict[str, Any] = {k: t[:, source] for k, t in grids.items() if t is not None}
    return replace(weight, scheme=scheme, **restated)


def _looked_up(codes: Tensor, levels: tuple[float, ...]) -> Tensor:
    return table(levels, codes.device).index_select(0, codes.flatten().int()).view(codes.shape)
