"""``dequantize``: give a model plain torch modules again."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import nn

from ..decode.attach import attach
from ..errors import UsageError, warn
from ..integrations import peft
from ..integrations.pytorch import is_dtensor
from ..nn import float_layers, lazy, sharded, ties, to_float
from ..nn.embedding import Embedding
from ..nn.experts import Experts
from ..nn.joined import Joined
from ..nn.linear import Linear
from ..nn.offload import Offloaded
from ..nn.scaled import Scaled
from ..process import complete
from ..progress import track
from ..selection import layer_name
from . import adopt
from .mark import unmark
from .plan import note_float

M = TypeVar("M", bound=nn.Module)

WAS_QUANTIZED = "_qbackends_was_quantized"
"""The attribute of a dequantized layer that keeps ``save`` from overwriting its float source."""


def dequantize(model: M) -> M:
    """Turn each quantized module of ``model`` into a float one, in place, and return the model.

    The floats are the quantized values, in the model's dtype. Weights that were tied are one
    parameter again. ``model`` may be any part of a model, down to one layer, or a PEFT model, whose
    adapter can then be merged with no loss. An interruption leaves it usable, and a second call
    finishes the work.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"dequantize takes a torch.nn.Module, not a {type(model).__name__}.")
    modules = dict(model.named_modules())
    adopt.refuse_foreign(model, "Cannot dequantize")
    if any(isinstance(module, Linear) for module in modules.values()):
        _check_resident(modules)
    trainable, waiting = is_trainable(model), []
    with torch.inference_mode(False), torch.no_grad():
        # Children come first, so that only one stack of experts is ever held twice.
        for name in track(list(reversed(modules)), "Dequantizing", "module"):
            module = modules.pop(name)
            if isinstance(module, Linear | Embedding):
                dequantize_layer(module if isinstance(module, Linear) else module.head, trainable)
            elif isinstance(module, Experts | Joined) and not _join(module, trainable):
                waiting.append(name)
            elif "base_layer" in module._modules and float_layers.is_conv1d(module.base_layer):
                peft.set_transposed(module, True)
            waiting += [f"{name}.{child}".lstrip(".") for child in _fold_scales(module)]
    complete(lambda: _finish(model, is_plain=not waiting))
    if waiting:
        warn(
            f"Every weight is float, but {waiting[0]!r} cannot take its original form while its "
            "layers have an adapter. Call qbackends.dequantize again after merge_and_unload()."
        )
    return model


def is_trainable(model: nn.Module) -> bool:
    """Whether new float weights should train: not under an adapter, nor in a frozen model."""
    grads = [parameter.requires_grad for parameter in model.parameters()]
    return not any(map(peft.is_wrapper, model.modules())) and (any(grads) or not grads)


def dequantize_layer(layer: Linear, trainable: bool) -> None:
    """Make ``layer`` float, together with every module that shares its weight."""
    layers = ties.layers(layer)
    sharers = [module for each in layers for module in (each, *ties.embeddings(each))]
    weight = layer._parameter().requires_grad_(trainable)
    twins = {module: module._as_float(weight) for module in sharers}
    for each in layers:
        lazy.release(each, each._snapshot())
        vars(twins[each])[WAS_QUANTIZED] = True
    to_float.become(twins)


def _join(module: Any, trainable: bool) -> bool:
    """Put experts, or the parts of a layer, together again, unless an adapter is among them."""
    if any(map(peft.is_wrapper, module.modules())):
        return False
    twin = module._as_float()
    for name in twin._parameters.keys() - module._parameters.keys():
        if (parameter := twin._parameters[name]) is not None:
            parameter.requires_grad_(trainable)
    to_float.become({module: twin})
    return True


def _fold_scales(parent: nn.Module) -> list[str]:
    """Move AWQ's activation scales into the next layer. Returns the children that remain."""
    left = []
    for name, child in list(parent.named_children()):
        if isinstance(child, Scaled):
            if (reader := child.reader(parent)) is None:
                left.append(name)
                continue
            layer: Any = parent.get_submodule(reader)
            weight = nn.Parameter(child.fold(layer, layer.weight), layer.weight.requires_grad)
            folded = to_float.rebuilt(layer, type(layer), {"weight": weight}, {"weight"})
            to_float.become({layer: folded, child: child.act})
    return left


def _finish(model: nn.Module, is_plain: bool) -> None:
    attach(model)
    for module in model.modules():
        note_float(module, None)
    if is_plain:
        unmark(model)


def _check_resident(modules: dict[str, Any]) -> None:
    for name, module in modules.items():
        kernel = module.kernel if isinstance(module, Linear) else None
        if isinstance(module, sharded.Sharded) or any(map(is_dtensor, module._parameters.values())):
            state = "sharded"
        elif isinstance(kernel, Offloaded):
            state = "offloaded"
        elif kernel is not None and kernel.spec.device.type == "meta":
            state = "on the meta device"
        else:
            continue
        raise UsageError(
            f"Cannot dequantize, since {layer_name(name)} is {state}. Open the model with "
            "qbackends.load and dequantize that, or write a float checkpoint a layer at a "
            "time with `qbackends convert IN OUT --format float`."
        )
