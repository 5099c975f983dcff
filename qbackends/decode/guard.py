"""Notice hooks, patches and edits, which a decoder would skip over."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from itertools import chain
from operator import is_
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from ..integrations import decoding as hf

_LIBRARIES = ("torch.", "transformers.", "qbackends.", "kernels.")
"""transformers has ``kernels`` wrap its layers, whether or not any kernel is put in."""


class Declined(Exception):
    """A model or a call is left to the model's own code. The message says why."""


def check_untouched(module: nn.Module, name: str, is_kernel: bool = False) -> None:
    """Decline a module that has a hook, or whose code someone has replaced."""
    if hf.has_hooks(module):
        raise Declined(f"{name} has a hook")
    methods = ("matmul", "shortcut") if is_kernel else ("forward",)
    if not vars(module).keys().isdisjoint(methods) or not (
        is_kernel or is_original(type(module).forward)
    ):
        raise Declined(f"{name} has been patched, wrapped or offloaded")


def check_functions(kind: type) -> None:
    """Decline a class if a function in its file, such as ``rotate_half``, has been replaced."""
    for name, value in vars(sys.modules[kind.__module__]).items():
        if name in hf.MODELING_FUNCTIONS and not is_original(value):
            raise Declined(f"{kind.__module__}.{name} has been patched")


def is_original(function: Any) -> bool:
    """Whether a function, and each one that it wraps, was defined by torch, transformers or us."""
    if not isinstance(function, FunctionType):
        return type(function).__module__.startswith(_LIBRARIES)
    inner = getattr(function, "__wrapped__", None)
    is_theirs = str(function.__globals__.get("__name__")).startswith(_LIBRARIES)
    return is_theirs and (inner is None or is_original(inner))


class Snapshot:
    """Everything that a spec was read from, in a form that is quick to compare."""

    def __init__(self, roots: Iterable[nn.Module], config: Any, home: str) -> None:
        """``home`` is the module of transformers that defines the model."""
        self.modules = [module for root in roots for module in root.modules()]
        self.classes = list(set(map(type, self.modules)))
        self.dicts = [found for module in self.modules for found in hf.dicts_of(module)]
        self.dicts.append(vars(sys.modules[home]))
        self.tensors = [
            tensor
            for module in self.modules
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
            if type(tensor) in (Tensor, nn.Parameter)
        ]
        self.config, self.settings = config, _settings(vars(config))
        self.objects, self.addresses = self._objects(), self._addresses()

    def _objects(self) -> list[Any]:
        values = chain.from_iterable(map(dict.values, self.dicts))
        code = [getattr(kind, name, None) for kind in self.classes for name in _METHODS]
        return [*values, *map(type, self.modules), *code, *hf.global_objects()]

    def _addresses(self) -> list[Any]:
        return [*map(Tensor.data_ptr, self.tensors), *map(Tensor.stride, self.tensors)]

    def is_current(self, config: Any) -> bool:
        now = self._objects()
        return (
            len(now) == len(self.objects)
            and all(map(is_, now, self.objects))
            and self._addresses() == self.addresses
            and config is self.config
            and _settings(vars(config)) == self.settings
        )


_METHODS = ("forward", "matmul")


def _settings(value: Any) -> Any:
    """A copy of what JSON could hold. A decoder reads nothing else from a config."""
    if isinstance(value, dict):
        return {key: _settings(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_settings, value))
    return value if value is None or isinstance(value, str | int | float) else id(value)
