"""Copies of a function that see other globals. The function itself is never changed."""

from __future__ import annotations

from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

Function = Callable[..., Any]


class Scope(dict[str, Any]):
    """Globals that hold ``own``, and ``find`` every other name afresh."""

    def __init__(self, live: dict[str, Any], own: dict[str, Any], find: Function) -> None:
        super().__init__({k: v for k, v in live.items() if k.startswith("__")}, **own)
        self.find = find

    def __missing__(self, name: str) -> Any:
        return self.find(name)


def rebound(function: Any, scope: Scope) -> Function | None:
    """A copy of ``function``, decorators and all, with other globals. None if there can be none."""
    if type(function) is not FunctionType:
        return None
    cells, inner = function.__closure__ or (), getattr(function, "__wrapped__", None)
    if inner is not None:
        holder, copy = CellType(inner), rebound(inner, scope)
        if copy is None or holder not in cells:
            return None
        cells = tuple(CellType(copy) if cell == holder else cell for cell in cells)
    names = scope if inner is None else function.__globals__
    # The interpreter keeps its notes on globals in the code object, so that is copied too.
    twin = FunctionType(function.__code__.replace(), names, None, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
