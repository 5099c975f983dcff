"""Take over the layers that another library has already quantized, without rounding them again."""

from __future__ import annotations

from collections import Counter

import torch
from torch import nn

from ..errors import UsageError
from ..integrations.foreign_layers import is_foreign, read
from ..interface import LayerSpec
from .plan import Target, find_heads, module_names


def refuse_foreign(model: nn.Module, refusal: str) -> None:
    """Raise if ``model`` has a layer that must be adopted before its values can be read."""
    for name, module in model.named_modules():
        if is_foreign(module):
            raise UsageError(
                f"{refusal}: another library has quantized the layer {name!r}. "
                "Call qbackends.apply(model) first, which takes it over with no loss."
            )


def targets(model: nn.Module) -> list[Target]:
    """Each foreign layer with its weight, which is read now so that a refusal changes nothing.

    The weights wait on the CPU, since an accelerator may not have room for the model twice.
    """
    modules = module_names(model)
    foreign = {module: names for module, names in modules.items() if is_foreign(module)}
    if not foreign:
        return []
    sizes: Counter[torch.dtype] = Counter()
    for module in modules.keys() - foreign.keys():
        for parameter in module.parameters(recurse=False):
            sizes[parameter.dtype] += parameter.numel() * parameter.is_floating_point()
    dtype = next((dtype for dtype, size in sizes.most_common() if size), torch.float32)
    found, outputs = [], find_heads(modules)
    for module, names in foreign.items():
        weight = read(module, names[0])
        shape = (weight.in_features, weight.out_features)
        spec = LayerSpec(weight.scheme, *shape, weight.device, dtype)
        found.append(Target(names, module, spec, module in outputs, weight=weight.to("cpu")))
    return found
