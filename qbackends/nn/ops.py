"""A kernel's products as ``torch.library`` operators, so that no plugin need be traceable.

An operator takes a kernel as its tensors and a *layout*, a string that says the rest. Nothing in
it points at a live object, so an exported program runs in any process that has the plugin.
"""

from __future__ import annotations

import ast
import warnings
from collections.abc import Sequence
from dataclasses import astuple
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .. import registry, trial
from ..errors import BackendError, InputError, QuantWarning, describe
from ..interface import LayerSpec, QuantLinear
from ..scheme import Scheme
from ..weight import QuantWeight

_MODULE_ATTRIBUTES = {*vars(torch.nn.Module()), "spec"}
_uninstalled: WeakValueDictionary[int, type[QuantLinear]] = WeakValueDictionary()


def dense_matmul(x: Tensor, weight: QuantWeight) -> Tensor:
    """``x @ W.T`` in plain torch, for the calls that a layer's own kernel cannot take."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    parts = [wide @ block.dequantize().to(wide.dtype).T for _, block in weight.blocks()]
    return torch.cat(parts, dim=1).to(x.dtype)


def input_gradient(grad: Tensor, weight: QuantWeight) -> Tensor:
    """``grad @ W``, a block of rows at a time."""
    wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
    total = wide.new_zeros(grad.shape[0], weight.in_features)
    for rows, block in weight.blocks():
        total.addmm_(wide[:, rows], block.dequantize().to(wide.dtype))
    return total.to(grad.dtype)


def product(kernel: QuantLinear, x: Tensor) -> Tensor:
    """``kernel.matmul`` for a contiguous [m, in] of any float dtype, where m may be 0."""
    spec = kernel.spec
    if not x.shape[0]:
        return x.new_empty(0, spec.out_features)
    if x.dtype is spec.dtype:
        return kernel.matmul(x)
    if torch.float64 not in (x.dtype, spec.dtype):
        if kernel.mixed_dtypes:
            return kernel.matmul(x)
        if spec.dtype is torch.float32:
            return kernel.matmul(x.float()).to(x.dtype)
    return dense_matmul(x, kernel.unpack())


def lookup(kernel: QuantLinear, index: Tensor) -> Tensor:
    """``kernel.rows`` for a 1-D index that has not been checked."""
    spec = kernel.spec
    if not index.shape[0]:
        return torch.empty(0, spec.in_features, dtype=torch.float32, device=spec.device)
    # Reading the bounds would stall a GPU on every token; there, indexing asserts as it does in
    # nn.Embedding, provided that a negative id cannot wrap round.
    if not index.is_cpu:
        return kernel.rows(index.long().where(index >= 0, spec.out_features))
    low, high = (int(bound) for bound in index.aminmax())
    if low < 0 or high >= spec.out_features:
        raise IdError(
            f"The id {low if low < 0 else high} is outside an embedding of {spec.out_features} "
            "rows. Check that the tokenizer belongs to this model."
        )
    return kernel.rows(index.long().contiguous())


class IdError(InputError, IndexError):
    """An id lies outside an embedding."""


def layout_of(kernel: QuantLinear) -> str:
    """All of ``kernel`` but its buffers, and but any attribute that is not a Python literal."""
    spec, backend = kernel.spec, type(kernel)
    label: str | int = registry.label(backend)
    installed = registry.discover().backends.get(backend.name)
    if installed is not backend and "_label" not in vars(backend):
        label = id(backend)
        _uninstalled[label] = backend
    layer = (spec.in_features, spec.out_features, str(spec.device), str(spec.dtype)[6:])
    buffers = {name: tensor is not None for name, tensor in kernel._buffers.items()}
    plain = {
        name: value
        for name, value in vars(kernel).items()
        if name not in _MODULE_ATTRIBUTES and _is_literal(value)
    }
    return repr((label, astuple(spec.scheme), layer, buffers, plain))


def tensors_of(kernel: QuantLinear) -> list[Tensor]:
    """The tensors that go with ``layout_of(kernel)``."""
    return [tensor for tensor in kernel._buffers.values() if tensor is not None]


def restore(layout: str, tensors: Sequence[Tensor]) -> QuantLinear:
    """A kernel round the given tensors, without packing or copying them."""
    backend, attributes, buffers = _parse(layout)
    kernel = object.__new__(backend)
    supply = iter(tensors)
    found = {name: next(supply) if present else None for name, present in buffers.items()}
    vars(kernel).update(attributes, _buffers=found)
    return kernel


def _is_literal(value: object) -> bool:
    if type(value) in (tuple, list):
        return all(_is_literal(item) for item in value)  # type: ignore[attr-defined]
    return value is None or (type(value) in (bool, int, float, str) and repr(value) != "inf")


@cache
def _parse(layout: str) -> tuple[type[QuantLinear], dict[str, Any], dict[str, bool]]:
    label, scheme, (inputs, outputs, device, dtype), buffers, plain = ast.literal_eval(layout)
    backend = registry.find(label) if isinstance(label, str) else _uninstalled.get(label)
    if backend is None:
        raise BackendError("This program was traced with a backend that is not installed.")
    spec = LayerSpec(Scheme(*scheme), inputs, outputs, torch.device(device), getattr(torch, dtype))
    attributes = {**vars(torch.nn.Module()), **plain, "spec": spec}
    attributes["_non_persistent_buffers_set"] = set(buffers)
    return backend, attributes, buffers


def _matmul(x: Tensor, tensors: list[Tensor], layout: str) -> Tensor:
    kernel = restore(layout, tensors)
    try:
        if torch._C._is_any_autocast_enabled():
            with torch.autocast(x.device.type, enabled=False):
                return product(kernel, x.contiguous()).contiguous()
        return product(kernel, x.contiguous()).contiguous()
    except Exception as error:
        if trial.is_out_of_memory(error):
            raise
        y = dense_matmul(x, kernel.unpack())
        warnings.warn(
            f"The backend {kernel.name!r} failed in a compiled graph ({describe(error)}), so plain "
            "torch answers, slowly. Apply another backend and compile again.",
            QuantWarning,
            stacklevel=2,
        )
        return y


def _spec(layout: str) -> LayerSpec:
    spec: LayerSpec = _parse(layout)[1]["spec"]
    return spec


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, tensors, ctx.layout = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    tensors = list(ctx.saved_tensors)
    result = torch.ops.qbackends.input_gradient(grad, tensors, ctx.layout)
    return result, [None] * len(tensors), None


_library = torch.library.Library("qbackends", "DEF")
for _name, _real, _fake in (
    ("matmul", _matmul, lambda x, _, layout: x.new_empty(x.shape[0], _spec(layout).out_features)),
    (
        "input_gradient",
        lambda x, tensors, layout: input_gradient(x, restore(layout, tensors).unpack()),
        lambda x, _, layout: x.new_empty(x.shape[0], _spec(layout).in_features),
    ),
    (
        "rows",
        lambda x, tensors, layout: lookup(restore(layout, tensors), x).contiguous(),
        lambda x, _, layout: x.new_empty(x.shape[0], _spec(layout).in_features, dtype=torch.float),
    ),
):
    _library.define(f"{_name}(Tensor x, Tensor[] tensors, str layout) -> Tensor")
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qbackends::{_name}", _fake, lib=_library)
torch.library.register_autograd(
    "qbackends::matmul", _backward, setup_context=_remember, lib=_library
)
