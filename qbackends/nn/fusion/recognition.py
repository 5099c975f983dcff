"""Tell an RMS norm or a rotary embedding by what its code does, whatever it is called.

Code qualifies if it has no branch, names only a few torch operations, and gives the very bits of a
backend's step on random inputs of several shapes. Using that step then changes no result.
"""

from __future__ import annotations

import dis
from collections.abc import Callable, Iterator
from functools import cache
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

Step = Callable[..., Tensor | None]
_NORM_NAMES = {"torch", "dtype", "to", "type_as", "float", "float32", "pow", "mean", "rsqrt"}
_ROTARY_NAMES = {"torch", "shape", "unsqueeze", "cat"}
_DTYPES = (torch.float32, torch.bfloat16)
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_WRITES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "DELETE_")


def epsilon_name(forward: Any) -> str | None:
    """The one attribute besides ``weight`` that ``forward`` reads, if it looks like an RMS norm."""
    if not _is_straight(forward, 2):
        return None
    others = set(forward.__code__.co_names) - _NORM_NAMES
    return min(others - {"weight"}) if len(others) == 2 and "weight" in others else None


def rotary_helpers(function: Any) -> dict[str, FunctionType] | None:
    """The global functions that ``function`` calls, if it looks like a rotary embedding."""
    if not _is_straight(function, 4):
        return None
    names = set(function.__code__.co_names) - _ROTARY_NAMES
    helpers = {name: function.__globals__.get(name) for name in names}
    pure = (
        _is_straight(h, 1) and {*h.__code__.co_names} <= _ROTARY_NAMES for h in helpers.values()
    )
    return helpers if all(pure) else None


def norm_dtypes(step: Step, forward: Any, epsilon: str) -> set[torch.dtype]:
    """The dtypes in which a backend's ``rms_norm`` equals ``forward``."""

    def trials(draw: Callable[..., Tensor]) -> Iterator[tuple[Any, Any]]:
        for *shape, eps in ((9, 64, 1e-6), (2, 3, 2, 100, 0.5), (4, 5, 576, 1e-5), (9, 5000, 1e-3)):
            x, weight = draw(*shape), draw(shape[-1])
            result = step(x.clone(), weight, eps)
            yield result, forward(SimpleNamespace(weight=weight, **{epsilon: eps}), x)
            yield result, step(x, weight, eps)  # so `forward` left its input alone

    return _proven(trials)


def rotary_dtypes(step: Step, function: Any) -> set[torch.dtype]:
    """The dtypes in which a backend's ``rotate`` equals ``function`` on both queries and keys."""

    def trials(draw: Callable[..., Tensor]) -> Iterator[tuple[Any, Any]]:
        for batch, tables, length, width in ((1, 1, 1, 64), (2, 2, 5, 10), (3, 1, 4, 256)):
            q, k = (draw(batch, length, heads, width).transpose(1, 2) for heads in (6, 2))
            cos, sin = draw(tables, length, width), draw(tables, length, width)
            results = step(q, cos, sin), step(k, cos, sin)
            expected = function(q, k, cos, sin)
            yield from zip(results, expected if type(expected) is tuple else (), strict=True)
            yield from zip(results, (step(q, cos, sin), step(k, cos, sin)), strict=True)

    return _proven(trials)


def _proven(trials: Callable[..., Iterator[tuple[Any, Any]]]) -> set[torch.dtype]:
    def passes(dtype: torch.dtype) -> bool:
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=dtype, device="cpu")

        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                return all(a.dtype == b.dtype and torch.equal(a, b) for a, b in trials(draw))
        except Exception:  # the backend passed, or the code is something else
            return False

    return set(filter(passes, _DTYPES))


def _is_straight(function: Any, arguments: int) -> bool:
    """Whether this is a function of so many arguments, with no branch, closure or side effect."""
    return type(function) is FunctionType and _straight_arguments(function) == arguments


@cache
def _straight_arguments(function: FunctionType) -> int | None:
    code = function.__code__
    steps = dis.get_instructions(code)
    if code.co_freevars or any(i.opcode in _JUMPS or i.opname.startswith(_WRITES) for i in steps):
        return None
    return code.co_argcount - len(function.__defaults__ or ())
