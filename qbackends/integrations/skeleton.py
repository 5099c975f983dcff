"""The private names of transformers that are needed to build a model and fill it ourselves."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn


def classes_of(auto_class: type) -> Any:
    """The model classes among which an Auto class chooses, by config class."""
    return getattr(auto_class, "_model_mapping", {})


def construct(model_class: Any, config: Any) -> Any:
    """A new model, in the current default dtype and on the current default device."""
    return model_class._from_config(config, dtype=None)


def float32_patterns(model: Any, dtype: torch.dtype) -> list[str]:
    """Regular expressions for the tensors that stay in float32 when the model is in ``dtype``."""
    return [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]


def initialize(model: Any) -> None:
    """Run the model's initializers, which also compute its buffers."""
    for module in model.modules():  # from_pretrained may have marked them as done
        vars(module).pop("_is_hf_initialized", None)
    # Its decorator would patch torch.nn.init for the whole process, and meta tensors need no guard.
    inspect.unwrap(type(model).initialize_weights)(model)


def mark_initialized(tensors: Iterable[Any]) -> None:
    """Have transformers' initializers leave ``tensors`` alone."""
    for tensor in tensors:
        tensor._is_hf_initialized = True


def initialize_module(model: Any, module: nn.Module) -> None:
    """Give one module of ``model`` the random values that ``from_pretrained`` would."""
    model._init_weights(module)


def tie(model: Any) -> None:
    """Tie the weights that the config ties. ``from_pretrained`` builds a model without that."""
    model.tie_weights(recompute_mapping=False)


def forget_tie(model: nn.Module, key: str) -> None:
    """Tell transformers that the tensor ``key`` is no longer tied to another."""
    getattr(model, "all_tied_weights_keys", {}).pop(key, None)


def may_be_missing(model: nn.Module, key: str) -> bool:
    """Whether the model's class allows a checkpoint to lack the tensor ``key``."""
    patterns = [
        *(getattr(model, "_keys_to_ignore_on_load_missing", None) or ()),
        *map(re.escape, getattr(model, "_keys_to_ignore_on_save", None) or ()),
    ]
    return any(re.search(pattern, key) for pattern in patterns)


def may_be_surplus(model: nn.Module, key: str) -> bool:
    """Whether the model's class allows a checkpoint to hold the unused tensor ``key``."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, key) for pattern in patterns)
