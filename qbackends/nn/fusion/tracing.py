"""Run a module's own code on stand-ins, to learn which calls it makes and what that depends on.

A stand-in allows only what a plain decoder block does. Anything else, above all a branch on a
tensor, ends the trace. Some things no stand-in can notice, such as ``self is other``. So only code
from transformers' own model files is traced: a patch or a subclass's ``forward`` is always run.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator
from functools import cache, partial
from types import CodeType
from typing import Any, NoReturn

from torch import nn

from .rebinding import Function, Scope, rebound
from .steps import Norm, fused_as, has_hub_kernel
from .watching import MISSING, Untraceable, Watch, require

PLAIN = (type(None), bool, int, float, str)
SHARED = "<the cache's copy>"
"""A key that ``update`` adds to each dict that it is given, since a cache may write to one."""

_METHODS = ("view", "transpose", "reshape", "contiguous", "get_interface")
_FORBIDDEN = ("STORE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME")
_DECORATORS = ("transformers.utils.deprecation", "transformers.modeling_layers", "kernels.")
"""The homes of those that only rename arguments, checkpoint for gradients or pick a hub kernel."""


def _refuse(*_: object) -> NoReturn:
    raise Untraceable


class Term:
    """A value in a trace: an operation, and the terms or plain values that it was given."""

    __match_args__ = ("op", "args")

    def __init__(self, trace: Trace, op: str, *args: Any, shape: Any = None) -> None:
        self._trace, self.op, self.args = trace, op, args
        if shape is not None:
            self.shape = shape
        if op not in ("input", "global", "item"):
            trace.done.append(self)

    def __getattr__(self, name: str) -> Any:
        require(name in _METHODS)
        return partial(Term, self._trace, name, self)

    def update(self, *args: Any, **kwargs: Any) -> Term:
        given = [*enumerate(args), *kwargs.items()]
        kept = {place: dict(v) if type(v) is dict else v for place, v in given}
        for place, value in given:
            if type(value) is dict:
                value[SHARED] = place
        positional = tuple(kept.pop(place) for place in range(len(args)))
        return Term(self._trace, "update", self, positional, kept)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Term(self._trace, "call", self, args, kwargs)
        if args and isinstance(args[0], StandIn):  # an attention function
            return next(iter(call)), self._trace.attention_weights
        return call

    def __iter__(self) -> Iterator[Term]:
        return iter([Term(self._trace, "item", self, index) for index in range(2)])

    def __getitem__(self, key: Any) -> Term:
        return Term(self._trace, "index", self, key)

    def __add__(self, other: Any) -> Term:
        return Term(self._trace, "add", self, other)

    def __mul__(self, other: Any) -> Term:
        return Term(self._trace, "mul", self, other)

    __bool__ = __eq__ = __ne__ = __hash__ = __contains__ = __iadd__ = __imul__ = _refuse


class StandIn:
    """For a module or its config. Its plain attributes are the real ones, and are watched."""

    forward = None  # transformers' checkpointing compares it

    def __init__(self, trace: Trace, real: Any) -> None:
        self._trace, self._real = trace, real

    def __getattr__(self, name: str) -> Any:
        trace, real = self._trace, self._real
        if isinstance(real, nn.Module) and name in (children := trace.watch.read(real, "_modules")):
            return None if children[name] is None else StandIn(trace, children[name])
        value = getattr(real, name, MISSING)
        if name == "_kernel_funcs" and type(value) is dict:
            for function in value.values():
                trace.watch.field(function, "forward")
            require(not has_hub_kernel(real))
        else:
            require(name == "config" or value is MISSING or type(value) in PLAIN)
        if name == "_attn_implementation" and vars(real).get(f"{name}_internal") == value:
            trace.watch.field(real, f"{name}_internal")  # far quicker than the property
        else:
            trace.watch.read(real, name)
        if value is MISSING:
            raise AttributeError(name)
        return StandIn(trace, value) if name == "config" else value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trace, real = self._trace, self._real
        if real in trace.opened:
            forward = trace.watch.bypass(real)
            if (known := fused_as(real)) is not None and forward is known.forward:
                forward = trace.watch.read(real._origin[1], "forward")
            return trace.run(forward, real, args, kwargs)
        (x,) = args
        require(not kwargs)
        shape = vars(x).get("shape") if isinstance(fused_as(real), Norm) else None
        return Term(trace, "module", real, x, shape=shape)

    __bool__ = __eq__ = __ne__ = __hash__ = _refuse


class Trace:
    """One run. It goes into the ``opened`` modules; a call of any other is one term.

    Attention functions give ``attention_weights`` beside their result.
    """

    def __init__(self, watch: Watch, opened: list[nn.Module]) -> None:
        self.watch, self.opened = watch, opened
        self.attention_weights: Term | None = None
        self.done: list[Term] = []

    def run(
        self, forward: Function, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        require(_is_contained(forward))
        live = inspect.unwrap(forward).__globals__
        own = {} if "getattr" in live else {"getattr": getattr}
        function = rebound(forward, Scope(live, own, partial(self._global, live)))
        if function is None:
            raise Untraceable
        return function(StandIn(self, module), *args, **kwargs)

    def explains(self, result: Term) -> bool:
        """Whether all that was done went into ``result``, so that nothing was for a side effect."""
        reached, waiting = set(), [result]
        while waiting:
            value: Any = waiting.pop()
            if isinstance(value, Term) and id(value) not in reached:
                reached.add(id(value))
                waiting += () if value.op == "global" else value.args
            elif type(value) in (tuple, dict):
                waiting += value.values() if type(value) is dict else value
        return all(id(term) in reached for term in self.done)

    def _global(self, live: dict[str, Any], name: str) -> Term:
        require(type(live.get(name)) not in PLAIN)
        return Term(self, "global", live, name)


def _is_contained(function: Function) -> bool:
    """Whether it is transformers' own, and reaches nothing but its arguments and its globals."""
    while (inner := getattr(function, "__wrapped__", None)) is not None:
        if not function.__globals__.get("__name__", "").startswith(_DECORATORS):
            return False
        function = inner
    home, code = function.__globals__, function.__code__
    is_stock = home["__name__"].startswith("transformers.models.")
    return is_stock and code.co_filename == home["__file__"] and _has_no_reach(code)


@cache
def _has_no_reach(code: CodeType) -> bool:
    return not code.co_freevars and all(
        step.opname not in _FORBIDDEN for step in dis.get_instructions(code)
    )
