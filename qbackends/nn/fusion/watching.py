"""What a plan rests on: the attributes that were read while it was made."""

from __future__ import annotations

from itertools import repeat
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

from .rebinding import Function

MISSING = object()
_CALL = nn.Module._wrapped_call_impl


class Untraceable(BaseException):
    """Not an ``Exception``, so that the traced code does not catch it."""


def require(condition: object) -> None:
    if not condition:
        raise Untraceable


def _keys(fields: dict[str, Any], name: str, _: object) -> tuple[Any, ...]:
    return tuple(fields[name])


class Watch:
    """What was read, and whether it still has those values. Checking it must be quick."""

    def __init__(self) -> None:
        self._seen: set[tuple[int, str]] = set()
        self._reads: dict[Function, tuple[list[Any], list[str], list[Any]]] = {}

    def read(self, owner: object, name: str, get: Function = getattr) -> Any:
        value = get(owner, name, MISSING)
        if (id(owner), name) not in self._seen:
            self._seen.add((id(owner), name))
            owners, names, values = self._reads.setdefault(get, ([], [], []))
            owners.append(owner)
            names.append(name)
            values.append(dict(value) if isinstance(value, dict) else value)
        return value

    def field(self, owner: object, name: str) -> Any:
        """An instance's own attribute, which is several times as quick to check."""
        return self.read(vars(owner), name, dict.get)

    def holds(self) -> bool:
        try:
            for get, (owners, names, values) in self._reads.items():
                if [*map(get, owners, names, repeat(MISSING))] != values:
                    return False
        except RuntimeError:  # a tensor was replaced, and == on tensors is no bool
            return False
        return True

    def bypass(self, module: nn.Module) -> Any:
        """The ``forward`` of its class, provided that calling ``module`` runs nothing else."""
        for hooks in ("_forward_hooks", "_forward_pre_hooks"):
            for owner, name in ((torch_module, f"_global{hooks}"), (module, hooks)):
                # Only their keys are kept, so that a hook is freed once it is removed.
                require(not self.read(vars(owner), name, _keys if vars(owner)[name] else dict.get))
        require(self.field(module, "_compiled_call_impl") in (None, MISSING))
        require(self.field(module, "forward") is MISSING)
        kind = self.read(module, "__class__")
        require(self.read(kind, "__call__") is _CALL)
        return self.read(kind, "forward")
