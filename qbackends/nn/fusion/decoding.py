"""One token through a Llama-like block: four fused products, and the model's own attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from ...interface import QuantLinear
from ..linear import Linear, biased
from .rebinding import Function

Getter = Callable[[dict[Any, Any]], Any]
"""Makes a value from the block's arguments, which are keyed by position or name."""


@dataclass(frozen=True)
class Projection:
    """Layers that share an input, with the norm before them. It holds no weight of its own."""

    layers: Sequence[Linear]
    backend: type[QuantLinear]
    has_bias: bool
    norm: Module | None = None
    epsilon: float = 0

    def __call__(
        self, x: Tensor, times: Tensor | None = None, plus: Tensor | None = None
    ) -> list[Tensor]:
        """``plus + layer(norm(x) * times)`` for each layer."""
        try:
            results = self._fused(x, times, None if self.has_bias else plus)
        except Exception:  # the layers themselves tell a bad input from a failed backend
            results = None
        if results is None:
            x = x if self.norm is None else self.norm(x)
            x = x if times is None else x * times
            results = [layer(x) for layer in self.layers]
        elif self.has_bias:
            for index, layer in enumerate(self.layers):
                if (bias := layer._parameters["bias"]) is not None:
                    results[index] = biased(results[index], bias)
        else:
            return results
        return results if plus is None else [plus + y for y in results]

    def _fused(self, x: Tensor, times: Tensor | None, plus: Tensor | None) -> list[Tensor] | None:
        kernels, norm = [], None
        for layer in self.layers:
            kernel: Any = layer._modules["kernel"]
            if type(kernel) is not self.backend:
                return None
            kernels.append(kernel)
        if self.norm is not None:
            if type(weight := self.norm._parameters["weight"]) is not Parameter:
                return None
            norm = weight, self.epsilon
        if {type(x), type(times), type(plus)} <= _ORDINARY:
            return self.backend.fused_matmuls(kernels, x, norm=norm, times=times, plus=plus)
        return None


_ORDINARY = {Tensor, type(None)}


@dataclass(frozen=True)
class Heads:
    """Splits [batch, 1, features] into [batch, heads, 1, width]."""

    width: int
    norm: Module | None

    def __call__(self, x: Tensor, batch: int) -> Tensor:
        if self.norm is None:
            return x.view(batch, -1, 1, self.width)
        return self.norm(x.view(batch, 1, -1, self.width)).transpose(1, 2)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Call:
    """A call of the model's own, with the arguments that follow its tensors."""

    function: Getter
    args: Getter
    kwargs: Getter


@dataclass(frozen=True)
class Attend:
    """The first half of a block: ``x + attention(norm(x))``."""

    module: Module
    batch: int
    into: Projection
    heads: tuple[Heads, Heads, Heads]
    rotary: Function
    tables: Getter
    update: Call | None
    shared: str | None
    """The argument of ``update`` whose items, which the cache may edit, go on to ``attention``."""
    attention: Call
    out: Projection

    def __call__(self, x: Tensor, inputs: dict[Any, Any]) -> Tensor:
        batch, (split_q, split_k, split_v), call = self.batch, self.heads, self.attention
        cos, sin = self.tables(inputs)
        q, k, v = self.into(x)
        q, k = self.rotary(split_q(q, batch), split_k(k, batch), cos, sin)
        v = split_v(v, batch)
        more: dict[str, Any] = {}
        if (update := self.update) is not None:
            options = update.kwargs(inputs)
            k, v = update.function(inputs).update(k, v, *update.args(inputs), **options)
            more = more if self.shared is None else options[self.shared]
        mixed, _ = call.function(inputs)(
            self.module, q, k, v, *call.args(inputs), **call.kwargs(inputs), **more
        )
        return self.out(mixed.reshape(batch, 1, -1).contiguous(), None, x)[0]


def gated(into: Projection, activation: Module, out: Projection, x: Tensor) -> Tensor:
    """The second half: ``x + down(activation(gate(norm(x))) * up(norm(x)))``."""
    gate, up = into(x)
    return out(activation(gate), up, x)[0]


def other(norm: Module, module: Module, x: Tensor) -> Tensor:
    """A second half of any other kind, such as experts."""
    return x + module(norm(x))  # type: ignore[no-any-return]
