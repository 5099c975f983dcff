"""The host's side of a product: all is decided and compiled once, and a call only launches."""

from __future__ import annotations

import contextlib
import functools

import torch
from torch import Tensor

import qbackends

from . import tiles, toolchain
from .layout import Layout, ceil_div

_MAGIC = 0x4B000000  # the bits of the float 2**23

# With fewer results than this, the vendor's matmul may split K to fill the card, and by torch's
# default it then adds the parts in the result's dtype.
_FEW_RESULTS = 1 << 22


class Product:
    """Multiplies by any weight of one spec. It holds no tensor, and never changes."""

    def __init__(
        self, spec: qbackends.LayerSpec, layout: Layout, card: tiles.Card, scratch: int
    ) -> None:
        from .launcher import load

        device, dtype = spec.device, spec.dtype
        self.gpu = device.type == "cuda"
        self.n, self.k = n, k = spec.out_features, ceil_div(spec.in_features, 16) * 16
        with torch.cuda.device(device) if self.gpu else contextlib.nullcontext():
            self.index = torch.cuda.current_device() if self.gpu else None
            kernels = {v: load(v, self.index) for v in tiles.variants(card, layout, dtype, n)}
        rows = range(1, tiles.fused_rows(card, layout, dtype) + 1)
        launches = [tiles.launch(card, layout, dtype, m, n, k) for m in rows]
        self.fused = [(kernels[launch.variant], launch) for launch in launches]
        self.reducer = tiles.reducer(card, dtype, n)
        self.reduce = kernels[self.reducer]
        self.dequantizer = tiles.dequantizer(card, layout, dtype, n)
        self.dequantize = kernels[self.dequantizer]
        self.chunks = ceil_div(k, layout.chunk)
        self.block = tiles.block_outputs(n, k, dtype, scratch)
        # Before sm_80, torch has no float32 result for bfloat16.
        self.widens = self.gpu and card.nvidia and dtype is not torch.float32
        self.widens &= dtype is torch.float16 or card.tensor_cores

    def __call__(self, x: Tensor, codes: Tensor, grids: Tensor, fine: Tensor | None) -> Tensor:
        if self.gpu and torch.cuda.current_device() != self.index:
            with torch.cuda.device(self.index):
                return self(x, codes, grids, fine)
        m, width = x.shape
        n, k = self.n, self.k
        if width != k or x.data_ptr() % 16:  # the kernels were promised 16-byte alignment
            aligned = x.new_zeros((m, k))
            aligned[:, :width] = x
            x = aligned
        y = x.new_empty((m, n))
        weight = (codes, grids, fine, n, k, _MAGIC)
        if m > len(self.fused):
            self._through_floats(x, y, weight)
            return y
        kernel, launch = self.fused[m - 1]
        splits = launch.splits
        partials = x.new_empty((splits, m, n), dtype=torch.float32) if splits > 1 else None
        kernel(launch.tiles, splits, *weight, x, y, partials, m, launch.steps)
        if splits > 1:
            self.reduce(ceil_div(m * n, self.reducer.outputs), 1, partials, y, m * n, splits)
        return y

    def _through_floats(
        self, x: Tensor, y: Tensor, weight: tuple[Tensor | int | None, ...]
    ) -> None:
        """Dequantize a block of outputs, multiply by it, and reuse its memory for the next."""
        scratch = x.new_empty((self.block, self.k))
        for first in range(0, self.n, self.block):
            count = min(self.block, self.n - first)
            programs = self.chunks * ceil_div(count, self.dequantizer.outputs)
            self.dequantize(programs, 1, *weight, scratch, first, count)
            block, result = scratch[:count].T, y[:, first : first + count]
            if self.widens and result.numel() < _FEW_RESULTS:
                result.copy_(torch.mm(x, block, out_dtype=torch.float32))
            else:
                torch.mm(x, block, out=result)


@functools.cache
def prepared(spec: qbackends.LayerSpec, fine: bool, card: str, scratch_mib: float) -> Product:
    """The product for a spec and the backend's settings. Only the first call compiles."""
    own = toolchain.card_of(spec.device) if spec.device.type == "cuda" else tiles.INTERPRETER
    chosen = tiles.CARDS[card] if card else own
    return Product(spec, Layout.of(spec, fine), chosen, int(scratch_mib * (1 << 20)))
