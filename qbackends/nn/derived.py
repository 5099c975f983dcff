"""Modules that keep the class, and so the methods, of the module that they replace."""

from __future__ import annotations

from copy import copy
from functools import cache
from typing import Any, TypeVar

from torch import nn

from ..integrations.accelerate import HOOK_ATTRIBUTES

D = TypeVar("D", bound="Derived")


class Derived(nn.Module):
    """The base of mix-ins whose instances also have the class of the module they replace."""

    _origin: tuple[type[Derived], type[nn.Module]]

    @classmethod
    def derive(cls: type[D], module: nn.Module, without: set[str]) -> D:
        """A twin of ``module`` that lacks some parameters. It shares the rest, and the hooks."""
        twin: D = _blank(cls, type(module))
        vars(twin).update(vars(module))
        twin._parameters = {k: v for k, v in module._parameters.items() if k not in without}
        twin._modules, twin._buffers = copy(module._modules), copy(module._buffers)
        for wrapper in HOOK_ATTRIBUTES:
            vars(twin).pop(wrapper, None)
        return twin

    @classmethod
    def combined_with(cls, original: type[nn.Module]) -> Any:
        """The class that derives from both this one and ``original``."""
        return type(_blank(cls, original))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, self._origin, self.__getstate__()  # type: ignore[no-untyped-call]


@cache
def _combined(mixin: type, original: type) -> type:
    bases = (mixin,) if issubclass(mixin, original) else (mixin, original)
    return type(original.__name__, bases, {"_origin": (mixin, original), "__module__": __name__})


def _blank(mixin: type, original: type) -> Any:
    """An empty instance of both classes. Pickles name this function, so it must stay here."""
    return object.__new__(_combined(mixin, original))
