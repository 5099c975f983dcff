"""Give modules a fused subclass of their own class, and take it away again."""

from __future__ import annotations

import os
from copy import deepcopy
from functools import cache, update_wrapper
from typing import Any

from torch import nn

from ...interface import QuantLinear
from ..derived import Derived
from . import blocks, steps
from .recognition import Step

_NO_STEPS = (QuantLinear.rms_norm, QuantLinear.rotate)


class Fused(Derived):
    """Mixed into a module's class. A copy stays fused; a pickle holds the module's own class."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "_origin" in vars(cls):  # so that `inspect` finds the module and source of the original
            for name in ("__module__", "__firstlineno__"):
                if name in vars(cls._origin[1]):
                    setattr(cls, name, getattr(cls._origin[1], name))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = dict(super().__reduce_ex__(protocol)[2])
        state.pop(blocks.PLANS, None)
        return object.__new__, (self._origin[1],), state

    def __deepcopy__(self, memo: dict[int, Any]) -> Fused:
        twin = memo[id(self)] = object.__new__(type(self))
        state = {
            k: v for k, v in vars(self).items() if k not in ("_compiled_call_impl", blocks.PLANS)
        }
        vars(twin).update(deepcopy(state, memo))
        return twin


class _Stepped(Fused):
    """A norm or an attention module. It has a ``_fused_as`` if a step has passed its trial."""

    _steps: tuple[Step, Step]
    _fused_as: steps.Norm | steps.Attention

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "_origin" in vars(cls):
            original, (rms_norm, rotate) = cls._origin[1], cls._steps
            if found := steps.norm(original, rms_norm) or steps.attention(original, rotate):
                cls._fused_as = found
                cls.forward = update_wrapper(found.forward, original.forward)


class _Block(Fused):
    """A decoder block."""

    def __init_subclass__(cls) -> None:
        if "_origin" in vars(cls):
            original = cls._origin[1]
            cls.forward = update_wrapper(blocks.forward_for(original), original.forward)
        super().__init_subclass__()  # last, since transformers adds gradient checkpointing there


def fuse(model: nn.Module) -> None:
    """Fuse with the steps of the model's best backend that has any.

    If none has, or QBACKENDS_FUSE is 0, give each module its own class back.
    """
    kernels = {type(module) for module in model.modules() if isinstance(module, QuantLinear)}
    offers = ((k.rms_norm, k.rotate) for k in sorted(kernels, key=lambda k: (-k.priority, k.name)))
    offer = next((offer for offer in offers if offer != _NO_STEPS), None)
    for module in model.modules():
        if isinstance(module, _Block) and _is_wrapped(module):
            continue
        if isinstance(module, Fused) and "_origin" in vars(type(module)):
            module.__class__ = module._origin[1]  # type: ignore[assignment]
            vars(module).pop(blocks.PLANS, None)
    if offer is None or os.environ.get("QBACKENDS_FUSE") == "0":
        return
    # Other libraries derive classes too, with no forward of their own, and later undo that.
    modules = [
        module
        for module in model.modules()
        if module is not model and not isinstance(module, Derived)
        if "forward" in vars(type(module))
    ]
    for module in modules:
        if steps.is_candidate(type(module).forward):
            fused = _mixin(offer).combined_with(type(module))
            if "_fused_as" in vars(fused):
                module.__class__ = fused
    if any(k.fused_matmuls is not QuantLinear.fused_matmuls for k in kernels):
        for module in modules:
            if not (isinstance(module, Derived) or _is_wrapped(module)) and blocks.is_candidate(
                module
            ):
                module.__class__ = _Block.combined_with(type(module))


def _is_wrapped(block: nn.Module) -> bool:
    """Then it keeps its class: the wrapper holds that class's ``forward``, which would no longer
    checkpoint for gradients."""
    return "forward" in vars(block)


@cache
def _mixin(offer: tuple[Step, Step]) -> type[Fused]:
    return type("Fused", (_Stepped,), {"_steps": offer})
