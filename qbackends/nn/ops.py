"""A kernel's products as ``torch.library`` operators, so that no plugin need be traceable.

An operator takes a kernel apart, as ``layouts`` describes.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from .. import trial
from ..errors import InputError, QuantWarning, describe
from ..interface import QuantLinear
from ..weight import QuantWeight
from .layouts import restore, spec_of

_is_exporting = getattr(torch.compiler, "is_exporting", lambda: True)  # torch 2.6 cannot tell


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


def for_graph(x: Tensor) -> Any:
    """The operator that multiplies ``x``. Autograd's Python would be a quarter of a compiled step.

    Only ``torch.compile`` may leave it out: it alone traces again when gradients are wanted.
    """
    compiled = torch.compiler.is_dynamo_compiling() and not _is_exporting()
    if compiled and not torch.is_grad_enabled():
        return torch.ops.qbackends.matmul_no_grad
    return torch.ops.qbackends.matmul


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


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, tensors, ctx.layout = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    tensors = list(ctx.saved_tensors)
    result = torch.ops.qbackends.input_gradient(grad, tensors, ctx.layout)
    return result, [None] * len(tensors), None


def _fake_matmul(x: Tensor, tensors: list[Tensor], layout: str) -> Tensor:
    return x.new_empty(x.shape[0], spec_of(layout).out_features)


_library = torch.library.Library("qbackends", "DEF")
for _name, _real, _fake in (
    ("matmul", _matmul, _fake_matmul),
    ("matmul_no_grad", _matmul, _fake_matmul),
    (
        "input_gradient",
        lambda x, tensors, layout: input_gradient(x, restore(layout, tensors).unpack()),
        lambda x, _, layout: x.new_empty(x.shape[0], spec_of(layout).in_features),
    ),
    (
        "rows",
        lambda x, tensors, layout: lookup(restore(layout, tensors), x).contiguous(),
        lambda x, _, layout: x.new_empty(
            x.shape[0], spec_of(layout).in_features, dtype=torch.float
        ),
    ),
):
    _library.define(f"{_name}(Tensor x, Tensor[] tensors, str layout) -> Tensor")
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qbackends::{_name}", _fake, lib=_library)
torch.library.register_autograd(
    "qbackends::matmul", _backward, setup_context=_remember, lib=_library
)
