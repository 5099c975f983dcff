"""Which of our files vLLM refuses on a CUDA card. The rules are from the source of vLLM 0.35."""

from __future__ import annotations

from collections.abc import Mapping

from torch import nn

from ..formats import groups
from ..nn import float_layers
from ..nn.experts import Experts, is_experts
from ..nn.linear import Linear
from ..scheme import Scheme

_MARLIN_GROUPS = (None, 32, 64, 128)
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
"""Layers that vLLM runs as one, and so in one scheme."""


def objection(model: nn.Module, layers: Mapping[str, Linear], layout: str) -> str | None:
    """Why vLLM would refuse ``layers`` in the format ``layout``, which holds them; or None."""
    if layout == "float":
        return None
    if layout == "bitsandbytes":
        return "it needs a plugin for this format"
    if layout not in ("gptq", "awq", "compressed-tensors"):
        return "it does not read this format"
    if layout != "gptq":
        for name, module in model.named_modules():
            if is_experts(module):
                return f"it would take the float experts '{name}' for quantized ones"
    if layout == "compressed-tensors":
        return _unlike_parts(model)
    widths = [layer.in_features for layer in layers.values() if layer.scheme.group_size is None]
    scheme = groups.common_scheme({layer.scheme for layer in layers.values()}, widths)
    if layout == "awq":
        is_whole = (scheme.group_size or 32) % 32 == 0
        return None if is_whole else f"its AWQ groups are multiples of 32, and this is {scheme}"
    return _gptq(scheme, layers)


def _gptq(scheme: Scheme, layers: Mapping[str, Linear]) -> str | None:
    if scheme.bits not in (4, 8) or not scheme.symmetric:
        return f"it reads GPTQ in symmetric 4 or 8 bits only, and this is {scheme}"
    if scheme.group_size not in _MARLIN_GROUPS:
        return f"it reads GPTQ in groups of 32, 64, 128 or a row, and this is {scheme}"
    for name, layer in layers.items() if scheme.group_size else ():
        if layer.perm is not None:
            return f"it does not run act-order, which '{name}' has"
        if layer.in_features % (scheme.group_size or 1):
            return f"it needs whole groups, and {scheme} does not divide the inputs of '{name}'"
    return None


def _unlike_parts(model: nn.Module) -> str | None:
    for name, module in model.named_modules():
        children = dict(module.named_modules() if isinstance(module, Experts) else module._modules)
        sets = [tuple(children)] if isinstance(module, Experts) else _FUSED
        for parts in sets:
            kinds = {
                str(child.scheme) if isinstance(child, Linear) else "float": part
                for part in parts
                if (child := children.get(part)) is not None and float_layers.is_linear(child)
            }
            if len(kinds) > 1:
                found = " and ".join(f"'{part}' is {kind}" for kind, part in kinds.items())
                return f"it runs the layers of '{name}' as one, in one scheme, but {found}"
    return None
