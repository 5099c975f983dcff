"""Quantize values that were written to a layer's ``.weight``, without losing the write."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..errors import QuantWarning, WeightError
from ..integrations import peft
from ..methods import rtn
from ..scheme import Scheme
from ..weight import QuantWeight
from .joined import concatenate

_WIDER = (Scheme(8, 32, symmetric=False), Scheme(8))
_EXACT = 1e-3
"""A relative error under this is what storing the values in float16 would cost."""
# No warning names a layer, so that Python shows each once for a whole model.
_REMEDY = "To change weights or merge an adapter exactly, call qbackends.dequantize(model) first."
_ADAPTER_START = (
    " If an adapter such as PiSSA wrote them as it started, the untrained model has lost that "
    "much: add the adapter to the float model, then call qbackends.apply."
)


def requantize(
    old: QuantWeight, values: Tensor, dtype: torch.dtype, what: str, runs: Callable[[Scheme], bool]
) -> QuantWeight:
    """``values`` in ``old``'s scheme, or in 8 bits if that scheme would swallow the change.

    A change smaller than a step of the grid, such as a merged LoRA adapter, mostly rounds back to
    the old codes. ``runs`` says whether the layer's backends take a scheme.
    """
    values = _checked(old, values, what)
    rows = _changed_rows(old, values, dtype)
    if not len(rows):
        return old
    wanted = values[rows]
    change = _distance(old.select(rows), wanted, dtype)
    new = _with_rows(old, values, rows)
    error = _distance(new.select(rows), wanted)
    if error <= change / 4:
        if error > _EXACT * (size := float(wanted.double().norm())):
            warnings.warn(
                f"Values written to a quantized weight were rounded to {old.scheme}, which adds an "
                f"error of about {float(f'{100 * error / size:.1g}'):g}% of their size. {_REMEDY}"
                + (_ADAPTER_START if peft.is_caller() else ""),
                QuantWarning,
                stacklevel=2,
            )
        return new
    wider = next((scheme for scheme in _WIDER if runs(scheme)), old.scheme)
    if wider != old.scheme:
        candidate = _rounded(values, wider, old.perm)
        if (smaller := _distance(candidate.select(rows), wanted)) < error:
            new, error = candidate, smaller
    outcome = "" if new.scheme == old.scheme else f" Such layers now use {new.scheme}."
    if error > change / 2:
        outcome += " The rounding error is still over half of the change, so much of it is lost."
    warnings.warn(
        f"A change to a quantized weight was too small for {old.scheme} to hold.{outcome} "
        + _REMEDY,
        QuantWarning,
        stacklevel=2,
    )
    return new


def reloaded(old: QuantWeight, values: Tensor, dtype: torch.dtype, what: str) -> QuantWeight:
    """Float weights from a state dict, rounded in ``old``'s scheme as ``apply`` would."""
    return resized(old, _checked(old, values, what), dtype, what)


def resized(old: QuantWeight, values: Tensor, dtype: torch.dtype, what: str) -> QuantWeight:
    """A table with any number of rows. Those that ``old`` holds already are not rounded again."""
    rtn.check_float(values, f"The new weight of {what}")
    values = values.detach().to(old.device)
    return _with_rows(old, values, _changed_rows(old, values, dtype))


def _checked(old: QuantWeight, values: Tensor, what: str) -> Tensor:
    shape = [old.out_features, old.in_features]
    if not isinstance(values, Tensor) or list(values.shape) != shape:
        given = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise WeightError(
            f"The weight of {what} is quantized as {shape}, and cannot become {given}. "
            "Call qbackends.dequantize on the layer first."
        )
    rtn.check_float(values, f"The new weight of {what}")
    return values.detach().to(old.device).clone()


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
        return _rounded(values, old.scheme, old.perm)
    source = torch.arange(len(values), device=old.device)
    source[rows] = old.out_features + torch.arange(len(rows), device=old.device)
    both = concatenate([old, _rounded(values[rows], old.scheme, old.perm)] if len(rows) else [old])
    assert both is not None
    return both.select(source)


def _rounded(values: Tensor, scheme: Scheme, perm: Tensor | None) -> QuantWeight:
    """The column order stays, so that a call that is under way never pairs it with other codes."""
    return replace(rtn.quantize(values if perm is None else values[:, perm], scheme), perm=perm)


def _distance(weight: QuantWeight, values: Tensor, dtype: torch.dtype = torch.float32) -> float:
    """The Frobenius distance from ``values`` to the weight, as it reads in ``dtype``."""
    norms = [
        (block.dequantize().to(dtype).double() - values[rows]).norm()
        for rows, block in weight.blocks()
    ]
    return float(torch.stack(norms).norm())
