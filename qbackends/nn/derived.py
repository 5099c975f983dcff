"""Modules that keep the class, and so the methods, of the module that they replace."""

from __future__ import annotations

from functools import cache
from typing import Any, TypeVar

from torch import nn

from .to_float import rebuilt

D = TypeVar("D", bound="Derived")


class Derived(nn.Module):
    """The base of mix-ins whose instances also have the class of the module they replace."""

    _origin: tuple[type[Derived], type[nn.Module]]

    @classmethod
    def derive(cls: type[D], module: nn.Module, without: set[str]) -> D:
        """A shallow copy of ``module`` with this mix-in, less the parameters in ``without``."""
        dropped = without & module._parameters.keys()
        twin: D = rebuilt(module, cls.combined_with(type(module)), {}, dropped)
        return twin

    @classmethod
    def combined_with(cls: type, original: type) -> Any:
        """The class that derives from both this one and ``original``."""
        return _combined(cls, original)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, self._origin, self.__getstate__()  # type: ignore[no-untyped-call]


@cache
def _combined(mixin: type, original: type) -> type:
    bases = (mixin,) if issubclass(mixin, original) else (mixin, original)
    return type(original.__name__, bases, {"_origin": (mixin, original), "__module__": __name__})


def _blank(mixin: type, original: type) -> Any:
    """An empty instance of both classes. Pickles name this function, so it must stay here."""
    return object.__new__(_combined(mixin, original))
