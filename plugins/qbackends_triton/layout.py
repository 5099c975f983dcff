"""The one packed layout that all the kernels read, and its inverse.

A row is cut into *chunks*, and a chunk into ``16 / bits`` *planes* of consecutive inputs.
Element ``i`` of a chunk is an int16 that holds code ``i`` of every plane, the first plane lowest.
So one mask on a tile of elements yields a matrix of consecutive inputs, each already in the
register where the product needs it: no kernel moves a code between threads.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

import qbackends

_BLOCK_CODES = 1 << 22  # the most codes that are held unpacked at once


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@dataclass(frozen=True)
class Layout:
    """What the kernels know of a weight at compile time. It does not depend on the shape.

    Attributes:
        group: inputs that share a scale, a multiple of 16; or 0 for a whole row.
        fine: the scales need all of float32, so their lowest bytes are stored apart.
    """

    bits: int
    group: int
    fine: bool = False

    @classmethod
    def of(cls, spec: qbackends.LayerSpec, fine: bool = False) -> Layout:
        scheme, width = spec.scheme, spec.in_features
        return cls(scheme.bits, scheme.group_width(width) * (scheme.groups(width) > 1), fine)

    @property
    def planes(self) -> int:
        return 16 // self.bits

    @property
    def plane(self) -> int:
        """The inputs in a plane. A plane never straddles two groups."""
        return 16 if self.group % 32 else 32

    @property
    def runs(self) -> int:
        """The scales to load for a chunk: it is this many equal runs, each within one group."""
        return self.planes // math.gcd(self.group // self.plane, self.planes)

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
    outputs = packed.shape[1]
    stream = packed.new_empty((outputs, 2 * ceil_div(width * layout.bits, 32)))
    shifts = range(0, 16, layout.bits)
    for rows in _blocks(outputs, width):
        block = packed[:, rows].transpose(0, 1)
        codes = torch.stack([(block >> shift) & (1 << layout.bits) - 1 for shift in shifts], 2)
        codes = codes.flatten(1).unflatten(1, (-1, layout.planes))[:, : stream.shape[1]]
        stream[rows] = codes[:, :, 0]
        for field in range(1, layout.planes):
            stream[rows] |= codes[:, :, field] << shifts[field]
    return stream.view(torch.int32)


def pack_grids(weight: qbackends.QuantWeight) -> tuple[Tensor, Tensor | None]:
    """int32 [groups, out]: each float32 scale, with the zero point as its lowest byte.

    One word serves a group because the GPU copies nothing narrower asynchronously. The byte
    is free in a scale that came from 16 bits. If any is not, they all follow as uint8.
    """
    words = _transposed(weight.scales.float()).view(torch.int32)
    lowest = (words & 0xFF).to(torch.uint8)
    words &= -0x100
    words |= 1 << weight.scheme.bits - 1 if weight.zeros is None else weight.zeros.T
    return words, lowest if bool(lowest.any()) else None


def unpack_grids(grids: Tensor, fine: Tensor | None) -> tuple[Tensor, Tensor]:
    """The inverse of ``pack_grids``: float32 scales and uint8 zero points, both [out, groups]."""
    words = grids & -0x100
    if fine is not None:
        words |= fine
    return _transposed(words).view(torch.float32), _transposed((grids & 0xFF).to(torch.uint8))


def _transposed(matrix: Tensor) -> Tensor:
    return matrix.new_empty(matrix.shape[::-1]).copy_(matrix.T)


def _blocks(outputs: int, width: int) -> list[slice]:
    step = max(1, _BLOCK_CODES // width)
    return [slice(start, start + step) for start in range(0, outputs, step)]
