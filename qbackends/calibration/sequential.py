"""Quantize layers in the order in which the data reaches them.

Each layer is therefore calibrated on inputs that already carry the errors of the layers before it.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..integrations import distributed, placement
from ..integrations.pytorch import version
from ..methods.base import Method, Statistics
from ..model.plan import Target
from ..nn import float_layers
from ..process import release_memory
from ..weight import QuantWeight
from . import blocks, passes, statistics, temporary
from .data.batches import Batch
from .journal import Journal
from .passes import Pair

# The two passes route tokens differently, so an expert's rows cannot be compared.
_ROUTED = re.compile(r"experts?[._](.*\.)?\d+(\.|$)")


class _CachedStatistics:
    """Statistics that the next layer may reuse, as q, k and v do, and the inputs behind them."""

    def __init__(self, sums: Statistics, inputs: Sequence[Tensor]) -> None:
        self.sums = sums
        # A tensor made in inference mode has no version, so a write to it would go unseen.
        self.inputs = [(weakref.ref(x), version(x)) for x in inputs if not x.is_inference()]

    def describes(self, inputs: Sequence[Tensor]) -> bool:
        """Whether ``inputs`` are the very tensors that were summed, and have not changed since."""
        return len(inputs) == len(self.inputs) and all(
            summed() is tensor and seen == version(tensor)
            for (summed, seen), tensor in zip(self.inputs, inputs, strict=True)
        )


class Scheduler:
    """Schedules the passes of one calibration. It fills ``weights``, and leaves the model as it is.

    Attributes:
        block_of: for each module inside a block, that block and the module's name in it.
        stops: the layers and blocks at which passes pause. If they wait at several, the first of
            those in this list goes on first.
        residual_layers: for each class of block, the layers that add to the residual stream, as
            probed in the last block of that class.
    """

    def __init__(
        self,
        model: nn.Module,
        targets: Sequence[Target],
        method: Method,
        journal: Journal,
        device: torch.device | None,
    ) -> None:
        self.model, self.method, self.journal, self.device = model, method, journal, device
        self.targets = {target.module: target for target in targets}
        self.weights: dict[str, QuantWeight] = {}
        self.blocks = dict.fromkeys(blocks.find(model, self.targets))
        self.block_of = {
            module: (block, name) for block in self.blocks for name, module in block.named_modules()
        }
        self.stops = sorted(
            (m for m in model.modules() if m in self.targets or m in self.blocks),
            key=self._priority,
        )
        self.pairs: list[Pair] = []
        self.residual_layers: dict[type, set[str]] = {}
        self._probe: blocks.ResidualProbe | None = None
        self._cached: _CachedStatistics | None = None
        self._dequantized: tuple[nn.Module, Tensor] | None = None

    def _priority(self, stop: nn.Module) -> int:
        """Experts come first, since the passes that skipped one wait further on."""
        if stop in self.blocks or stop not in self.block_of:
            return 2
        return 0 if _ROUTED.search(self.targets[stop].name) else 1

    @contextmanager
    def running(self, batches: Sequence[Batch], entry: torch.device) -> Iterator[Iterator[None]]:
        """Start the passes on the device ``entry``. Each step of the result quantizes a layer."""
        outside = [module for module in self.model.modules() if module not in self.block_of]
        parts = {part for block in self.blocks for part in block.children()} - set(self.targets)
        with (
            temporary.moved(outside, self.device),
            temporary.intercepted(self.blocks, self._call_block),
            temporary.intercepted(self.targets, self._call_layer),
            temporary.intercepted(parts - set(self.blocks), self._call_part),
            ExitStack() as resident,
            ExitStack() as closing,
        ):
            for batch in batches:
                self.pairs.append(pair := Pair(self.model, batch, entry))
                closing.callback(pair.close)
                for forward_pass in pair:
                    forward_pass.switch()
            yield self._steps(resident, entry)

    def _steps(self, resident: ExitStack, entry: torch.device) -> Iterator[None]:
        """Take the passes past each stop, with only its own block loaded and on the device."""
        unit = None
        while (stop := self._next_stop()) is not None:
            if (needed := self.block_of.get(stop, (stop, ""))[0]) is not unit:
                unit, self._dequantized = needed, None
                resident.close()
                release_memory()
                inside = [self.targets[m] for m in unit.modules() if m in self.targets]
                resident.enter_context(temporary.moved(unit.modules(), self.device))
                resident.enter_context(temporary.loaded(inside, entry))
            if stop in self.blocks:
                self._measure_drift(stop)
            elif self.targets[stop].name not in self.weights and self._quantize(stop):
                yield
            for forward_pass in [p for pair in self.pairs for p in pair if p.stop is stop]:
                forward_pass.switch()

    def _next_stop(self) -> nn.Module | None:
        """The first stop at which a pass waits on any rank, or None when all have finished."""
        waiting = {forward_pass.stop for pair in self.pairs for forward_pass in pair}
        last = len(self.stops)
        first = min(
            distributed.gather(next((i for i, m in enumerate(self.stops) if m in waiting), last))
        )
        return self.stops[first] if first < last else None

    def _measure_drift(self, block: nn.Module) -> None:
        """Note how far the quantized residual stream is from the float one, before ``block``."""
        self._cached = None
        for pair in self.pairs:
            original, quantized = (p.input if p.stop is block else None for p in pair)
            pair.drift = None
            if original is not None and quantized is not None and original.shape == quantized.shape:
                pair.drift = original.float() - quantized

    def _is_residual(self, layer: nn.Module, pair: Pair, rows: int) -> bool:
        """Whether the output of ``layer``, for this many rows, joins the residual stream."""
        if layer not in self.block_of or pair.drift is None:
            return False
        block, name = self.block_of[layer]
        shape = (pair.drift.shape[:-1].numel(), pair.drift.shape[-1])
        fits = shape == (rows, self.targets[layer].spec.out_features)
        return fits and name in self.residual_layers.get(type(block), ())

    def _quantize(self, layer: nn.Module) -> bool:
        """Give ``layer`` its weight, unless no token of the quantized passes is there."""
        target, matrix = self.targets[layer], float_layers.matrix(layer)
        self._dequantized = None
        weight = distributed.from_first(lambda: self.journal.read(target, matrix))
        if weight is None:
            sums = self._statistics(target, matrix)
            if not sums.tokens:
                return False

            def solve() -> QuantWeight:
                solved = target.quantize(self.method, matrix, sums).to("cpu")
                self.journal.write(target, solved)
                return solved

            weight = distributed.from_first(solve)
        self.weights[target.name] = weight
        return True

    def _statistics(self, target: Target, matrix: Tensor) -> Statistics:
        """Collect a layer's statistics, or reuse the last layer's if it had the same inputs."""
        layer = target.module
        with_drift, is_residual = not (target.tied or _ROUTED.search(target.name)), True
        for pair in self.pairs:
            inputs = statistics.inputs_at(layer, [pair])
            if inputs:
                with_drift &= len(inputs) == 2 and inputs[0].shape == inputs[1].shape
                is_residual &= self._is_residual(layer, pair, inputs[0].shape[:-1].numel())
        inputs = statistics.inputs_at(layer, self.pairs)
        same = self._cached is not None and self._cached.describes(inputs)
        votes = distributed.gather((with_drift, is_residual, same))  # every rank must agree
        with_drift, is_residual, same = map(all, zip(*votes, strict=True))
        is_residual &= with_drift
        is_reusable = same and not is_residual
        if is_reusable and self._cached and with_drift == (self._cached.sums._cross is not None):
            return self._cached.sums
        self._cached = None  # free the old sums before the new ones are allocated
        sums = statistics.collect(target, matrix, self.pairs, with_drift, is_residual)
        if sums._is_shareable and sums.tokens:
            self._cached = _CachedStatistics(sums, inputs)
        return sums

    # The rest runs inside the passes, in place of the modules' forward methods.

    def _is_probed_pass(self) -> bool:
        return bool(self.pairs) and passes.current() is self.pairs[0].float

    def _call_block(
        self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if (forward_pass := passes.current()) is None:
            return forward(*args, **kwargs)
        hidden = blocks.first_tensor((args, kwargs))
        forward_pass.pause(block, hidden if hidden is None or hidden.ndim else None)
        if hidden is None or not hidden.ndim or not hidden.numel() or not self._is_probed_pass():
            return forward(*args, **kwargs)
        probe = self._probe = blocks.ResidualProbe(hidden)
        result = forward(*args, **kwargs)
        self.residual_layers[type(block)] = probe.residual_layers(blocks.first_tensor(result))
        self._probe = None
        return result

    def _call_part(
        self, part: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        result = forward(*args, **kwargs)
        if self._probe is not None and self._is_probed_pass():
            self._probe.record(blocks.first_tensor(result))
        return result

    def _call_layer(
        self, layer: nn.Module, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any
    ) -> Tensor:
        if (forward_pass := passes.current()) is None:
            return forward(*args, **kwargs)
        x, spec = blocks.first_tensor((args, kwargs)), self.targets[layer].spec
        if x is None or x.shape[-1:] != (spec.in_features,):
            raise ValueError(
                f"layer {self.targets[layer].name!r} takes floats [..., {spec.in_features}]"
            )
        forward_pass.pause(layer, x)
        pair, weight = forward_pass.pair, self.weights.get(self.targets[layer].name)
        if forward_pass is pair.float or weight is None:
            y = forward(*args, **kwargs)
        else:
            if self._dequantized is None or self._dequantized[0] is not layer:
                like = float_layers.matrix(layer)
                self._dequantized = layer, weight.to(like.device).dequantize().to(like.dtype)
            matrix = self._dequantized[1]
            y = nn.functional.linear(x.to(matrix.device), matrix, placement.bias_of(layer, matrix))
        if pair.drift is not None and self._is_residual(layer, pair, y.shape[:-1].numel()):
            pair.drift = pair.drift.to(y.device)  # the block's input may come from another card
            pair.drift.add_(
                y.reshape(pair.drift.shape), alpha=1 if forward_pass is pair.float else -1
            )
        if self._probe is not None and layer in self.block_of and self._is_probed_pass():
            self._probe.record(y, self.block_of[layer][1])
        return y
