"""The canonical quantized weight, which methods and formats make and backends consume."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import bitpack
from .constants import table
from .errors import WeightError
from .scheme import Scheme

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
"""The dtypes that float weights and activations may have."""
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
    ``scales[n, g] * (code - zeros[n, g])``, or ``scales[n, g] * levels[code]`` with a code book.

    Attributes:
        packed: int32 [out, ceil(in * bits / 32)]. Each row is a little-endian bit stream of
            unsigned codes, lowest bits first; spare bits at its end are zero.
        scales: [out, groups] in float32, float16 or bfloat16. They may be zero or negative.
        zeros: uint8 [out, groups] true zero points, or None if the scheme is symmetric.
        perm: for act-order, int64 [in]: stored column ``j`` multiplies input ``perm[j]``.
            A plugin never sees one.
    """

    scheme: Scheme
    in_features: int
    packed: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    perm: Tensor | None = None

    def __post_init__(self) -> None:
        scheme, width = self.scheme, self.in_features
        if width < 1 or self.packed.ndim != 2:
            raise WeightError(
                f"A quantized weight needs at least one input and 2-D codes, not {width} inputs "
                f"and codes of shape {list(self.packed.shape)}."
            )
        if scheme.symmetric != (self.zeros is None):
            need = "takes no" if scheme.symmetric else "needs"
            raise WeightError(f"The scheme {scheme} {need} zero points.")
        grid = (self.out_features, scheme.groups(width))
        self._expect("packed", (grid[0], bitpack.words(width, scheme.bits)), torch.int32)
        self._expect("scales", grid, torch.float32, torch.float16, torch.bfloat16)
        self._expect("zeros", grid, torch.uint8)
        self._expect("perm", (width,), torch.int64)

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
    ) -> QuantWeight:
        """Build one from unpacked integer codes [out, in], each in [0, 2**bits)."""
        if codes.numel() and not 0 <= int(codes.min()) <= int(codes.max()) < 1 << scheme.bits:
            raise WeightError(f"Codes for {scheme} must lie in 0..{(1 << scheme.bits) - 1}.")
        return cls(scheme, codes.shape[1], bitpack.pack(codes, scheme.bits), scales, zeros, perm)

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
        zeros = None if self.zeros is None else self.zeros[rows]
        return replace(self, packed=self.packed[rows], scales=self.scales[rows], zeros=zeros)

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
        names = ("packed", "scales", "zeros", "perm")
        return {name: tensor for name in names if (tensor := getattr(self, name)) is not None}

    def dequantize(self) -> Tensor:
        """New float32 [out, in], in input order. This defines what is correct."""
        scheme, width = self.scheme, self.in_features
        groups, size = scheme.groups(width), scheme.group_width(width)
        codes = self.codes()
        if groups * size != width:
            codes = pad(codes, (0, groups * size - width))
        codes = codes.unflatten(1, (groups, size))
        if scheme.levels is not None:
            levels = table(scheme.levels, self.device)
            values = levels.index_select(0, codes.flatten().int()).view(codes.shape)
        elif self.zeros is None:
            values = codes.float().sub_(1 << scheme.bits - 1)
        else:
            values = codes.float().sub_(self.zeros.float().unsqueeze(2))
        values = values.mul_(self.scales.float().unsqueeze(2)).flatten(1)[:, :width]
        if self.perm is not None:
            values = values.index_select(1, self.perm.argsort())
        return values.contiguous()

    def check_values(self) -> None:
        """Raise WeightError for values that no quantizer makes. Construction checks shapes only."""
        if not bool(self.scales.isfinite().all()):
            raise WeightError("'scales' holds NaN or inf.")
        if self.zeros is not None and bool((self.zeros > (1 << self.scheme.bits) - 1).any()):
            raise WeightError(f"'zeros' holds a value that does not fit {self.scheme.bits} bits.")
        if self.perm is not None:
            columns = torch.arange(self.in_features, device=self.perm.device)
            if not torch.equal(self.perm.sort().values, columns):
                raise WeightError("'perm' does not name each input exactly once.")

    def __repr__(self) -> str:
        order = "" if self.perm is None else ", act-order"
        return f"QuantWeight({self.scheme}, {self.out_features}x{self.in_features}{order})"
