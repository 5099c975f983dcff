"""Run a model's own forward on every batch at once, pausing at each block and layer.

Each batch has two forward passes, which run as coroutines. One uses the float weights, and the
other the weights quantized so far. When all passes wait at a layer, its inputs can be read. So no
block is replayed, and nothing needs to be known about the model's architecture.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextvars import copy_context

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from .data.batches import Batch
from .temporary import plain_modes


class Pass(greenlet):
    """One forward pass. While it is paused, ``stop`` is the module that it is about to run."""

    def __init__(self, model: nn.Module, pair: Pair, device: torch.device) -> None:
        super().__init__()
        self.gr_context = copy_context()
        self.model, self.pair, self.device = model, pair, device
        self.stop: nn.Module | None = None
        self.input: Tensor | None = None

    def run(self) -> None:
        batch = self.pair.batch
        with batch.blamed(
            "The model fails on a batch of the calibration data",
            "Give inputs that its forward accepts, or a shorter length if memory ran out.",
        ):
            batch.run(self.model, self.device)

    def pause(self, stop: nn.Module, tensor: Tensor | None) -> None:
        """From inside the pass, wait at ``stop`` with its input until ``switch`` is called."""
        self.stop, self.input = stop, tensor
        try:
            assert self.parent is not None
            # torch's modes belong to the thread, so those that the forward set must not leak.
            with plain_modes(self.device):
                self.parent.switch()
        finally:
            self.stop = self.input = None


class Pair:
    """The float pass and the quantized pass over one batch.

    Attributes:
        drift: float32, the float pass's residual stream less the quantized pass's, in the
            current block.
    """

    def __init__(self, model: nn.Module, batch: Batch, device: torch.device) -> None:
        self.batch = batch
        self.float = Pass(model, self, device)
        self.quantized = Pass(model, self, device)
        self.drift: Tensor | None = None

    def __iter__(self) -> Iterator[Pass]:
        return iter((self.float, self.quantized))

    def close(self) -> None:
        """Unwind both passes, and let go of their tensors."""
        for forward_pass in self:
            if forward_pass:
                forward_pass.throw()
            del forward_pass.pair, forward_pass.model


def current() -> Pass | None:
    """The pass that is running, or None in any other caller of the model."""
    running = getcurrent()
    return running if isinstance(running, Pass) else None
