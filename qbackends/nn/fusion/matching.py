"""Read a block's trace as the halves in ``decoding``, or raise ``Untraceable``."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

from torch import Tensor

from ...interface import QuantLinear
from ..linear import Linear
from . import decoding, steps
from .decoding import Attend, Call, Getter, Heads, Projection
from .steps import fused_as
from .tracing import PLAIN, SHARED, Term
from .watching import Untraceable, Watch, require

_LINEAR_FORWARD = Linear.forward


class Matcher:
    """For a block whose input is like ``x``. What a match rests on goes into ``watch``."""

    def __init__(self, watch: Watch, x: Tensor) -> None:
        self.watch, self.batch, self.dtype = watch, x.shape[0], x.dtype

    def block(self, result: Any) -> tuple[Attend, Callable[[Tensor], Tensor]]:
        match result:
            case Term("add", (Term("add", (Term("input", (0,)) as x, attended)) as middle, fed)):
                return self._attend(x, attended), self._feed(middle, fed)
        raise Untraceable

    def _feed(self, x: Term, fed: Any) -> Callable[[Tensor], Tensor]:
        match fed:
            case Term("module", (down, Term("mul", (Term("module", (activation, gate)), up)))):
                into = self._normed(x, gate, up)
                return partial(decoding.gated, into, activation, self._projection([down]))
            case Term("module", (module, Term("module", (norm, source)))) if source is x:
                return partial(decoding.other, norm, module)
        raise Untraceable

    def _attend(self, x: Term, attended: Any) -> Attend:
        match attended:
            case Term("module", (out, Term("contiguous", (Term("reshape", (mixed, *shape)),)))):
                require(shape == [self.batch, 1, -1])
            case _:
                raise Untraceable
        match mixed:
            case Term("item", (Term("call", (function, (owner, q, k, v, *args), kwargs)), 0)):
                module, kwargs = owner._real, dict(kwargs)
            case _:
                raise Untraceable
        update, shared = None, kwargs.pop(SHARED, None)
        match k:
            case Term("item", (Term("update", (cache, (new_k, new_v, *rest), options)) as pair, 0)):
                require(_pair(k, v) is pair)
                k, v, update = new_k, new_v, _call(cache, rest, options)
                for name, value in options.get(shared, {}).items():
                    require(kwargs.pop(name) is value)
                require(shared is None or shared in options)
        match _pair(q, k), fused_as(module):
            case (
                Term("call", (Term("global", (live, name)), (q, k, cos, sin), unused)),
                steps.Attention() as known,
            ) if live is known.live and name == known.name and not unused:
                projected, heads = zip(*map(self._heads, (q, k, v)), strict=True)
            case _:
                raise Untraceable
        return Attend(
            *(module, self.batch, self._normed(x, *projected), heads),
            *(known.rotary, _getter(_pair(cos, sin)), update, shared),
            *(_call(function, args, kwargs), self._projection([out])),
        )

    def _heads(self, term: Any) -> tuple[Term, Heads]:
        match term:
            case Term("transpose", (Term("module", (norm, split)), 1, 2)):
                pass
            case Term("transpose", (split, 1, 2)):
                norm = None
            case _:
                raise Untraceable
        match split:
            case Term("view", (projected, (self.batch, 1, -1, int(width)))):
                return projected, Heads(width, norm)
        raise Untraceable

    def _normed(self, x: Term, *outputs: Any) -> Projection:
        """``outputs`` must be layers' results for one norm of ``x``."""
        require(all(isinstance(y, Term) and y.op == "module" for y in outputs))
        layers, inputs = zip(*(y.args for y in outputs), strict=True)
        require(all(normed is inputs[0] for normed in inputs))
        match inputs[0]:
            case Term("module", (norm, source)) if source is x:
                return self._projection([*layers], norm)
        raise Untraceable

    def _projection(self, layers: list[Any], norm: Any = None) -> Projection:
        read, field = self.watch.read, self.watch.field
        for layer in layers:
            require(isinstance(layer, Linear))
            require(self.watch.bypass(layer) is _LINEAR_FORWARD)
            require(field(layer, "_buffers")["perm"] is None)
        backend = type(layers[0].kernel)
        require(backend.fused_matmuls is not QuantLinear.fused_matmuls)
        has_bias = any(field(layer, "_parameters")["bias"] is not None for layer in layers)
        if norm is None:
            return Projection(layers, backend, has_bias)
        known = fused_as(norm)
        if not isinstance(known, steps.Norm):
            raise Untraceable
        require(self.watch.bypass(norm) is known.forward)
        require(read(norm._origin[1], "forward") is known.known)
        require(known.step is backend.rms_norm and self.dtype in known.dtypes)
        return Projection(layers, backend, has_bias, norm, read(norm, known.epsilon))


def _pair(first: Any, second: Any) -> Any:
    """The term that was unpacked into these two."""
    match first, second:
        case Term("item", (one, 0)), Term("item", (other, 1)) if one is other:
            return one
    raise Untraceable


def _call(function: Term, args: list[Any], kwargs: dict[str, Any]) -> Call:
    return Call(_getter(function), _getter(tuple(args)), _getter(kwargs))


def _getter(value: Any) -> Getter:
    """Only the block's arguments, globals and plain values may go into the model's own calls."""
    match value:
        case Term("input", (key,)):
            return itemgetter(key)
        case Term("global", (live, name)):
            return lambda _: live[name]
        case Term("item" | "index", (source, key)) if type(key) in PLAIN:
            whole = _getter(source)
            return lambda inputs: whole(inputs)[key]
        case Term("get_interface", (Term("global", (live, name)), *args)):
            given = _getter(tuple(args))
            return lambda inputs: live[name].get_interface(*given(inputs))
        case tuple():
            parts = [_getter(part) for part in value]
            return lambda inputs: tuple([part(inputs) for part in parts])
        case dict():
            return _dict_getter(value)
    require(type(value) in PLAIN)
    return lambda _: value


def _dict_getter(values: dict[str, Any]) -> Getter:
    varying = {key: _getter(value) for key, value in values.items() if type(value) not in PLAIN}
    fixed = {key: None if key in varying else value for key, value in values.items()}

    def get(inputs: dict[Any, Any]) -> dict[str, Any]:
        result = fixed.copy()
        for key, getter in varying.items():
            result[key] = getter(inputs)
        return result

    return get
