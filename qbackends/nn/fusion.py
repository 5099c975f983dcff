"""Run the small operations between the linear layers as single steps of a backend.

While decoding, an RMS norm or a rotary embedding is a dozen torch calls on a few numbers each, and
together they take a fifth of the time. The module keeps its name, children, hooks and state, and
its own code serves every call that torch must see.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from copy import deepcopy
from functools import cache, update_wrapper
from types import CellType, FunctionType
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from ..interface import QuantLinear
from . import recognition
from .derived import Derived
from .eager import is_plain
from .recognition import Step

Function = Callable[..., Any]
_NO_STEPS = (QuantLinear.rms_norm, QuantLinear.rotate)


class Fused(Derived):
    """Mixed into a module's class. A copy stays fused; a pickle holds the module's own class."""

    _steps: tuple[Step, Step]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "_origin" in vars(cls):
            original, (rms_norm, rotate) = cls._origin[1], cls._steps
            if (forward := _norm(original, rms_norm) or _attention(original, rotate)) is not None:
                cls.forward = update_wrapper(forward, original.forward)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return object.__new__, (self._origin[1],), super().__reduce_ex__(protocol)[2]

    def __deepcopy__(self, memo: dict[int, Any]) -> Fused:
        twin = memo[id(self)] = object.__new__(type(self))
        state = {key: value for key, value in vars(self).items() if key != "_compiled_call_impl"}
        vars(twin).update(deepcopy(state, memo))
        return twin


def fuse(model: nn.Module) -> None:
    """Fuse with the steps of the model's best backend that has any.

    If none has, or QBACKENDS_FUSE is 0, give each module its own class back.
    """
    kernels = {type(module) for module in model.modules() if isinstance(module, QuantLinear)}
    offers = ((k.rms_norm, k.rotate) for k in sorted(kernels, key=lambda k: (-k.priority, k.name)))
    steps = next((offer for offer in offers if offer != _NO_STEPS), None)
    for module in model.modules():
        if isinstance(module, Fused) and "_origin" in vars(type(module)):
            module.__class__ = module._origin[1]  # type: ignore[assignment]
    if steps is None or os.environ.get("QBACKENDS_FUSE") == "0":
        return
    for module in model.modules():
        kind = type(module)
        # Other libraries derive classes too, with no forward of their own, and later undo that.
        forward = vars(kind).get("forward")
        if module is model or isinstance(module, Derived) or forward is None:
            continue
        if recognition.epsilon_name(forward) or _rotary_names(forward):
            fused = _mixin(steps).combined_with(kind)
            if "forward" in vars(fused):
                module.__class__ = fused


@cache
def _mixin(steps: tuple[Step, Step]) -> type[Fused]:
    return type("Fused", (Fused,), {"_steps": steps})


def _norm(original: Any, step: Step) -> Function | None:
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

    return forward


def _attention(original: Any, step: Step) -> Function | None:
    """The class's own code, in which the name of its rotary function finds a faster one."""
    known = original.forward
    for name in _rotary_names(known):
        live = inspect.unwrap(known).__globals__
        faster = _rotary(live, name, step)
        if faster is not None and (quick := _rebound(known, _Scope(live, {name: faster}))):
            break
    else:
        return None

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or original.forward is not known or _has_hub_kernel(self):
            return original.forward(self, *args, **kwargs)
        return quick(self, *args, **kwargs)

    return forward


def _has_hub_kernel(module: nn.Module) -> bool:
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


class _Scope(dict[str, Any]):
    """Globals that override some names and look up the rest afresh, so later patches apply."""

    def __init__(self, live: dict[str, Any], own: dict[str, Any]) -> None:
        super().__init__({k: v for k, v in live.items() if k.startswith("__")}, **own)
        self.live = live

    def __missing__(self, name: str) -> Any:
        return self.live[name]


def _rebound(function: Any, scope: _Scope) -> Function | None:
    """A copy of ``function``, decorators and all, with other globals. None if there can be none."""
    if type(function) is not FunctionType:
        return None
    cells, inner = function.__closure__ or (), getattr(function, "__wrapped__", None)
    if inner is not None:
        holder, copy = CellType(inner), _rebound(inner, scope)
        if copy is None or holder not in cells:
            return None
        cells = tuple(CellType(copy) if cell == holder else cell for cell in cells)
    names = scope if inner is None else function.__globals__
    # The interpreter keeps its notes on globals in the code object, so that is copied too.
    twin = FunctionType(function.__code__.replace(), names, None, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
