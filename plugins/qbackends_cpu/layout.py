"""Canonical weights to panels of 16 outputs, and back. csrc/qb.h describes a panel."""

from __future__ import annotations

import mmap
import struct
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from qbackends import QuantWeight, Scheme

from .extension import native

DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
PANEL, CHUNK, LINE = 16, 32, 64
HUGE_PAGE = 2 << 20
SHAPE = struct.Struct("7q16f7qd")
MULTIPLIERS = {
    None: (0, 0),
    "uint4": (1, 4),
    "uint6": (1, 6),
    "int6": (2, 6),
    "int8": (2, 8),
    "e8m0": (3, 8),
    "e4m3": (4, 8),
}
"""The ``qb_multiplier_type`` and the bits of each."""
WHOLE_LEVELS = {"iq4": (8, 1.0), "e2m1": (5, 0.5)}
"""The code books whose levels are whole steps: the bits that hold those, and the step."""
HALVED = tuple(map(Scheme.parse, ("q2_k", "q6_k", "nvfp4")))


@dataclass(frozen=True)
class Layout:
    """All that is needed to read a weight's panels: uint8 [panels, panel bytes]."""

    scheme: Scheme
    inputs: int
    outputs: int
    scale_dtype: torch.dtype
    offset_dtype: torch.dtype = torch.float32

    def to_bytes(self) -> bytes:
        """The C struct ``qb_shape``."""
        scheme, size = self.scheme, self.scheme.group_width(self.inputs)
        sizes = (self.inputs, self.outputs, size, scheme.bits)
        kinds = (DTYPES[self.scale_dtype], scheme.has_zeros, scheme.levels is not None)
        levels = scheme.levels if scheme.levels and scheme.bits == 4 else [0] * 16
        offsets = (scheme.offsets, DTYPES[self.offset_dtype])
        shift = (-(-scheme.block_width(self.inputs) // size) - 1).bit_length()
        factors = (*offsets, *MULTIPLIERS[scheme.multipliers], shift)
        whole = WHOLE_LEVELS.get(scheme.codebook or "", (0, 0))
        return SHAPE.pack(*sizes, *kinds, *levels, *factors, self._is_halved, *whole)

    @property
    def _is_halved(self) -> bool:
        return self.scheme in HALVED and self.inputs >= 16

    def size(self) -> tuple[int, int]:
        """The number of panels, and the bytes of each."""
        return -(-self.outputs // PANEL), self._sections()["packed"][0].stop

    def pack(self, weight: QuantWeight) -> Tensor:
        panels = allocate(*self.size())
        packed, where = weight.packed.contiguous(), (panels.data_ptr(), panels.nbytes)
        native.pack_codes(self.to_bytes(), *where, packed.data_ptr(), torch.get_num_threads())
        for name, (section, dtype) in self._sections().items():
            if name != "packed":
                rows = _viewed(getattr(weight, name).detach(), dtype)
                panels[:, section].view(dtype).copy_(_interleaved(rows))
        return panels

    def unpack(self, panels: Tensor) -> QuantWeight:
        tensors = {}
        for name, (section, dtype) in self._sections().items():
            if name != "packed":
                rows = self._rows(panels[:, section].view(dtype))
                tensors[name] = _viewed(rows, torch.int32) if "multipliers" in name else rows
        return QuantWeight(self.scheme, self.inputs, self._codes(panels), **tensors)

    def _codes(self, panels: Tensor) -> Tensor:
        bits, chunks = self.scheme.bits, -(-self.inputs // CHUNK)
        piece = bits // 2 if self._is_halved else bits
        # Whole words first and then their bytes: torch is slow to move bytes a long way.
        words = self._rows(panels[:, self._sections()["packed"][0]].view(torch.int32))
        stream = words.view(torch.uint8).view(-1, piece, 4).transpose(1, 2).flatten()
        packed = stream.view(torch.int32).view(self.outputs, chunks * bits)
        return packed[:, : -(-self.inputs * bits // 32)].contiguous()

    def _sections(self) -> dict[str, tuple[slice, torch.dtype]]:
        """Where a panel keeps each tensor, and the dtype of the elements that it interleaves."""
        scheme = self.scheme
        groups, blocks = scheme.groups(self.inputs), scheme.blocks(self.inputs)
        stream = -(-groups * MULTIPLIERS[scheme.multipliers][1] // 32) * 4
        parts = {
            "scales": (blocks, self.scale_dtype),
            "zeros": (groups * scheme.has_zeros, torch.uint8),
            "offsets": (blocks * scheme.offsets, self.offset_dtype),
            "multipliers": (stream, torch.uint8),
            "offset_multipliers": (stream * scheme.offsets, torch.uint8),
            "packed": (-(-self.inputs // CHUNK) * scheme.bits, torch.int32),
        }
        sections, end = {}, 0
        for name, (count, dtype) in parts.items():
            start = -(-end // LINE) * LINE if name == "packed" else end
            end = start + count * PANEL * dtype.itemsize
            if count:
                sections[name] = slice(start, end), dtype
        return sections

    def _rows(self, section: Tensor) -> Tensor:
        """[panels, columns * 16] -> new [outputs, columns]."""
        lanes: Tensor = section.unflatten(1, (section.shape[1] // PANEL, PANEL)).transpose(1, 2)
        return lanes.clone(memory_format=torch.contiguous_format).flatten(0, 1)[: self.outputs]


def allocate(panels: int, panel_bytes: int) -> Tensor:
    """New uint8, on huge pages where the system has them: they stream up to a tenth faster."""
    size = panels * panel_bytes
    if size >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            # The slack that aligns the start is never touched, so it takes no memory.
            region = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            start = -torch.frombuffer(region, dtype=torch.uint8).data_ptr() % HUGE_PAGE
            region.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE)
            aligned = torch.frombuffer(region, dtype=torch.uint8, count=size, offset=start)
            return aligned.view(panels, panel_bytes).detach()
    return torch.empty(panels, panel_bytes, dtype=torch.uint8, device="cpu")


def _viewed(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes in each row, as elements of ``dtype``."""
    columns = rows.shape[1] * rows.itemsize // dtype.itemsize
    return rows.contiguous().flatten().view(dtype).view(len(rows), columns)


def _interleaved(rows: Tensor) -> Tensor:
    """[outputs, columns] -> [panels, columns * 16]."""
    rows = pad(rows, (0, 0, 0, -rows.shape[0] % PANEL))
    return torch.unflatten(rows, 0, (rows.shape[0] // PANEL, PANEL)).transpose(1, 2).flatten(1)
