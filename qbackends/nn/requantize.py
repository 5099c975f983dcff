"""Quantize values that are written to a layer's ``.weight``, so that the write takes effect."""

from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..errors import BackendError, WeightError, warn
from ..integrations import peft
from ..methods import rtn
from ..scheme import Scheme
from ..selection import layer_name
from ..weight import QuantWeight
from . import lazy, ties
from .slicing import concatenate

_WIDER = (Scheme(8, 32, symmetric=False), Scheme(8))
_EXACT = 1e-3
"""A relative error under this is what storing the values in float16 would cost."""
# No warning names a layer, so that Python shows each once for a whole model.
_REMEDY = "To change weights or merge an adapter exactly, call qbackends.dequantize(model) first."
_ADAPTER_START = (
    " If an adapter such as PiSSA wrote them as it started, the untrained model has lost that "
    "much: add the adapter to the float model, then call qbackends.apply."
)


def assign(layer: Any, values: Tensor) -> None:
    """Do ``layer.weight = values``. As in torch, whatever shared the old weight keeps it."""
    source: Any = lazy.owner_of(values)
    if source in ties.layers(layer):
        return
    before = layer._snapshot()
    if (new := _requantized(layer, values)) is not None:
        layer._place(new, layer.spec.dtype)
    lazy.release(layer, before)
    ties.untie(layer, before)
    if source is not None and source._is_snapshot:
        for embedding in ties.embeddings(source):
            ties.attach(embedding, layer)
    elif source is not None:
        ties.share([layer, source])
    elif isinstance(values, nn.Parameter) and values.requires_grad:
        warn(
            "A trainable parameter was assigned to a quantized layer, which took its values "
            "and will not follow it as it changes. To train it, or to tie the layer to it, "
            "call qbackends.dequantize on the layer first.",
            stacklevel=3,
        )


def write(layer: Any, values: Tensor) -> None:
    """Write ``values`` into the weight itself, which changes every module that shares it."""
    new: QuantWeight | None
    shape = values.shape if isinstance(values, Tensor) else ()
    if layer._tied and shape[1:] == (layer.in_features,) and shape[0] != layer.out_features:
        # This is how resize_token_embeddings gives a tied table its new rows.
        rtn.check_float(values, f"The new weight of {layer_name(layer._name)}")
        new = rounded(layer, values.detach().to(layer.spec.device))
    elif (new := _requantized(layer, values)) is None:
        return
    for each in ties.layers(layer):
        each._place(new.to(each.spec.device), each.spec.dtype)
        for embedding in ties.embeddings(each):
            embedding.num_embeddings = new.out_features


def _requantized(layer: Any, values: Tensor) -> QuantWeight | None:
    """The weight that holds ``values``, or None if the present one does."""
    source: Any = lazy.owner_of(values)
    if source is not None and values.shape == layer.weight.shape and _runs(layer, source.scheme):
        return cast(QuantWeight, source.unpack().to(layer.spec.device))
    old, values = layer.unpack(), checked(layer, values)
    if not len(rows := _changed_rows(old, values, layer.spec.dtype)):
        return None
    new = _round_change(layer, old, values, rows)
    if layer._rewritten:
        warn(
            "A quantized weight has been changed again. Each change rounds it anew, so undoing "
            "one, as unmerge_adapter does, does not restore it. Load the model again for that."
        )
    layer._rewritten = True
    return new


def _runs(layer: Any, scheme: Scheme) -> bool:
    """Whether one of the layer's backends would take it in ``scheme``."""
    try:
        layer._selector.choose(replace(layer.spec, scheme=scheme))
    except BackendError:
        return False
    return True


def _round_change(layer: Any, old: QuantWeight, values: Tensor, rows: Tensor) -> QuantWeight:
    """``values`` in ``old``'s scheme, or in 8 bits if that would lose the change to ``rows``.

    A change smaller than a step of the grid, such as a merged LoRA adapter, mostly rounds back to
    the old codes.
    """
    wanted = values[rows]
    change = _distance(old.select(rows), wanted, layer.spec.dtype)
    new = _with_rows(old, values, rows)
    error = _distance(new.select(rows), wanted)
    if error <= change / 4:
        if error > _EXACT * (size := float(wanted.double().norm())):
            warn(
                f"Values written to a quantized weight were rounded to {old.scheme}, which adds an "
                f"error of about {float(f'{100 * error / size:.1g}'):g}% of their size. {_REMEDY}"
                + (_ADAPTER_START if peft.is_caller() else "")
            )
        return new
    wider = next((scheme for scheme in _WIDER if _runs(layer, scheme)), old.scheme)
    if wider != old.scheme:
        candidate = _quantize(values, wider, old.perm)
        if (smaller := _distance(candidate.select(rows), wanted)) < error:
            new, error = candidate, smaller
    outcome = "" if new.scheme == old.scheme else f" Such layers now use {new.scheme}."
    if error > change / 2:
        outcome += " The rounding error is still over half of the change, so much of it is lost."
    warn(
        f"A change to a quantized weight was too small for {old.scheme} to hold.{outcome} "
        + _REMEDY
    )
    return new


def rounded(layer: Any, values: Tensor) -> QuantWeight:
    """Any number of rows in the layer's scheme. Those that it holds already keep their codes."""
    old = layer.unpack()
    return _with_rows(old, values, _changed_rows(old, values, layer.spec.dtype))


def checked(layer: Any, values: Tensor) -> Tensor:
    """A copy of ``values`` on the layer's device, or WeightError if they cannot be its weight."""
    shape, what = [layer.out_features, layer.in_features], layer_name(layer._name)
    if not isinstance(values, Tensor) or list(values.shape) != shape:
        given = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise WeightError(
            f"The weight of {what} is quantized as {shape}, and cannot become {given}. "
            "Call qbackends.dequantize on the layer first."
        )
    rtn.check_float(values, f"The new weight of {what}")
    return values.detach().to(layer.spec.device).clone()


def _changed_rows(old: QuantWeight, values: Tensor, dtype: torch.dtype) -> Tensor:
    """The rows of ``values`` that are new, or differ from the weight as it reads in ``dtype``."""
    changed = values.new_ones(len(values), dtype=torch.bool)
    for rows, block in old.select(slice(len(values))).blocks():
        exact = block.dequantize()
        changed[rows] = (exact != values[rows]).any(1) & (exact.to(dtype) != values[rows]).any(1)
    return changed.nonzero().flatten()


def _with_rows(old: QuantWeight, values: Tensor, rows: Tensor) -> QuantWeight:
    """``values``, with ``rows`` rounded and every other row taken from ``old``."""
    if len(rows) == len(values):
        return _quantize(values, old.scheme, old.perm)
    source = torch.arange(len(values), device=old.device)
    source[rows] = old.out_features + torch.arange(len(rows), device=old.device)
    both = concatenate([old, _quantize(values[rows], old.scheme, old.perm)] if len(rows) else [old])
    assert both is not None
    return both.select(source)


def _quantize(values: Tensor, scheme: Scheme, perm: Tensor | None) -> QuantWeight:
    """``values`` rounded in the old column order, which a call in progress may have read."""
    return replace(rtn.quantize(values if perm is None else values[:, perm], scheme), perm=perm)


def _distance(weight: QuantWeight, values: Tensor, dtype: torch.dtype = torch.float32) -> float:
    """The Frobenius distance from ``values`` to the weight, as it reads in ``dtype``."""
    norms = [
        (block.dequantize().to(dtype).double() - values[rows]).norm()
        for rows, block in weight.blocks()
    ]
    return float(torch.stack(norms).norm())
