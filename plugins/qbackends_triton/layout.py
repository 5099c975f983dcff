"""The one packed layout that all the kernels read, and its inverse.

A row is cut into *chunks*, and a chunk into ``16 // bits`` *planes* of consecutive inputs.
Element ``i`` of a chunk is an int16 that holds code ``i`` of every plane, the first plane lowest.
So one mask on a tile of elements yields a matrix of consecutive inputs, each already in the
register where the product needs it: no kernel moves a code between threads.

Exported programs hold these tensors, so a scheme's layout can never change.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import qbackends
from qbackends import toolkit

_BLOCK_CODES = 1 << 24  # the most codes that are held unpacked at once

# The flags of ``Layout.grid``. The last three are the kinds of multiplier.
FINE, OFFSETS, INTEGER, E8M0, E4M3 = 1, 2, 4, 8, 16
BLOCK = 256
"""The inputs that share a float where the multipliers are integers. Otherwise a row does."""
_KINDS = {"e8m0": E8M0, "e4m3": E4M3}


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@dataclass(frozen=True)
class Layout:
    """What the kernels know of a weight at compile time. It does not depend on the shape.

    Attributes:
        group: inputs that share a scale, or 0 for a whole row.
        grid: flags for the form of the scales, which ``pack_grids`` describes.
        codebook: the name of the code book, or None for an integer scheme.
    """

    bits: int
    group: int
    grid: int = 0
    codebook: str | None = None

    @classmethod
    def of(cls, spec: qbackends.LayerSpec, fine: bool = False) -> Layout:
        """``fine`` says whether ``pack_grids`` gave a second tensor."""
        scheme, width = spec.scheme, spec.in_features
        group = scheme.group_width(width) * (scheme.groups(width) > 1)
        second = _KINDS.get(scheme.multipliers, INTEGER) if scheme.multipliers else FINE * fine
        return cls(scheme.bits, group, second | OFFSETS * scheme.offsets, scheme.codebook)

    @property
    def levels(self) -> tuple[float, ...]:
        """The table of a 4-bit code book. FP8 needs none, since its bits are moved into a float."""
        if self.codebook is None or self.bits != 4:
            return ()
        return qbackends.Scheme(4, codebook=self.codebook).levels or ()

    @property
    def planes(self) -> int:
        return 16 // self.bits

    @property
    def plane(self) -> int:
        """The inputs in a plane."""
        return 16 if self.group % 32 == 16 else 32

    @property
    def ragged(self) -> bool:
        """Whether a plane can straddle two groups. Only the dequantizing kernels allow that."""
        return self.group % 16 != 0

    @property
    def runs(self) -> int:
        """The scales to load for a chunk: it is this many equal runs, each within one group."""
        if self.ragged:
            return self.planes
        return self.planes // math.gcd(self.group // self.plane, self.planes)

    @property
    def registers(self) -> int:
        """The registers that hold one output's scales and offsets for a chunk."""
        return self.runs * (1 + bool(self.grid & OFFSETS) + bool(self.grid & ~OFFSETS))

    @property
    def chunk(self) -> int:
        """The inputs in a chunk."""
        return self.planes * self.plane


def pack_codes(weight: qbackends.QuantWeight, layout: Layout) -> Tensor:
    """int16 [chunks, out, plane]. Chunks come first, so that a tile of outputs is contiguous."""
    width, outputs = weight.in_features, weight.out_features
    chunks = ceil_div(width, layout.chunk)
    packed = weight.packed.new_zeros((chunks, outputs, layout.plane), dtype=torch.int16)
    for rows in _blocks(outputs, width):
        codes = pad(weight.select(rows).codes(), (0, chunks * layout.chunk - width))
        codes = codes.unflatten(1, (chunks, layout.planes, layout.plane)).transpose(0, 1)
        for plane in range(layout.planes):
            packed[:, rows] |= codes[:, :, plane].short() << plane * layout.bits
    return packed


