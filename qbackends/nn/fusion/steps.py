"""The ``forward`` of a fused norm, and of an attention module with a fused rotary step."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from ...integrations.pytorch import is_plain
from . import recognition
from .rebinding import Function, Scope, rebound
from .recognition import Step


@dataclass(frozen=True)
class Norm:
    """In ``dtypes``, ``step`` does what ``known`` does. ``epsilon`` names an attribute."""

    forward: Function
    known: Function
    step: Step
    epsilon: str
    dtypes: set[torch.dtype]


@dataclass(frozen=True)
class Attention:
    """``rotary`` stands for the function that ``live[name]`` holds."""

    forward: Function
    live: dict[str, Any]
    name: str
    rotary: Function


def fused_as(module: nn.Module) -> Norm | Attention | None:
    return vars(type(module)).get("_fused_as")


def is_candidate(forward: Any) -> bool:
    return bool(recognition.epsilon_name(forward) or _rotary_names(forward))


def norm(original: Any, step: Step) -> Norm | None:
    known = original.forward
    epsilon = recognition.epsilon_name(known)
    if epsilon is None or not (dtypes := recognition.norm_dtypes(step, known, epsilon)):
        return None

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            x, weight = args[0], self._parameters.get("weight")
            if is_plain(x, weight) and original.forward is known and x.dtype in dtypes:
                y = step(x, weight, getattr(self, epsilon))
                if y is not None:
                    return y
        return original.forward(self, *args, **kwargs)

    return Norm(forward, known, step, epsilon, dtypes)


def attention(original: Any, step: Step) -> Attention | None:
    """The class's own code, in which the name of its rotary function finds a faster one."""
    known = original.forward
    for name in _rotary_names(known):
        live = inspect.unwrap(known).__globals__
        faster = _rotary(live, name, step)
        if faster and (quick := rebound(known, Scope(live, {name: faster}, live.__getitem__))):
            break
    else:
        return None

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or original.forward is not known or has_hub_kernel(self):
            return original.forward(self, *args, **kwargs)
        return quick(self, *args, **kwargs)

    return Attention(forward, live, name, faster)


def has_hub_kernel(module: nn.Module) -> bool:
    """Whether the user has chosen other code for its functions, with the ``kernels`` library."""
    return any("forward" in vars(f) for f in vars(module).get("_kernel_funcs", {}).values())


def _function(value: Any) -> Any:
    """The function itself, which that library hides in a module if it is installed."""
    if isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name"):
        return inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    return value


def _rotary_names(forward: Any) -> list[str]:
    inner = inspect.unwrap(forward)
    if type(inner) is not FunctionType:
        return []
    names, scope = inner.__code__.co_names, inner.__globals__
    return [n for n in names if recognition.rotary_helpers(_function(scope.get(n))) is not None]


def _rotary(live: dict[str, Any], name: str, step: Step) -> Function | None:
    known, function = live[name], _function(live[name])
    helpers = (recognition.rotary_helpers(function) or {}).items()
    theirs = function.__globals__.items()
    if not (dtypes := recognition.rotary_dtypes(step, function)):
        return None

    def rotary(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 4 and not kwargs and live[name] is known and helpers <= theirs:
            q, k, cos, sin = args
            if is_plain(q, k, cos, sin) and q.dtype in dtypes:
                q, k = step(q, cos, sin), step(k, cos, sin)
                if q is not None and k is not None:
                    return q, k
        return live[name](*args, **kwargs)

    return rotary
