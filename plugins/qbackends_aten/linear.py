"""The backend. torch's kernels take a few rows; many rows go through floats."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

import qbackends

from . import nibbles, support

# torch's kernels dequantize again for every few rows. Beyond these counts, doing so once wins.
_CPU_ROWS = 64
_ACCELERATOR_ROWS = {4: 256, 8: 16}


class AtenLinear(qbackends.QuantLinear):
    """Keeps the exact ``scales`` and ``zeros`` beside torch's rounded ones, for ``unpack``."""

    name = "aten"
    priority = 20
    capturable = True

    @classmethod
    def decline(cls, spec: qbackends.LayerSpec) -> str | None:
        return support.refusal(spec)

    def __init__(self, weight: qbackends.QuantWeight, spec: qbackends.LayerSpec) -> None:
        super().__init__(weight, spec)
        del self.packed
        self.codes: Tensor
        self.grids: Tensor
        self.residuals: Tensor
        self.isa = torch.backends.cpu.get_cpu_capability()
        if spec.scheme.bits == 8:
            self.register_buffer("codes", (weight.codes() ^ 0x80).view(torch.int8).contiguous())
            dtype = spec.dtype if spec.device.type == "cpu" else torch.float32
            self.register_buffer("grids", weight.scales[:, 0].to(dtype).contiguous())
            return
        parts = [self._pack_int4(weight.select(rows)) for rows in self._blocks()]
        codes, grids, residuals = zip(*parts, strict=True)
        self.register_buffer("codes", torch.cat(codes))
        self.register_buffer("grids", torch.cat(grids, dim=1))
        self.register_buffer("residuals", torch.cat(residuals))
        nibbles.positions(spec.in_features, self.codes.device)  # so that no request waits for it

    def _pack_int4(self, weight: qbackends.QuantWeight) -> tuple[Tensor, Tensor, Tensor]:
        """Codes, grids [groups, padded out, 2], and the mean error of each group [out, groups].

        torch takes a weight to be ``(code - 8) * scale + offset``, both rounded to 16 bits. That
        moves a whole group one way, which inputs of one sign add up, so ``matmul`` takes it off.
        """
        width, size, dtype = weight.in_features, support.kernel_group(self.spec), self.spec.dtype
        groups = torch.arange(0, width, size, device=weight.device)
        groups //= weight.scheme.group_width(width)
        codes, exact = weight.codes(), weight.scales.float()[:, groups]
        shifts = 0.0 if weight.zeros is None else 8 - weight.zeros.float()[:, groups]
        scales = exact.to(dtype).float()
        offsets = (shifts * scales).to(dtype).float()
        means = codes.unflatten(1, (-1, size)).float().mean(2) - 8
        residuals = (means + shifts) * (exact - scales) + (shifts * scales - offsets)
        grids = pad(torch.stack([scales.T, offsets.T], 2), (0, 0, 0, -len(codes) % nibbles.TILE))
        return nibbles.pack(codes), grids.to(dtype).contiguous(), residuals.to(dtype).contiguous()

    def unpack(self) -> qbackends.QuantWeight:
        packed = torch.cat([self._select(rows).packed for rows in self._blocks()])
        spec = self.spec
        return qbackends.QuantWeight(spec.scheme, spec.in_features, packed, self.scales, self.zeros)

    def rows(self, index: Tensor) -> Tensor:
        return self._dequantize(index)

    def matmul(self, x: Tensor) -> Tensor:
        spec, aten = self.spec, torch.ops.aten
        if len(x) > (_CPU_ROWS if x.is_cpu else _ACCELERATOR_ROWS[spec.scheme.bits]):
            return self._through_floats(x)
        if x.data_ptr() % 64:  # torch's kernels use aligned loads, and do not check
            x = x.clone()
        if spec.scheme.bits == 8:
            y = aten._weight_int8pack_mm.default(x.to(self.grids.dtype), self.codes, self.grids)
            return cast(Tensor, y).to(x.dtype)
        size = support.kernel_group(spec)
        kernel = aten._weight_int4pack_mm_for_cpu if x.is_cpu else aten._weight_int4pack_mm
        y = kernel.default(x, self._int4_codes(), size, self.grids)
        sums = x.view(len(x), -1, size).sum(2)
        return torch.addmm(y[:, : spec.out_features], sums, self.residuals.T)

    def _through_floats(self, x: Tensor) -> Tensor:
        y = x.new_empty(len(x), self.spec.out_features)
        x = x if support.has_tensor_cores(x) else x.float()
        options: Any = {} if x.dtype == torch.float32 else {"out_dtype": torch.float32}
        for rows in self._blocks():
            y[:, rows] = torch.mm(x, self._dequantize(rows).to(x.dtype).T, **options)
        return y

    def _blocks(self) -> Iterator[slice]:
        """Whole tiles of rows: 4 MiB of floats for a CPU's cache, or 64 MiB to save launches."""
        spec = self.spec
        values = 1 << (20 if spec.device.type == "cpu" else 24)
        step = max(1, values // (spec.in_features * nibbles.TILE)) * nibbles.TILE
        for start in range(0, spec.out_features, step):
            yield slice(start, min(start + step, spec.out_features))

    def _dequantize(self, rows: slice | Tensor) -> Tensor:
        """As ``self._select(rows).dequantize()``, without packing the codes on the way."""
        scales = self.scales[rows].float()
        if self.spec.scheme.bits == 8:
            return self.codes[rows].float().mul_(scales)
        width = self.spec.in_features
        size = self.spec.scheme.group_width(width)
        codes = self._codes(rows)
        codes = pad(codes, (0, -width % size)) if width % size else codes
        values: Tensor = codes.float().unflatten(1, (-1, size))
        values -= 8 if self.zeros is None else self.zeros[rows].float().unsqueeze(2)
        return values.mul_(scales.unsqueeze(2)).flatten(1)[:, :width].contiguous()

    def _select(self, rows: slice) -> qbackends.QuantWeight:
        zeros = None if self.zeros is None else self.zeros[rows]
        codes = self._codes(rows)
        return qbackends.QuantWeight.from_codes(self.spec.scheme, codes, self.scales[rows], zeros)

    def _codes(self, rows: slice | Tensor) -> Tensor:
        if self.spec.scheme.bits == 8:
            return self.codes[rows].view(torch.uint8) ^ 0x80
        return nibbles.unpack(self._int4_codes(), self.spec.in_features, rows)

    def _int4_codes(self) -> Tensor:
        # An exported program carries these tensors to other machines.
        if self.codes.is_cpu and self.isa != torch.backends.cpu.get_cpu_capability():
            raise qbackends.BackendError(
                f"This int4 weight was packed by torch for {self.isa}, which this CPU would "
                "misread. Export the model again on this machine."
            )
        return self.codes

    @classmethod
    def describe(cls) -> str:
        return f"torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()} on the CPU"
