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

import torch
from torch import Tensor
from torch.nn.functional import pad

import qbackends

_BLOCK_CODES = 1 << 24  # the most codes that are held unpacked at once


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@dataclass(frozen=True)
class Layout:
    """What the kernels know of a weight at compile time. It does not depend on the shape.

    Attributes:
        group: inputs that share a scale, or 0 for a whole row.
        fine: the scales need all of float32, so their lowest bytes are stored apart.
        levels: the code book, or nothing for an integer scheme.
    """

    bits: int
    group: int
    fine: bool = False
    levels: tuple[float, ...] = ()

    @classmethod
    def of(cls, spec: qbackends.LayerSpec, fine: bool = False) -> Layout:
        scheme, width = spec.scheme, spec.in_features
        group = scheme.group_width(width) * (scheme.groups(width) > 1)
        return cls(scheme.bits, group, fine, scheme.levels or ())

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
    stream = packed.new_empty((outputs, 4 * ceil_div(width * bits, 32)), dtype=torch.uint8)
    for rows in _blocks(outputs, width):
        block = packed[:, rows].transpose(0, 1)
        planes = [(block >> plane * bits).byte() for plane in range(layout.planes)]
        codes = (torch.stack(planes, 2).flatten(1) & (1 << bits) - 1)[:, :width]
        # Eight codes fill `bits` bytes of the stream.
        eights = pad(codes, (0, -width % 32)).unflatten(1, (-1, 8))
        parts = eights.new_zeros((*eights.shape[:2], bits))
        for position, code in enumerate(eights.unbind(2)):
            byte, shift = divmod(position * bits, 8)
            parts[..., byte] |= code << shift
            if shift + bits > 8:
                parts[..., byte + 1] |= code >> 8 - shift
        stream[rows] = parts.flatten(1)[:, : stream.shape[1]]
    return stream.view(torch.int32)


def pack_grids(weight: qbackends.QuantWeight) -> tuple[Tensor, Tensor | None]:
    """int32 [groups, out]: each float32 scale, with the zero point as its lowest byte.

    One word serves a group because the GPU copies nothing narrower asynchronously. The byte
    is free in a scale that came from 16 bits. If any is not, they all follow as uint8.
    A code book has no zero point, so its scales stay whole.
    """
    words = _transposed(weight.scales.float()).view(torch.int32)
    if weight.scheme.codebook:
        return words, None
    lowest = (words & 0xFF).to(torch.uint8)
    words &= -0x100
    words |= 1 << weight.scheme.bits - 1 if weight.zeros is None else weight.zeros.T
    return words, lowest if bool(lowest.any()) else None


def unpack_grids(
    grids: Tensor, fine: Tensor | None, scheme: qbackends.Scheme
) -> tuple[Tensor, Tensor | None]:
    """The inverse of ``pack_grids``: float32 scales, and any uint8 zero points; [out, groups]."""
    words = grids if scheme.codebook else grids & -0x100
    if fine is not None:
        words |= fine
    zeros = None if scheme.symmetric else _transposed((grids & 0xFF).to(torch.uint8))
    return _transposed(words).view(torch.float32), zeros


def _transposed(matrix: Tensor) -> Tensor:
    return matrix.new_empty(matrix.shape[::-1]).copy_(matrix.T)


def _blocks(outputs: int, width: int) -> list[slice]:
    step = max(1, _BLOCK_CODES // width)
    return [slice(start, start + step) for start in range(0, outputs, step)]
