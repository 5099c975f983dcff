"""Tell a transformers model that it is quantized, so that it never saves its weights as floats."""

from __future__ import annotations

import os
from functools import partial

from torch import nn

from ..integrations import pretrained as hf
from ..nn import state
from ..nn.embedding import Embedding
from ..nn.experts import Experts
from ..nn.joined import Joined
from ..nn.linear import Linear
from ..nn.scaled import Scaled
from .count import num_parameters

METHOD = "qbackends"
"""Our ``quant_method`` in a config."""
ORIGIN = "_qbackends_origin"
"""The attribute that holds the absolute path of the folder that a model was read from."""

_IS_PART = "_qbackends_is_part"


def is_quantized(model: nn.Module) -> bool:
    """Whether ``model`` has any of our modules, and so a state dict that only we can read."""
    ours = Linear | Embedding | Experts | Joined | Scaled
    return any(isinstance(module, ours) for module in model.modules())


def mark(model: nn.Module, owns_config: bool) -> None:
    """Make ``save_pretrained`` write our format, for each quantized transformers model inside.

    ``owns_config`` says that no other model can share the config, so it is labelled in place.
    """
    for module, is_outer in hf.pretrained(model):
        if not is_quantized(module):
            continue
        hf.disable_conversions(module)  # they would cut and join packed tensors
        hf.declare_ties(module, _quantized_tables(module))
        # A quantizer has no say in this count, which evaluation and logging tools record.
        module.num_parameters = partial(num_parameters, module._modules, module._parameters)
        if not is_outer:
            vars(module)[_IS_PART] = True
            continue
        config = module.config
        if os.path.isdir(config.name_or_path):
            vars(module).setdefault(ORIGIN, os.path.abspath(config.name_or_path))
        if not owns_config and getattr(config, "quantization_config", None) is None:
            hf.use_config_view(model, config)
        layers = (m.head if isinstance(m, Embedding) else m for m in module.modules())
        version = state.version_for(m.scheme for m in layers if isinstance(m, Linear))
        module.config.quantization_config = {"quant_method": METHOD, "version": version}
        theirs = getattr(vars(module).get("hf_quantizer"), "quantization_config", None)
        if getattr(theirs, "quant_method", None) != METHOD:
            hf.forget_quantizer(module)


def unmark(model: nn.Module) -> None:
    """Undo ``mark``, and what ``from_pretrained`` adds, for models that are float again."""
    modules = list(hf.pretrained(model))
    if any(is_outer and _IS_PART in vars(module) for module, is_outer in modules):
        return  # its config is that of a larger model, which may still be quantized
    for module, _ in modules:
        vars(module).pop(_IS_PART, None)
        vars(module).pop("num_parameters", None)
        hf.restore_ties(module)
        hf.enable_conversions(module)
        label = getattr(module.config, "quantization_config", None)
        if label is None or dict(label).get("quant_method") == METHOD:
            hf.forget_quantizer(module)
            hf.unlabel_config(model, module.config)


def _quantized_tables(model: nn.Module) -> set[str]:
    """The names that the weights of quantized embeddings have in the float model."""
    return {
        f"{name.removesuffix('.base_layer')}.weight"
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Embedding)
    }
