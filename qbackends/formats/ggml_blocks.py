"""ggml's block types, which GGUF files hold, as canonical weights and back.

A row of a tensor is a run of blocks. Each type is declared once, as the places of its fields in a
block, and both directions follow from that.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from .. import bitpack
from ..codebooks import MULTIPLIERS
from ..errors import CheckpointError
from ..scheme import Scheme
from ..weight import QuantWeight, narrowed, row_blocks


class Plane(NamedTuple):
    """``size`` bytes from ``start`` on, which hold ``bits`` bits of each field.

    The bytes come in runs. The lowest bits of a run are its first fields, and so on upwards.
    """

    start: int
    size: int
    run: int
    bits: int

    def read(self, blocks: Tensor) -> Tensor:
        runs = blocks[:, self.start : self.start + self.size].unflatten(1, (-1, self.run))
        parts = [runs >> shift & (1 << self.bits) - 1 for shift in range(0, 8, self.bits)]
        return torch.stack(parts, dim=2).flatten(1)

    def write(self, blocks: Tensor, fields: Tensor) -> None:
        parts = (fields & (1 << self.bits) - 1).unflatten(1, (-1, 8 // self.bits, self.run))
        runs = sum(part << index * self.bits for index, part in enumerate(parts.unbind(2)))
        blocks[:, self.start : self.start + self.size] = torch.as_tensor(runs).flatten(1)


class SixBitPairs(NamedTuple):
    """The 12 bytes in which Q4_K and Q5_K hold 8 multipliers for scales, and 8 for offsets."""

    start: int
    bits: int = 6

    def read(self, blocks: Tensor) -> Tensor:
        scales, offsets, lows = blocks[:, self.start : self.start + 12].chunk(3, dim=1)
        later = lows & 15 | scales >> 6 << 4, lows >> 4 | offsets >> 6 << 4
        return torch.cat([scales & 63, later[0], offsets & 63, later[1]], dim=1)

    def write(self, blocks: Tensor, fields: Tensor) -> None:
        a, b, c, d = fields.chunk(4, dim=1)
        parts = [a | b >> 4 << 6, c | d >> 4 << 6, b & 15 | d << 4]
        blocks[:, self.start : self.start + 12] = torch.cat(parts, dim=1)


Planes = tuple[Plane | SixBitPairs, ...]
"""The planes of some fields, the lowest bits first."""


@dataclass(frozen=True)
class BlockType:
    """A type whose blocks of ``width`` weights take ``size`` bytes, and that a scheme holds as is.

    ``scale`` and ``offset`` are where its float16 values lie.
    """

    name: str
    width: int
    size: int
    codes: Planes
    scale: int | None = 0
    offset: int | None = None
    multipliers: Planes = ()

    @property
    def scheme(self) -> Scheme:
        return Scheme.parse(self.name)

    def decode(self, rows: Tensor) -> QuantWeight:
        """From uint8 [out, bytes]."""
        count, scheme = len(rows), self.scheme
        width, blocks = rows.shape[1] // self.size * self.width, rows.reshape(-1, self.size)
        packed = rows.new_empty(count, bitpack.words(width, scheme.bits), dtype=torch.int32)
        for part in row_blocks(count, width, rows.device):
            packed[part] = self._packed(rows[part].reshape(-1, self.size)).view_as(packed[part])
        tensors = {"scales": rows.new_ones(count, 1, dtype=torch.float16)}
        for name, start in (("scales", self.scale), ("offsets", self.offset)):
            if start is not None:
                halves = blocks[:, start : start + 2].contiguous().view(torch.float16)
                tensors[name] = self._signed(name, halves.view(count, -1))
        if scheme.multipliers is not None:
            fields = _read(self.multipliers, blocks) ^ 128 * (scheme.multipliers == "int8")
            for name, half in zip(_MULTIPLIERS, fields.chunk(1 + scheme.offsets, 1), strict=False):
                bits = MULTIPLIERS[scheme.multipliers].bits
                tensors[name] = bitpack.pack(half.reshape(count, -1), bits)
        return QuantWeight(scheme, width, packed, **tensors)

    def _packed(self, blocks: Tensor) -> Tensor:
        """The codes of each block, as int32 words of our bit stream."""
        start, size, run, bits = cast(Plane, self.codes[0])
        if bits == 8:  # signed
            return (blocks[:, start : start + size] ^ 128).view(torch.int32)
        if bits == self.scheme.bits == 4:
            # Most weights come this way. Two neighbouring bytes give a byte for each half of a run.
            pairs = blocks[:, start : start + size].contiguous().view(torch.int16)
            pairs, shifted = (t.view(-1, run // 2) for t in (pairs, pairs >> 4))
            halves = [pairs & 15 | shifted & 240, shifted & 15 | shifted >> 4 & 240]
            return torch.cat(halves, dim=1).to(torch.uint8).view(torch.int32)
        return bitpack.pack(_read(self.codes, blocks), self.scheme.bits)

    def encode(self, weight: QuantWeight) -> Tensor:
        """uint8 [out, bytes], or a bare cause if a scale does not fit."""
        return torch.cat([self._encode(part) for _, part in weight.blocks()])

    def _encode(self, weight: QuantWeight) -> Tensor:
        scheme, codes = weight.scheme, weight.codes().reshape(-1, self.width)
        blocks = codes.new_zeros(len(codes), self.size)
        _write(self.codes, blocks, codes ^ 128 * (scheme.bits == 8))
        if self.scale is None and not bool((weight.scales == 1).all()):
            raise CheckpointError(f"it has a scale for each row, and {self.name} has none")
        for name, start in (("scales", self.scale), ("offsets", self.offset)):
            if start is not None:
                values = self._signed(name, getattr(weight, name)).reshape(-1, 1)
                if not torch.equal(values.half().float(), values.float()):
                    raise CheckpointError(f"its {name} are too small or too fine for float16")
                blocks[:, start : start + 2] = values.half().view(torch.uint8)
        if scheme.multipliers is not None:
            sizes = MULTIPLIERS[scheme.multipliers].bits, scheme.groups(weight.in_features)
            stored = [getattr(weight, name) for name in _MULTIPLIERS[: 1 + scheme.offsets]]
            halves = [bitpack.unpack(each, *sizes).reshape(len(blocks), -1) for each in stored]
            fields = torch.cat(halves, dim=1) ^ 128 * (scheme.multipliers == "int8")
            _write(self.multipliers, blocks, fields)
        return blocks.view(weight.out_features, -1)

    def _signed(self, name: str, values: Tensor) -> Tensor:
        """The K-quants subtract their offsets."""
        return -values if name == "offsets" and self.multipliers else values


_MULTIPLIERS = ("multipliers", "offset_multipliers")


def _read(planes: Planes, blocks: Tensor) -> Tensor:
    low, *others = planes
    fields = low.read(blocks)
    return fields | others[0].read(blocks) << low.bits if others else fields


def _write(planes: Planes, blocks: Tensor, fields: Tensor) -> None:
    for plane in planes:
        plane.write(blocks, fields)
        fields = fields >> min(plane.bits, 7)


@dataclass(frozen=True)
class WidenedType:
    """A lattice or ternary type. Each group is a scale times small integers, so it is held in
    ``bits`` bits with no loss, but takes more memory than in the file."""

    name: str
    width: int
    size: int
    bits: int
    group_size: int

    def decode(self, rows: Tensor) -> QuantWeight:
        from gguf import GGMLQuantizationType, dequantize

        width, codes, scales = rows.shape[1] // self.size * self.width, [], []
        for part in row_blocks(len(rows), width):
            found = dequantize(rows[part].cpu().numpy(), GGMLQuantizationType[self.name])
            values = torch.from_numpy(found).unflatten(1, (-1, self.group_size))
            if not bool(values.isfinite().all()):
                raise CheckpointError("its scales hold NaN or inf")
            # Every value is a whole number of eighths of float16's smallest step.
            divisors = whole = (values.double() * 2**27).long()
            while divisors.shape[2] > 1:
                divisors = torch.gcd(*divisors.chunk(2, dim=2))
            steps = (whole // divisors.clamp(min=1)).flatten(1)
            codes.append(bitpack.pack(steps + (1 << self.bits - 1), self.bits))
            scales.append(divisors.squeeze(2).float() / 2**27)
        scheme = Scheme(self.bits, self.group_size)
        return QuantWeight(scheme, width, torch.cat(codes), narrowed(torch.cat(scales)))


def _nibbles(start: int, size: int = 16, run: int = 16) -> Plane:
    return Plane(start, size, run, 4)


KEPT = (
    BlockType("Q4_0", 32, 18, (_nibbles(2),)),
    BlockType("Q4_1", 32, 20, (_nibbles(4),), 0, 2),
    BlockType("Q5_0", 32, 22, (_nibbles(6), Plane(2, 4, 1, 1))),
    BlockType("Q5_1", 32, 24, (_nibbles(8), Plane(4, 4, 1, 1)), 0, 2),
    BlockType("Q8_0", 32, 34, (Plane(2, 32, 32, 8),)),
    BlockType("Q2_K", 256, 84, (Plane(16, 64, 32, 2),), 80, 82, (_nibbles(0),)),
    BlockType(
        "Q3_K", 256, 110, (Plane(32, 64, 32, 2), Plane(0, 32, 32, 1)),
        108, None, (_nibbles(96, 8, 8), Plane(104, 4, 4, 2)),
    ),
    BlockType("Q4_K", 256, 144, (_nibbles(16, 128, 32),), 0, 2, (SixBitPairs(4),)),
    BlockType(
        "Q5_K", 256, 176, (_nibbles(48, 128, 32), Plane(16, 32, 32, 1)), 0, 2, (SixBitPairs(4),)
    ),
    BlockType(
        "Q6_K", 256, 210, (_nibbles(0, 128, 64), Plane(128, 64, 32, 2)),
        208, None, (Plane(192, 16, 16, 8),),
    ),
    BlockType("IQ4_NL", 32, 18, (_nibbles(2),)),
    BlockType(
        "IQ4_XS", 256, 136, (_nibbles(8, 128),), 0, None, (_nibbles(4, 4, 1), Plane(2, 2, 1, 2))
    ),
    BlockType("MXFP4", 32, 17, (_nibbles(1),), None, None, (Plane(0, 1, 1, 8),)),
    BlockType("NVFP4", 64, 36, (_nibbles(4, 32, 8),), None, None, (Plane(0, 4, 4, 8),)),
)  # fmt: skip
_WIDENED = (
    WidenedType("IQ1_S", 256, 50, 5, 32),
    WidenedType("IQ1_M", 256, 56, 5, 16),
    WidenedType("IQ2_XXS", 256, 66, 8, 32),
    WidenedType("IQ2_XS", 256, 74, 8, 16),
    WidenedType("IQ2_S", 256, 82, 8, 16),
    WidenedType("IQ3_XXS", 256, 98, 6, 32),
    WidenedType("IQ3_S", 256, 110, 5, 32),
    WidenedType("TQ1_0", 256, 54, 2, 256),
    WidenedType("TQ2_0", 256, 66, 3, 256),
)
TYPES: dict[str, BlockType | WidenedType] = {kind.name: kind for kind in (*KEPT, *_WIDENED)}
