"""Turn a module into a float one in place, so that every reference to it stays valid."""

from __future__ import annotations

from types import MethodType
from typing import Any, TypeVar

from torch import Tensor, nn

from ..integrations.accelerate import HOOK_ATTRIBUTES
from ..process import complete

M = TypeVar("M", bound=nn.Module)


def rebuilt(module: nn.Module, cls: type[M], weights: dict[str, Tensor], without: set[str]) -> M:
    """A new ``cls`` with ``weights`` and ``module``'s attributes, less those in ``without``."""
    twin = object.__new__(cls)
    fields = {k: v for k, v in vars(module).items() if k not in {*without, *HOOK_ATTRIBUTES}}
    for table in ("_parameters", "_buffers", "_modules"):
        fields[table] = {k: v for k, v in fields[table].items() if k not in without}
    fields["_parameters"] = weights | fields["_parameters"]
    fields["_non_persistent_buffers_set"] = module._non_persistent_buffers_set - without
    vars(twin).update(fields)
    return twin


def parameters(tensors: dict[str, Any]) -> dict[str, Any]:
    """Each tensor as a new parameter. None stays None."""
    return {k: v if v is None else nn.Parameter(v.detach()) for k, v in tensors.items()}


def reduced(twin: nn.Module) -> tuple[Any, ...]:
    """The result of ``__reduce_ex__`` that makes ``copy`` or ``pickle`` copy ``twin``."""
    return object.__new__, (type(twin),), vars(twin)


def become(twins: dict[nn.Module, nn.Module]) -> None:
    """Give each key of ``twins`` the class and state of its value. accelerate's hook stays."""
    for module, twin in twins.items():
        for name in vars(module).keys() & HOOK_ATTRIBUTES:
            wrapper = vars(module)[name]
            is_own = getattr(wrapper, "__func__", None) is type(module).forward
            vars(twin)[name] = MethodType(type(twin).forward, module) if is_own else wrapper

    def swap() -> None:
        for module, twin in twins.items():
            object.__setattr__(module, "__dict__", vars(twin))
            object.__setattr__(module, "__class__", type(twin))

    complete(swap)
