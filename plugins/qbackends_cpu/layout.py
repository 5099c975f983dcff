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
SHAPE = struct.Struct("7q16f")


@dataclass(frozen=True)
class Layout:
    """All that is needed to read a weight's panels: uint8 [panels, panel bytes]."""

    scheme: Scheme
    inputs: int
    outputs: int
    scale_dtype: torch.dtype

    def to_bytes(self) -> bytes:
        """The C struct ``qb_shape``."""
        scheme = self.scheme
        sizes = (self.inputs, self.outputs, scheme.group_width(self.inputs), scheme.bits)
        kinds = (DTYPES[self.scale_dtype], not scheme.symmetric, scheme.levels is not None)
        return SHAPE.pack(*sizes, *kinds, *(scheme.levels or [0] * 16))

    def size(self) -> tuple[int, int]:
        """The number of panels, and the bytes of each."""
        return -(-self.outputs // PANEL), self._sections()[2].stop

    def pack(self, weight: QuantWeight) -> Tensor:
        scales, zeros, _ = self._sections()
        panels = allocate(*self.size())
        packed, where = weight.packed.contiguous(), (panels.data_ptr(), panels.nbytes)
        native.pack_codes(self.to_bytes(), *where, packed.data_ptr(), torch.get_num_threads())
        panels[:, scales].view(self.scale_dtype).copy_(_interleaved(weight.scales.detach()))
        if weight.zeros is not None:
            panels[:, zeros] = _interleaved(weight.zeros)
        return panels

    def unpack(self, panels: Tensor) -> QuantWeight:
        scales, zeros, codes = (panels[:, section] for section in self._sections())
        bits, chunks = self.scheme.bits, -(-self.inputs // CHUNK)
        # Whole words first and then their bytes: torch is slow to move bytes a long way.
        words = self._rows(codes.view(torch.int32))
        stream = words.view(torch.uint8).view(-1, bits, 4).transpose(1, 2).flatten()
        packed = stream.view(torch.int32).view(self.outputs, chunks * bits)
        return QuantWeight(
            self.scheme,
            self.inputs,
            packed[:, : -(-self.inputs * bits // 32)].contiguous(),
            self._rows(scales.view(self.scale_dtype)),
            None if self.scheme.symmetric else self._rows(zeros),
        )

    def _sections(self) -> tuple[slice, slice, slice]:
        """Where a panel keeps its scales, zero points and codes."""
        cells = self.scheme.groups(self.inputs) * PANEL
        zeros_at = cells * self.scale_dtype.itemsize
        zeros_end = zeros_at + (0 if self.scheme.symmetric else cells)
        codes_at = -(-zeros_end // LINE) * LINE
        end = codes_at + -(-self.inputs // CHUNK) * self.scheme.bits * LINE
        return slice(0, zeros_at), slice(zeros_at, zeros_end), slice(codes_at, end)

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


def _interleaved(rows: Tensor) -> Tensor:
    """[outputs, columns] -> [panels, columns * 16]."""
    rows = pad(rows, (0, 0, 0, -rows.shape[0] % PANEL))
    return torch.unflatten(rows, 0, (rows.shape[0] // PANEL, PANEL)).transpose(1, 2).flatten(1)
