"""Quantize values that were written to a layer's ``.weight``, without losing the write."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..errors import QuantWarning, WeightError
from ..methods import rtn
from ..scheme import Scheme
from ..weight import QuantWeight

_WIDER = (Scheme(8, 32, symmetric=False), Scheme(8))


def requantize(
    old: QuantWeight, values: Tensor, dtype: torch.dtype, what: str, runs: Callable[[Scheme], bool]
) -> QuantWeight:
    """``values`` in ``old``'s scheme, or in 8 bits if that scheme would swallow the change.

    A change smaller than a step of the grid, such as a merged LoRA adapter, mostly rounds back to
    the old codes. ``runs`` says whether the layer's backends take a scheme.
    """
    values = _checked(old, values, what)
    change = _distance(old, values, dtype)
    if change == 0:
        return old
    new = _rounded(values, old.scheme, old.perm)
    if _distance(new, values) <= change / 4:
        return new
    wider = next((scheme for scheme in _WIDER if runs(scheme)), old.scheme)
    if wider != old.scheme:
        candidate = _rounded(values, wider, None)
        if _distance(candidate, values) < _distance(new, values):
            new = candidate
    # The text names no layer, so that Python shows it once for a whole model.
    outcome = "" if new.scheme == old.scheme else f" Such layers now use {new.scheme}."
    if _distance(new, values) > change / 2:
        outcome += " The rounding error is still over half of the change, so much of it is lost."
    warnings.warn(
        f"A change to a quantized weight was too small for {old.scheme} to hold.{outcome} To keep "
        "an adapter exactly, leave it unmerged, or merge it into the float model first.",
        QuantWarning,
        stacklevel=2,
    )
    return new


def reloaded(old: QuantWeight, values: Tensor, what: str) -> QuantWeight:
    """Float weights from a state dict, rounded in ``old``'s scheme as ``apply`` would."""
    values = _checked(old, values, what)
    return old if _distance(old, values) == 0 else _rounded(values, old.scheme, old.perm)


def _checked(old: QuantWeight, values: Tensor, what: str) -> Tensor:
    shape = [old.out_features, old.in_features]
    if not isinstance(values, Tensor) or list(values.shape) != shape:
        given = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise WeightError(
            f"The weight of {what} is quantized as {shape}, and cannot become {given}. "
            "Resize or replace a layer before qbackends.apply."
        )
    rtn.check_float(values, f"The new weight of {what}")
    return values.detach().to(old.device).clone()


def _rounded(values: Tensor, scheme: Scheme, perm: Tensor | None) -> QuantWeight:
    return replace(rtn.quantize(values if perm is None else values[:, perm], scheme), perm=perm)


def _distance(weight: QuantWeight, values: Tensor, dtype: torch.dtype = torch.float32) -> float:
    """The Frobenius distance from ``values`` to the weight, as it reads in ``dtype``."""
    norms = [
        (block.dequantize().to(dtype).double() - values[rows]).norm()
        for rows, block in weight.blocks()
    ]
    return float(torch.stack(norms).norm())
