"""Tell a transformers model that it is quantized, so that it never saves its weights as floats."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import nn

from ..integrations import peft
from ..nn import state
from ..nn.embedding import Embedding
from ..nn.experts import Experts
from ..nn.joined import Joined
from ..nn.linear import Linear
from ..nn.scaled import Scaled

METHOD = "qbackends"
ORIGIN = "_qbackends_origin"
"""The attribute that holds the absolute path of the folder that a model was read from."""

_IS_PART = "_qbackends_is_part"
_LEFT_BY_QUANTIZERS = (
    *("hf_quantizer", "is_quantized", "quantization_method"),
    *("is_loaded_in_8bit", "is_loaded_in_4bit", "is_8bit_serializable", "is_4bit_serializable"),
)


def pretrained(model: nn.Module) -> Iterator[tuple[Any, bool]]:
    """Each transformers model inside ``model``, and whether it is inside no other."""
    if (modeling := sys.modules.get("transformers.modeling_utils")) is None:
        return
    outer: list[str] = []
    for name, module in model.named_modules():
        if isinstance(module, modeling.PreTrainedModel):
            if is_outer := not name.startswith(tuple(outer)):
                outer.append(f"{name}." if name else "")
            yield module, is_outer


def is_quantized(model: nn.Module) -> bool:
    """Whether ``model`` has any of our modules, and so a state dict that only we can read."""
    ours = Linear | Embedding | Experts | Joined | Scaled
    return any(isinstance(module, ours) for module in model.modules())


def mark(model: nn.Module, owns_config: bool) -> None:
    """Make ``save_pretrained`` write our format, for each quantized transformers model inside.

    ``owns_config`` says that the caller made the config, so that no other model can have it.
    """
    for module, is_outer in pretrained(model):
        if not is_quantized(module):
            continue
        # Conversions back to a family's stored layout would cut and join packed tensors.
        module._weight_conversions = []
        _declare_ties(module)
        if not is_outer:
            vars(module)[_IS_PART] = True
            continue
        config = module.config
        if os.path.isdir(config.name_or_path):
            vars(module).setdefault(ORIGIN, os.path.abspath(config.name_or_path))
        if not owns_config and getattr(config, "quantization_config", None) is None:
            _swap_config(model, config, _view(config))
        module.config.quantization_config = {"quant_method": METHOD, "version": state.VERSION}
        theirs = getattr(vars(module).get("hf_quantizer"), "quantization_config", None)
        if getattr(theirs, "quant_method", None) != METHOD:
            for attribute in _LEFT_BY_QUANTIZERS:
                vars(module).pop(attribute, None)


def unmark(model: nn.Module) -> None:
    """Undo ``mark``, and what ``from_pretrained`` adds, for models that are float again."""
    modules = list(pretrained(model))
    if any(is_outer and _IS_PART in vars(module) for module, is_outer in modules):
        return  # its config is that of a larger model, which may still be quantized
    for module, _ in modules:
        vars(module).pop(_IS_PART, None)
        _restore_ties(module)
        if vars(module).get("_weight_conversions") == []:
            del module._weight_conversions
        config = module.config
        label = getattr(config, "quantization_config", None)
        if label is None or dict(label).get("quant_method") == METHOD:
            for attribute in _LEFT_BY_QUANTIZERS:
                vars(module).pop(attribute, None)
            _swap_config(model, config, getattr(config, "_viewed", config))
            for key in ("quantization_config", "_is_quantized"):
                vars(config).pop(key, None)


def _swap_config(model: nn.Module, old: Any, new: Any) -> None:
    # A model's own config goes last, so that an interrupted call is taken up again.
    for module in reversed(list(model.modules())):
        if vars(module).get("config") is old:
            vars(module)["config"] = new


def _view(config: Any) -> Any:
    """``config`` with a ``quantization_config`` of its own, and every other setting shared.

    The caller may hold ``config`` and edit it later, and a float model may have been built from it.
    """
    original: Any = type(config)
    view: Any = object.__new__(_view_class(original))
    object.__setattr__(view, "__dict__", vars(config))
    object.__setattr__(view, "_viewed", config)
    return view


@cache
def _view_class(original: Any) -> type:
    def copied(view: Any, protocol: Any) -> tuple[Any, ...]:
        label = {"quantization_config": getattr(view, "quantization_config", None)}
        return object.__new__, (original,), vars(view) | label

    members = {
        "__slots__": ("quantization_config", "_viewed"),
        "__module__": original.__module__,
        "__new__": lambda cls, *args, **kwargs: original(*args, **kwargs),
        "__init__": original.__init__,
        "__eq__": lambda view, other: view._viewed == getattr(other, "_viewed", other),
        "__reduce_ex__": copied,
    }
    # transformers' Auto classes look a registered config up by its class.
    equal = {"__eq__": lambda cls, other: other is cls or other is original}
    meta = type("View", (type(original),), equal | {"__hash__": lambda cls: hash(original)})
    return meta(original.__name__, (original,), members)  # type: ignore[no-any-return]


def _declare_ties(model: Any) -> None:
    """transformers and PEFT find ties among the parameters, and a quantized table is not one."""
    if not hasattr(model, "get_expanded_tied_weights_keys"):  # transformers 4 has a list of names
        return
    _restore_ties(model)
    patterns = declared = model._tied_weights_keys or {}
    try:
        model.get_expanded_tied_weights_keys()
    except ValueError:  # `tie_weights` would raise too, at a pattern that matches no parameter
        names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
        patterns = {
            target: source
            for target, source in declared.items()
            if all(any(re.match(side, name) for name in names) for side in (target, source))
        }
    tied = _tied_to_a_quantized_table(model)
    if tied or patterns != declared:
        original = vars(model).get("_tied_weights_keys")
        model._tied_weights_keys = peft.Ties(patterns, tied, original)


def _tied_to_a_quantized_table(model: Any) -> list[str]:
    modules = {
        f"{name.removesuffix('.base_layer')}.weight": module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Embedding | Linear)
    }
    ties = model.all_tied_weights_keys.items()
    return [
        target
        for target, source in ties
        if any(isinstance(modules.get(side), Embedding) for side in (target, source))
    ]


def _restore_ties(model: Any) -> None:
    if isinstance(ties := vars(model).get("_tied_weights_keys"), peft.Ties):
        if ties.original is None:
            del model._tied_weights_keys
        else:
            model._tied_weights_keys = ties.original
