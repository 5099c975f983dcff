"""The state of a transformers model that quantization changes: its config, ties and flags."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Collection, Iterator
from functools import cache
from typing import Any

import torch
from torch import nn

from . import peft

NAME_KEY = "_name_or_path"
"""The key in a config.json that says where the model came from."""
PLACEHOLDER = "placeholder"
"""The only parameter of a model whose contents are hidden."""

_QUANTIZER_ATTRIBUTES = (
    *("hf_quantizer", "is_quantized", "quantization_method"),
    *("is_loaded_in_8bit", "is_loaded_in_4bit", "is_8bit_serializable", "is_4bit_serializable"),
)


def is_pretrained(model: object) -> bool:
    """Whether ``model`` is a transformers model. This never imports transformers."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def pretrained(model: nn.Module) -> Iterator[tuple[Any, bool]]:
    """Each transformers model inside ``model``, and whether it is inside no other."""
    outer: list[str] = []
    for name, module in model.named_modules():
        if is_pretrained(module):
            if is_outer := not name.startswith(tuple(outer)):
                outer.append(f"{name}." if name else "")
            yield module, is_outer


def forget_quantizer(model: nn.Module) -> None:
    """Remove the attributes that ``from_pretrained`` sets on a quantized model."""
    for attribute in _QUANTIZER_ATTRIBUTES:
        vars(model).pop(attribute, None)


def disable_conversions(model: Any) -> None:
    """Make ``save_pretrained`` write tensors as they are, not as the family stores them."""
    model._weight_conversions = []


def enable_conversions(model: Any) -> None:
    """Undo ``disable_conversions``."""
    if vars(model).get("_weight_conversions") == []:
        del model._weight_conversions


def declare_ties(model: Any, tables: Collection[str]) -> None:
    """Declare the ties of a model whose embedding weights ``tables`` are quantized.

    transformers and PEFT look for ties among the parameters, and a quantized table is not one.
    """
    if not hasattr(model, "get_expanded_tied_weights_keys"):  # transformers 4 has a list of names
        return
    restore_ties(model)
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
    ties = model.all_tied_weights_keys.items()
    tied = [target for target, source in ties if target in tables or source in tables]
    if tied or patterns != declared:
        original = vars(model).get("_tied_weights_keys")
        model._tied_weights_keys = peft.Ties(patterns, tied, original)


def restore_ties(model: Any) -> None:
    """Undo ``declare_ties``."""
    if isinstance(ties := vars(model).get("_tied_weights_keys"), peft.Ties):
        if ties.original is None:
            del model._tied_weights_keys
        else:
            model._tied_weights_keys = ties.original


def use_config_view(model: nn.Module, config: Any) -> None:
    """Replace ``config`` in ``model`` with a view that has a ``quantization_config`` of its own.

    Every other setting stays shared. The user may edit ``config`` later, and may have built a
    float model from it too, which must not be labelled as quantized.
    """
    original: Any = type(config)
    view: Any = object.__new__(_view_class(original))
    object.__setattr__(view, "__dict__", vars(config))
    object.__setattr__(view, "_viewed", config)
    _replace_config(model, config, view)


def unlabel_config(model: nn.Module, config: Any) -> None:
    """Remove the marks of quantization from ``config``, and undo ``use_config_view``."""
    _replace_config(model, config, getattr(config, "_viewed", config))
    for key in ("quantization_config", "_is_quantized"):
        vars(config).pop(key, None)


def _replace_config(model: nn.Module, old: Any, new: Any) -> None:
    # The outermost config goes last, so that the call after an interrupted one finds work to do.
    for module in reversed(list(model.modules())):
        if vars(module).get("config") is old:
            vars(module)["config"] = new


@cache
def _view_class(original: Any) -> type:
    """A subclass that passes for ``original``. A copy or a pickle of a view is a plain config."""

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


def hide_contents(model: Any) -> Callable[[], None]:
    """Make a skeleton look empty to ``from_pretrained``, and return the function that undoes it.

    transformers then reads, initializes and shards nothing, and reports no key as missing or
    unexpected. It has no hook with which a quantizer could take over the reading.
    """
    # Early releases of transformers 5 add these patterns to a list, and later ones to a set.
    every_key = {""} if isinstance(model._keys_to_ignore_on_load_missing, set) else [""]
    empty = {
        "_modules": {},
        "_buffers": {},
        # transformers asks the first parameter for the model's device.
        "_parameters": {PLACEHOLDER: nn.Parameter(torch.zeros(1))},
        "_no_split_modules": set(),
        "_keys_to_ignore_on_load_missing": every_key,
        "_keys_to_ignore_on_load_unexpected": every_key,
        "all_tied_weights_keys": {},
        "_is_hf_initialized": True,
        "_resolve_parallel_plans": lambda distributed_config: ({}, {}, {}),
    }
    hidden = {key: value for key, value in vars(model).items() if key in empty}
    vars(model).update(empty)

    def reveal() -> None:
        for key in empty:
            vars(model).pop(key, None)
        vars(model).update(hidden)

    return reveal