def unpack_codes(packed: Tensor, layout: Layout, width: int) -> Tensor:
    """The inverse of ``pack_codes``: the canonical int32 [out, words]."""
    outputs, bits = packed.shape[1], layout.bits
    words = packed.new_empty((outputs, ceil_div(width * bits, 32)), dtype=torch.int32)
    for rows in _blocks(outputs, width):
        block = packed[:, rows].transpose(0, 1)
        planes = [(block >> plane * bits).byte() for plane in range(layout.planes)]
        words[rows] = toolkit.pack(
            torch.stack(planes, 2).flatten(1)[:, :width] & (1 << bits) - 1, bits
        )
    return words


def pack_grids(weight: qbackends.QuantWeight) -> tuple[Tensor, Tensor | None]:
    """The float32 scales as int32 [blocks, out], and any uint8 [groups, out] that go with them.

    A plain integer scheme has its zero point as each scale's lowest byte. One word then serves a
    group, which matters because the GPU copies nothing narrower asynchronously. The byte is free
    in a scale that came from 16 bits. If any is not, the second tensor has them all (FINE).

    Other schemes keep their scales whole, and the second tensor has any multipliers. With OFFSETS,
    each entry of both tensors is a pair, the scale's and the offset's, so that one load gets both.
    """
    scheme = weight.scheme
    words = _paired(weight.scales.float(), weight.offsets).view(torch.int32)
    if scheme.multipliers:
        codes = (weight.multipliers, weight.offset_multipliers)
        return words, _paired(*(t if t is None else _multipliers(weight, t) for t in codes))
    if not _hides_zeros(scheme):
        return words, None
    lowest = (words & 0xFF).to(torch.uint8)
    words &= -0x100
    words |= 1 << scheme.bits - 1 if weight.zeros is None else weight.zeros.T
    return words, lowest if bool(lowest.any()) else None


def unpack_grids(grids: Tensor, fine: Tensor | None, scheme: qbackends.Scheme) -> dict[str, Tensor]:
    """The inverse of ``pack_grids``, by the names of a QuantWeight's fields. Floats are float32."""
    tensors = {"zeros": _transposed((grids & 0xFF).to(torch.uint8))} if scheme.has_zeros else {}
    if _hides_zeros(scheme):
        grids = grids & -0x100 if fine is None else grids & -0x100 | fine
    for name, words in zip(("scales", "offsets"), _halves(grids), strict=False):
        tensors[name] = words.view(torch.float32)
    if scheme.multipliers and fine is not None:
        bits, zero = _coding(scheme)
        for name, values in zip(("multipliers", "offset_multipliers"), _halves(fine), strict=False):
            tensors[name] = toolkit.pack(values + zero, bits)
    return tensors


def _hides_zeros(scheme: qbackends.Scheme) -> bool:
    return not (scheme.codebook or scheme.offsets or scheme.multipliers)


def _coding(scheme: qbackends.Scheme) -> tuple[int, int]:
    """The bits of a multiplier, and the code that stands for 0 if it is an integer."""
    kind = toolkit.MULTIPLIERS[scheme.multipliers or ""]
    return kind.bits, 0 if scheme.multipliers in _KINDS else kind.levels.index(0)


def _multipliers(weight: qbackends.QuantWeight, packed: Tensor) -> Tensor:
    """uint8 [out, groups]: a small float's code, or an integer in two's complement."""
    bits, zero = _coding(weight.scheme)
    return toolkit.unpack(packed, bits, weight.scheme.groups(weight.in_features)) - zero


def _paired(first: Any, second: Tensor | None) -> Tensor:
    """[out, columns] -> new [columns, out], or with ``second``, [columns, out, 2]."""
    if second is None:
        return _transposed(first)
    return torch.stack([first.T, second.T.to(first.dtype)], 2).contiguous()


def _halves(pairs: Tensor) -> list[Tensor]:
    return [_transposed(part) for part in (pairs.unbind(2) if pairs.ndim == 3 else [pairs])]


def _transposed(matrix: Tensor) -> Tensor:
    return matrix.new_empty(matrix.shape[::-1]).copy_(matrix.T)


def _blocks(outputs: int, width: int) -> list[slice]:
    step = max(1, _BLOCK_CODES // width)
    return [slice(start, start + step) for start in range(0, outputs, step)]
