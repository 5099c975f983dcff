"""Take a kernel apart into its tensors and a *descriptor*, a string that says the rest.

A kernel whose other attributes are plain data gets a descriptor that works in any process that
has the plugin. Any other gets a random key to the live object, valid only in this process.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache, reduce
from typing import Any
from uuid import uuid4
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .. import registry
from ..errors import BackendError
from ..interface import LayerSpec, QuantLinear

VERSION = 1
_LIVE_PREFIX = "live:"
_MODULE_ATTRIBUTES = set(vars(torch.nn.Module()))
_live: WeakValueDictionary[str, QuantLinear] = WeakValueDictionary()


def descriptor_of(kernel: QuantLinear) -> str:
    """A string that describes all of ``kernel`` but its buffers."""
    label = registry.label(type(kernel))
    if registry.is_installed(type(kernel)) and not _owns_native(kernel):
        buffers = {name: tensor is not None for name, tensor in kernel._buffers.items()}
        plain = {k: v for k, v in vars(kernel).items() if k not in _MODULE_ATTRIBUTES}
        with suppress(TypeError):
            return json.dumps([VERSION, label, buffers, _encode(plain)])
    key = _LIVE_PREFIX + uuid4().hex
    _live[key] = kernel
    return key


def _owns_native(kernel: QuantLinear) -> bool:
    """A handle may look like a plain integer, and a copy of its owner would free it."""
    return type(kernel).native_bytes is not QuantLinear.native_bytes or hasattr(kernel, "__del__")


def is_portable(descriptor: str) -> bool:
    """Whether ``descriptor`` means anything to another process."""
    return not descriptor.startswith(_LIVE_PREFIX)


def tensors_of(kernel: QuantLinear) -> list[Tensor]:
    """The tensors that go with ``descriptor_of(kernel)``."""
    return [tensor for tensor in kernel._buffers.values() if tensor is not None]


def spec_of(descriptor: str) -> LayerSpec:
    return _template(descriptor).spec


def restore(descriptor: str, tensors: Sequence[Tensor]) -> QuantLinear:
    """A kernel around the given tensors, without packing or copying them."""
    template, supply = _template(descriptor), iter(tensors)
    if not is_portable(descriptor) and _owns_native(template):
        return template
    kernel = object.__new__(type(template))
    buffers = {k: None if t is None else next(supply) for k, t in template._buffers.items()}
    vars(kernel).update(vars(template), _buffers=buffers)
    return kernel


def _template(descriptor: str) -> QuantLinear:
    kernel = _parse(descriptor) if is_portable(descriptor) else _live.get(descriptor)
    if kernel is None:
        raise BackendError(
            "This program was traced with a kernel that no longer exists, and that is not an "
            "installed plugin made of tensors and plain data. Trace the model again."
        )
    return kernel


@cache
def _parse(descriptor: str) -> QuantLinear:
    version, label, buffers, plain = json.loads(descriptor)
    if version != VERSION:
        raise BackendError(f"This program has format version {version}. Upgrade qbackends.")
    kernel = object.__new__(registry.find(label))
    torch.nn.Module.__init__(kernel)
    vars(kernel).update(_decode(plain))
    vars(kernel)["_buffers"] = {name: ... if present else None for name, present in buffers.items()}
    kernel._non_persistent_buffers_set = set(buffers)
    return kernel


def _encode(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in (tuple, list):
        return [kind.__name__, [_encode(item) for item in value]]
    if kind is dict:
        return ["dict", [[_encode(key), _encode(item)] for key, item in value.items()]]
    if kind is bytes:
        return ["bytes", value.hex()]
    if kind in (torch.dtype, torch.device):
        return [kind.__name__, str(value).removeprefix("torch.")]
    if is_dataclass(kind) and "<" not in kind.__qualname__:
        return [f"{kind.__module__}:{kind.__qualname__}", _encode(vars(value))]
    raise TypeError(f"{kind.__name__} is not plain data")


def _decode(item: Any) -> Any:
    if not isinstance(item, list):
        return item
    kind, body = item
    match kind:
        case "tuple" | "list":
            return (tuple if kind == "tuple" else list)(map(_decode, body))
        case "dict":
            return {_decode(key): _decode(value) for key, value in body}
        case "bytes":
            return bytes.fromhex(body)
        case "device":
            return torch.device(body)
        case "dtype" if isinstance(dtype := getattr(torch, body), torch.dtype):
            return dtype
    # A descriptor may come from a file, so it imports nothing and calls no constructor.
    module, _, name = kind.partition(":")
    cls: Any = reduce(
        lambda o, part: getattr(o, part, None), name.split("."), sys.modules.get(module)
    )
    if not (isinstance(cls, type) and is_dataclass(cls)):
        raise BackendError(f"This program needs {kind}, which its plugin lacks. Export it again.")
    value = object.__new__(cls)
    vars(value).update(_decode(body))
    return value
