"""The one step that would most improve a model, as a report suggests it."""

from __future__ import annotations

import math

from torch import nn

from ..integrations.foreign_layers import is_foreign
from ..model.plan import find_heads, float_reason, module_names, own_tables
from ..nn import float_layers
from ..nn.linear import Linear
from ..nn.offload import Offloaded
from ..nn.sharded import Sharded
from .text import FEW

_LARGE = 0.1  # the share of a model's memory at which one float matrix is worth a suggestion
_MEASURE = "qbackends.evaluate(model, data, float_model)"


def next_step(model: nn.Module, nbytes: int) -> str | None:
    """A sentence with a call to make, or None if ``model`` has nothing that can be quantized."""
    modules = module_names(model)
    layers = [module for module in modules if isinstance(module, Linear)]
    heads = find_heads(modules)
    if any(map(is_foreign, modules)):
        return "qbackends.apply(model) adopts the layers that another library has quantized."
    if not layers:
        if any(_is_waiting(module) and not float_reason(module) for module in modules):
            return "qbackends.apply(model) quantizes it to int8."
        return None
    if any(layer.backend == "reference" and not layer._selector.named for layer in layers):
        return (
            "Some layers run on the slow reference backend. The command `qbackends doctor` says "
            "what the faster ones lack."
        )
    if any(isinstance(m, Sharded) for m in modules) or any(
        isinstance(layer.kernel, Offloaded) for layer in layers
    ):
        return f"{_MEASURE} measures what quantization has cost."  # `nbytes` is only a part of it
    tables = [sharing[0] for sharing in own_tables(modules) if not float_reason(sharing[0])]
    for option, floats in (("head", filter(_is_waiting, heads)), ("embedding", tables)):
        if (share := sum(m.weight.nbytes for m in floats) / max(nbytes, 1)) >= _LARGE:  # type: ignore[misc]
            return (
                f"The float {option} takes {share:.0%} of the memory. "
                f'qbackends.apply(model, {option}="int8") quantizes it.'
            )
    schemes = {layer.scheme for layer in layers if layer not in heads}
    if not schemes or len(schemes) > FEW:  # the widths have been chosen by layer already
        return f"{_MEASURE} measures what quantization has cost."
    if all(scheme.bits == 8 for scheme in schemes):
        goal, size = "a smaller model", '"5 bits"'
    else:
        goal = "better quality at this size"
        size = f'"{math.ceil(nbytes / 1e6)}MB"' if nbytes >= 1e7 else str(nbytes)
    return f"For {goal}, call qbackends.apply(float_model, size={size}, calibration=data)."


def _is_waiting(module: nn.Module) -> bool:
    """Whether ``module`` is a float layer that ``apply`` could quantize."""
    is_float = float_layers.is_linear(module) and not isinstance(module, Linear)
    return is_float and not float_layers.obstacle(module)
