"""Calls to a kernel for any dtype and size, and the same as ``torch.library`` operators.

A traced graph holds the operators, so no plugin has to be traceable. An operator is given a kernel
as its tensors and its descriptor. Saved programs hold the schemas, which call that ``layout``.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import permutations
from typing import Any

import torch
from torch import Tensor

from .. import trial
from ..errors import InputError, describe, warn
from ..integrations.pytorch import is_autocasting
from ..interface import QuantLinear
from ..weight import QuantWeight
from .descriptors import restore, spec_of, tensors_of

_is_exporting = getattr(torch.compiler, "is_exporting", lambda: True)  # torch 2.6 cannot tell


def dense_matmul(x: Tensor, weight: QuantWeight) -> Tensor:
    """``x @ W.T`` in plain torch, for the calls that a layer's own kernel cannot take."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    parts = [wide @ block.dequantize().to(wide.dtype).T for _, block in weight.blocks()]
    return torch.cat(parts, dim=1).to(x.dtype)


def dense_gradient(grad: Tensor, weight: QuantWeight) -> Tensor:
    """``grad @ W`` in plain torch, a block of rows at a time."""
    wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
    total = wide.new_zeros(grad.shape[0], weight.in_features)
    for rows, block in weight.blocks():
        total.addmm_(wide[:, rows], block.dequantize().to(wide.dtype))
    return total.to(grad.dtype)


def matmul(kernel: QuantLinear, x: Tensor) -> Tensor:
    """``kernel.matmul`` for a contiguous [m, in] of any float dtype, where m may be 0."""
    spec = kernel.spec
    if not x.shape[0]:
        return x.new_empty(0, spec.out_features)
    if _takes(kernel, x.dtype):
        return kernel.matmul(x)
    if torch.float64 not in (x.dtype, spec.dtype):
        if spec.dtype is torch.float32:
            return kernel.matmul(x.float()).to(x.dtype)
        warn(
            f"The backend {kernel.name!r} takes only this model's {spec.dtype}, so plain torch "
            f"multiplies {x.dtype} inputs, slowly. Convert the model with .to({x.dtype}), or "
            f"autocast to {spec.dtype}."
        )
    elif not x.is_cpu:
        warn(
            f"The backend {kernel.name!r} has no float64 kernel, so plain torch multiplies, slowly."
        )
    return dense_matmul(x, kernel.unpack())


def input_gradient(kernel: QuantLinear, grad: Tensor) -> Tensor:
    """``grad @ W`` for [m, out] of any float dtype, by the kernel itself if it can."""
    found = None
    if grad.shape[0] and _takes(kernel, grad.dtype):
        try:
            with _no_autocast(grad):
                found = kernel.input_gradient(grad.contiguous())
        except Exception as error:
            _report(kernel, error, "in a backward pass")
    has_none = type(kernel).input_gradient is QuantLinear.input_gradient
    if has_none and not grad.is_cpu and kernel.name != "reference":  # which has warned already
        warn(
            f"The backend {kernel.name!r} has no backward pass, so plain torch computes gradients, "
            "slowly. For training, use a backend that has one, such as 'triton'."
        )
    return dense_gradient(grad, kernel.unpack()) if found is None else found


def _takes(kernel: QuantLinear, dtype: torch.dtype) -> bool:
    own = kernel.spec.dtype
    return dtype is own or (kernel.mixed_dtypes and torch.float64 not in (dtype, own))


def _no_autocast(x: Tensor) -> AbstractContextManager[object]:
    if is_autocasting(x.device):
        return torch.autocast(x.device.type, enabled=False)
    return nullcontext()


def _report(kernel: QuantLinear, error: Exception, where: str) -> None:
    """Warn that ``kernel`` failed in a call that has no layer to move to another backend."""
    if trial.is_out_of_memory(error):
        raise error
    warn(
        f"The backend {kernel.name!r} failed {where} ({describe(error)}), so plain torch answers, "
        "slowly. Apply another backend, and compile again if the model is compiled.",
        stacklevel=3,
    )


