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

Weight = tuple[Tensor, Tensor, Tensor | None, Tensor | None]
"""A layer's ``codes``, ``grids``, ``fine`` and ``levels``."""

Key = tuple[str, int, int, str, bool, str, float]
"""Scheme, inputs, outputs, device, whether ``fine`` exists, and the settings: quick to hash."""


class Product:
    """Runs the kernels on any weight of one spec. It holds no tensor, and never changes."""

    def __init__(
        self, spec: qbackends.LayerSpec, layout: Layout, card: tiles.Card, scratch: int
    ) -> None:
        from .launcher import load

        device, dtype = spec.device, spec.dtype
        self.gpu = device.type == "cuda"
        self.width, self.chunk = spec.in_features, layout.chunk
        self.n, self.k = n, k = spec.out_features, ceil_div(spec.in_features, 16) * 16
        with torch.cuda.device(device) if self.gpu else contextlib.nullcontext():
            self.index = torch.cuda.current_device() if self.gpu else None
            kernels = {v: load(v, self.index) for v in tiles.variants(card, layout, dtype, n)}
        self.device = device if self.index is None else torch.device("cuda", self.index)
        rows = range(1, tiles.fused_rows(card, layout, dtype) + 1)
        launches = [tiles.launch(card, layout, dtype, m, n, k) for m in rows]
        self.fused = [(kernels[launch.variant], launch) for launch in launches]
        self.reducer = tiles.reducer(card, dtype, n)
        self.dequantizer = tiles.dequantizer(card, layout, dtype, n)
        self.gatherer = tiles.gatherer(card, layout, n)
        self.reduce, self.dequantize = kernels[self.reducer], kernels[self.dequantizer]
        self.gather = kernels[self.gatherer]
        self.block = tiles.block_outputs(n, k, dtype, scratch)
        self.block_chunks = tiles.block_chunks(n, k, layout, dtype, scratch)
        # Before sm_80, torch has no float32 result for bfloat16.
        self.widens = self.gpu and card.nvidia and dtype is not torch.float32
        self.widens &= dtype is torch.float16 or card.tensor_cores

    def multiply(self, x: Tensor, weight: Weight) -> Tensor | None:
        """[..., in] -> new [..., out], or None for an input of another width or device."""
        size = [*x.shape]
        if not size or size[-1] != self.width or x.device != self.device:
            return None
        if self.gpu and torch.cuda.current_device() != self.index:
            with torch.cuda.device(self.index):
                return self.multiply(x, weight)
        m, n, k = x.numel() // self.width, self.n, self.k
        # The kernels were promised whole rows that start on a multiple of 16 bytes.
        if self.width != k or not x.is_contiguous() or x.is_neg() or x.data_ptr() % 16:
            aligned = x.new_empty(*size[:-1], k) if self.width == k else x.new_zeros(*size[:-1], k)
            aligned[..., : self.width] = x
            x = aligned
        size[-1] = n
        y = x.new_empty(*size)  # torch reads loose integers twice as fast as a list
        if m > len(self.fused):
            self._through_floats(x.view(m, k), y.view(m, n), weight)
        elif m:
            kernel, launch = self.fused[m - 1]
            splits, sizes = launch.splits, (n, k, _MAGIC, m, launch.steps)
            if launch.variant.kernel != "mma":
                kernel(launch.tiles, 1, (*weight, x, y), sizes)
            elif splits == 1:
                kernel(launch.tiles, 1, (*weight, x, y, None), sizes)
            else:
                partials = x.new_empty(splits, m, n, dtype=torch.float32)
                kernel(launch.tiles, splits, (*weight, x, y, partials), sizes)
                programs = ceil_div(m * n, self.reducer.outputs)
                self.reduce(programs, 1, (partials, y), (m * n, splits))
        return y

    def input_gradient(self, grad: Tensor, weight: Weight) -> Tensor:
        """[m, out] -> new [m, in]. Blocks are cut along the inputs, so each sum is rounded once."""
        result = grad.new_empty(len(grad), self.k)
        step = self.block_chunks * self.chunk
        scratch = grad.new_empty(self.n * min(step, self.k))
        with self._on_the_card():
            for first in range(0, self.k, step):
                columns = min(step, self.k - first)
                block = scratch[: self.n * columns].view(self.n, columns)
                self._fill(block, weight, 0, first // self.chunk)
                self._mm(grad, block, result[:, first : first + columns])
        return result[:, : self.width].contiguous()

    def rows(self, index: Tensor, weight: Weight) -> Tensor:
        """int64 [count] -> new float32 [count, in]. A bad index is a device-side assert."""
        count = len(index)
        rows = index.new_empty(count, self.width, dtype=torch.float32)
        programs = ceil_div(self.width, self.chunk) * ceil_div(count, self.gatherer.outputs)
        if programs:
            with self._on_the_card():
                tensors = (*weight, index.long().contiguous(), rows)
                self.gather(programs, 1, tensors, (self.n, self.width, _MAGIC, count))
        return rows

    def _through_floats(self, x: Tensor, y: Tensor, weight: Weight) -> None:
        """Dequantize a block of outputs, multiply by it, and reuse its memory for the next."""
        scratch = x.new_empty(self.block, self.k)
        for first in range(0, self.n, self.block):
            block = scratch[: self.n - first]
            self._fill(block, weight, first, 0)
            self._mm(x, block.T, y[:, first : first + self.block])

    def _fill(self, block: Tensor, weight: Weight, first_output: int, first_chunk: int) -> None:
        count, columns = block.shape
        programs = ceil_div(columns, self.chunk) * ceil_div(count, self.dequantizer.outputs)
        sizes = (self.n, self.width, _MAGIC, first_output, first_chunk, count, columns)
        self.dequantize(programs, 1, (*weight, block), sizes)

    def _mm(self, left: Tensor, right: Tensor, result: Tensor) -> None:
        if self.widens and result.numel() < _FEW_RESULTS:
            result.copy_(torch.mm(left, right, out_dtype=torch.float32))
        else:
            torch.mm(left, right, out=result)

    def _on_the_card(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.device(self.index) if self.gpu else contextlib.nullcontext()


@functools.cache
def prepared(key: Key, dtype: torch.dtype) -> Product:
    """The product for a layer and inputs of ``dtype``. Only the first call compiles."""
    scheme, inputs, outputs, device, fine, card, scratch_mib = key
    spec = qbackends.LayerSpec(
        qbackends.Scheme.parse(scheme), inputs, outputs, torch.device(device), dtype
    )
    own = toolchain.card_of(spec.device) if spec.device.type == "cuda" else tiles.INTERPRETER
    chosen = tiles.CARDS[card] if card else own
    return Product(spec, Layout.of(spec, fine), chosen, int(scratch_mib * (1 << 20)))
