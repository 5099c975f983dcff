"""Quantize layers in the order in which the data reaches them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..integrations import distributed
from ..methods import gptq
from ..methods.hessian import DAMPING, Hessian
from ..model.plan import Target
from ..nn import float_layers
from ..weight import QuantWeight
from . import blocks, statistics, streams
from .data.batches import Batch
from .journal import Journal
from .statistics import Statistics
from .streams import Pair

# The two passes route tokens differently, so an expert's rows cannot be compared.
_ROUTED = re.compile(r"experts?[._](.*\.)?\d+(\.|$)")
# A tied head is the embedding too, where every input counts alike.
_TIED_DAMPING = 0.1


class Walk:
    """One calibration run. It leaves the model as it found it, and fills ``weights``."""

    def __init__(
        self,
        model: nn.Module,
        targets: Sequence[Target],
        journal: Journal,
        device: torch.device | None,
    ) -> None:
        self.model, self.journal, self.device = model, journal, device
        self.targets = {target.module: target for target in targets}
        self.weights: dict[str, QuantWeight] = {}
        self.blocks = dict.fromkeys(blocks.find(model, self.targets))
        self.home = {
            module: (block, name) for block in self.blocks for name, module in block.named_modules()
        }
        self.stops = sorted(
            (m for m in model.modules() if m in self.targets or m in self.blocks), key=self._urgency
        )
        self.pairs: list[Pair] = []
        self.writers: dict[type, set[str]] = {}  # by kind of block, as the last one showed
        self._watch: blocks.Watch | None = None
        self._shared: tuple[Statistics, Hessian | None] | None = None
        self._dense: tuple[nn.Module, Tensor] | None = None

    def _urgency(self, stop: nn.Module) -> int:
        """Passes part ways at experts. Those that went ahead wait for those still inside."""
        if stop in self.blocks or stop not in self.home:
            return 2
        return 0 if _ROUTED.search(self.targets[stop].name) else 1

    @contextmanager
    def running(self, batches: Sequence[Batch], entry: torch.device) -> Iterator[Iterator[None]]:
        """Start the passes on the device ``entry``. Each step of the result quantizes a layer."""
        outside = [module for module in self.model.modules() if module not in self.home]
        parts = {part for block in self.blocks for part in block.children()} - set(self.targets)
        with (
            blocks.moved(outside, self.device),
            streams.intercepted(self.blocks, self._call_block),
            streams.intercepted(self.targets, self._call_layer),
            streams.intercepted(parts - set(self.blocks), self._call_part),
            ExitStack() as resident,
            ExitStack() as passes,
        ):
            for batch in batches:
                self.pairs.append(pair := Pair(self.model, batch, entry))
                passes.callback(pair.close)
                for stream in pair:
                    stream.switch()
            yield self._steps(resident, entry)

    def _steps(self, resident: ExitStack, entry: torch.device) -> Iterator[None]:
        unit = None
        while (stop := self._next_stop()) is not None:
            if (needed := self.home.get(stop, (stop, ""))[0]) is not unit:
                unit, self._dense = needed, None
                resident.close()
                inside = [self.targets[m] for m in unit.modules() if m in self.targets]
                resident.enter_context(blocks.moved(unit.modules(), self.device))
                resident.enter_context(blocks.loaded(inside, entry))
            if stop in self.blocks:
                self._enter(stop)
            elif self.targets[stop].name not in self.weights and self._quantize(stop):
                yield
            for stream in [s for pair in self.pairs for s in pair if s.stop is stop]:
                stream.switch()

    def _next_stop(self) -> nn.Module | None:
        waiting = {stream.stop for pair in self.pairs for stream in pair}
        last = len(self.stops)
        first = min(
            distributed.gather(next((i for i, m in enumerate(self.stops) if m in waiting), last))
        )
        return self.stops[first] if first < last else None

    def _enter(self, block: nn.Module) -> None:
        self._shared = None
        for pair in self.pairs:
            exact, rounded = (s.input if s.stop is block else None for s in pair)
            pair.drift = None
            if exact is not None and rounded is not None and exact.shape == rounded.shape:
                pair.drift = exact.float() - rounded

    def _writes(self, layer: nn.Module, pair: Pair, rows: int) -> bool:
        """Whether the output of ``layer``, for this many rows, joins the residual stream."""
        if layer not in self.home or pair.drift is None:
            return False
        block, name = self.home[layer]
        shape = (pair.drift.shape[:-1].numel(), pair.drift.shape[-1])
        fits = shape == (rows, self.targets[layer].spec.out_features)
        return fits and name in self.writers.get(type(block), ())

    def _quantize(self, layer: nn.Module) -> bool:
        """Give ``layer`` its weight, unless no token of the quantized passes is there."""
        target, matrix = self.targets[layer], float_layers.matrix(layer)
        self._dense = None
        weight = distributed.from_first(lambda: self.journal.read(target, matrix))
        if weight is None:
            sums, hessian = self._statistics(layer, matrix)
            if not sums.tokens:
                return False

            def solve() -> QuantWeight:
                damping = _TIED_DAMPING if target.tied else DAMPING
                factored = hessian or Hessian.factor(sums.product, sums.tokens, damping)
                self._shared = (sums, factored) if sums.shareable else None
                drift = None if sums.cross is None else partial(sums.drift, matrix)
                solved = gptq.quantize(matrix, target.spec.scheme, factored, drift).to("cpu")
                self.journal.write(target, solved)
                return solved

            self._shared = (sums, None) if sums.shareable else None
            weight = distributed.from_first(solve)
        self.weights[target.name] = weight
        return True

    def _statistics(self, layer: nn.Module, matrix: Tensor) -> tuple[Statistics, Hessian | None]:
        """New sums, or the last layer's with their factored Hessian if it had the same inputs."""
        target = self.targets[layer]
        aims, writes = not (target.tied or _ROUTED.search(target.name)), True
        for pair in self.pairs:
            inputs = statistics.inputs_at(layer, [pair])
            if inputs:
                aims &= len(inputs) == 2 and inputs[0].shape == inputs[1].shape
                writes &= self._writes(layer, pair, inputs[0].shape[:-1].numel())
        shared, self._shared = self._shared, None
        same = shared is not None and shared[0].describes(statistics.inputs_at(layer, self.pairs))
        aims, writes, same = map(all, zip(*distributed.gather((aims, writes, same)), strict=True))
        writes &= aims
        if shared and same and not writes and aims == (shared[0].cross is not None):
            return shared
        del shared
        return statistics.collect(target.name, layer, matrix, self.pairs, aims, writes), None

    # The rest runs inside the passes.

    def _watching(self) -> bool:
        return bool(self.pairs) and streams.current() is self.pairs[0].exact

    def _call_block(
        self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if (stream := streams.current()) is None:
            return forward(*args, **kwargs)
        entering = streams.first_tensor((args, kwargs))
        stream.pause(block, entering if entering is None or entering.ndim else None)
        if entering is None or not entering.ndim or not entering.numel() or not self._watching():
            return forward(*args, **kwargs)
        watch = self._watch = blocks.Watch(entering)
        result = forward(*args, **kwargs)
        self.writers[type(block)], self._watch = watch.writers(streams.first_tensor(result)), None
        return result

    def _call_part(
        self, part: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        result = forward(*args, **kwargs)
        if self._watch is not None and self._watching():
            self._watch.see(streams.first_tensor(result))
        return result

    def _call_layer(
        self, layer: nn.Module, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any
    ) -> Tensor:
        if (stream := streams.current()) is None:
            return forward(*args, **kwargs)
        x, spec = streams.first_tensor((args, kwargs)), self.targets[layer].spec
        if x is None or x.shape[-1:] != (spec.in_features,):
            raise ValueError(
                f"layer {self.targets[layer].name!r} takes floats [..., {spec.in_features}]"
            )
        stream.pause(layer, x)
        pair, weight = stream.pair, self.weights.get(self.targets[layer].name)
        if stream is pair.exact or weight is None:
            y = forward(*args, **kwargs)
        else:
            if self._dense is None or self._dense[0] is not layer:
                like = float_layers.matrix(layer)
                self._dense = layer, weight.to(like.device).dequantize().to(like.dtype)
            y = nn.functional.linear(
                x.to(self._dense[1].device), self._dense[1], blocks.bias(layer, self._dense[1])
            )
        if pair.drift is not None and self._writes(layer, pair, y.shape[:-1].numel()):
            pair.drift = pair.drift.to(y.device)  # the block's input may come from another card
            pair.drift.add_(y.reshape(pair.drift.shape), alpha=1 if stream is pair.exact else -1)
        if self._watch is not None and layer in self.home and self._watching():
            self._watch.see(y, self.home[layer][1])
        return y