def lookup(kernel: QuantLinear, index: Tensor) -> Tensor:
    """``kernel.rows`` for a 1-D index that has not been checked."""
    spec = kernel.spec
    if not index.shape[0]:
        return torch.empty(0, spec.in_features, dtype=torch.float32, device=spec.device)
    # Reading the bounds would stall a GPU on every token; there, indexing asserts as it does in
    # nn.Embedding, provided that a negative id cannot wrap around: so it loses its sign bit.
    if not index.is_cpu:
        return kernel.rows(index.long() & (1 << 63) - 1)
    low, high = (int(bound) for bound in index.aminmax())
    if low < 0 or high >= spec.out_features:
        raise IdError(
            f"The id {low if low < 0 else high} is outside an embedding of {spec.out_features} "
            "rows. Check that the tokenizer belongs to this model."
        )
    return kernel.rows(index.long().contiguous())


class IdError(InputError, IndexError):
    """An id lies outside an embedding."""


def in_graph(name: str, kernel: Any, x: Tensor) -> Tensor:
    """Call the operator ``name``, or its twin that CUDA graphs leave out if ``kernel`` needs it."""
    # Autograd's Python would be a quarter of a compiled step. Only torch.compile may go without
    # it: it alone traces again when gradients are wanted.
    compiled = torch.compiler.is_dynamo_compiling() and not _is_exporting()
    if name == "matmul" and compiled and not torch.is_grad_enabled():
        name = "matmul_no_grad"
    if kernel.spec.device.type == "cuda" and not kernel.capturable:
        name += _UNCAPTURED
    y: Tensor = getattr(torch.ops.qbackends, name)(x, tensors_of(kernel), kernel.descriptor_for_ops)
    return y


def _matmul(x: Tensor, tensors: list[Tensor], descriptor: str) -> Tensor:
    kernel = restore(descriptor, tensors)
    try:
        with _no_autocast(x):
            return matmul(kernel, x.contiguous()).contiguous()
    except Exception as error:
        _report(kernel, error, "in a compiled graph")
    return dense_matmul(x, kernel.unpack())


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, tensors, ctx.descriptor = inputs
    ctx.save_for_backward(*tensors)


def _backward(transposed: str, ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    tensors = list(ctx.saved_tensors)
    result = getattr(torch.ops.qbackends, transposed)(grad, tensors, ctx.descriptor)
    return result, [None] * len(tensors), None


def _fake_matmul(x: Tensor, tensors: list[Tensor], descriptor: str) -> Tensor:
    return x.new_empty(x.shape[0], spec_of(descriptor).out_features)


_OPERATORS = {
    "matmul": (_matmul, _fake_matmul),
    "matmul_no_grad": (_matmul, _fake_matmul),
    "input_gradient": (
        lambda x, tensors, d: input_gradient(restore(d, tensors), x).contiguous(),
        lambda x, _, d: x.new_empty(x.shape[0], spec_of(d).in_features),
    ),
    "rows": (
        lambda x, tensors, d: lookup(restore(d, tensors), x).contiguous(),
        lambda x, _, d: x.new_empty(x.shape[0], spec_of(d).in_features, dtype=torch.float),
    ),
}
_UNCAPTURED = "_uncaptured"
_UNSAFE = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()

_library = torch.library.Library("qbackends", "DEF")
for _suffix, _tags in (("", ()), (_UNCAPTURED, _UNSAFE)):
    for _name, (_real, _fake) in _OPERATORS.items():
        _name += _suffix
        _library.define(f"{_name}(Tensor x, Tensor[] tensors, str layout) -> Tensor", tags=_tags)
        _library.impl(_name, _real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"qbackends::{_name}", _fake, lib=_library)
    # x @ W.T and grad @ W are each other's gradients.
    for _name, _transposed in permutations(("matmul", "input_gradient")):
        torch.library.register_autograd(
            f"qbackends::{_name}{_suffix}",
            partial(_backward, _transposed + _suffix),
            setup_context=_remember,
            lib=_library,
        )
