"""Build a skeleton: a transformers model whose stored tensors are on the meta device."""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import CheckpointError, UsageError
from .isolation import Isolated

BUFFER_LIMIT = 1 << 30
"""The bytes that computed buffers, such as masks, may take beyond the size of the checkpoint."""

_AUTO_CLASSES = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")


def need_transformers(minor: int = 1, what: str = "a checkpoint") -> Any:
    """The transformers module, which must be version 5.``minor`` or later to open ``what``."""
    try:
        import transformers
    except ImportError:
        found = "it is not installed"
    else:
        if tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, minor):
            return transformers
        found = f"this is {transformers.__version__}"
    raise UsageError(
        f"Opening {what} needs transformers 5.{minor} or later, and {found}. Run `pip install -U "
        "transformers`, or load the model yourself and call qbackends.apply(model)."
    )


def choose_class(config: Any, wanted: type | None) -> Any:
    """The class to build: ``wanted``, its choice if it is an Auto class, or the config's own."""
    transformers = need_transformers()
    if wanted is not None:
        if isinstance(wanted, type) and issubclass(wanted, transformers.PreTrainedModel):
            return wanted
        tables = [getattr(wanted, "_model_mapping", {})]
    else:
        names = config.architectures if isinstance(config.architectures, list) else []
        for name in names:
            found = getattr(transformers, str(name), None)
            if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
                return found
        tables = [getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in _AUTO_CLASSES]
        tables.append(transformers.MODEL_MAPPING)
    for table in tables:
        if type(config) in table:
            found = table[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise UsageError(
        f"No model class of {wanted or 'transformers'} takes a {type(config).__name__}. "
        "Pass a transformers model class as model=."
    )


def build(model_class: Any, config: Any, dtype: torch.dtype, tensors: int) -> Any:
    """A new skeleton. It may not have many more tensors than the checkpoint's ``tensors``."""
    with torch.device("meta"), Isolated(dtype, max_tensors=1000 + 8 * tensors):
        model = model_class._from_config(copy.deepcopy(config), dtype=None)
    return _prepare(model, dtype)


def adopt(model: Any) -> Any:
    """Make a skeleton of the model that ``from_pretrained`` has built, which has no ties yet."""
    model.tie_weights(recompute_mapping=False)
    return _prepare(model, model.config.dtype)


def _prepare(model: Any, dtype: torch.dtype) -> Any:
    for module in model.modules():
        if hasattr(own := vars(module).get("config"), "sub_configs"):
            for part in (own, *(getattr(own, name, None) for name in own.sub_configs)):
                if part is not None:
                    part.dtype = dtype
    # torch.normal and torch.Tensor ignore the meta device, and only meta tensors get read.
    twins: dict[int, Tensor] = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        if not tensor.is_meta:
            place(model, key, twins.setdefault(id(tensor), on_meta(tensor)))
    for pattern in model._get_dtype_plan(dtype):  # the tensors that stay in float32
        for key, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and re.search(pattern.replace("*", ".*"), key):
                tensor.data = tensor.data.float()
    return model.eval()


def place(model: nn.Module, name: str, tensor: Tensor) -> None:
    """Put ``tensor`` in the place of the model's parameter or buffer ``name``."""
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    if attribute in module._buffers:
        module._buffers[attribute] = tensor
    else:
        setattr(module, attribute, tensor)


def like(old: Tensor, values: Tensor) -> Tensor:
    """``values``, wrapped as a parameter if ``old`` is one."""
    return nn.Parameter(values, old.requires_grad) if isinstance(old, nn.Parameter) else values


def on_meta(tensor: Tensor) -> Tensor:
    """A new parameter or buffer like ``tensor``, with no values."""
    return like(tensor, torch.empty_like(tensor, device="meta"))


def compute_buffers(model: Any, absent: Collection[str], device: torch.device, size: int) -> None:
    """Have the model compute the buffers that are never stored, and the constants ``absent``.

    ``size`` is the checkpoint's size in bytes. Parameters stay on the meta device.
    """
    state = model.state_dict(keep_vars=True)
    wanted = {
        name: buffer
        for name, buffer in model.named_buffers(remove_duplicate=False)
        if name not in state
    } | {name: state[name] for name in absent}
    if not wanted:
        return
    distinct = {id(tensor): tensor for tensor in wanted.values()}
    if sum(tensor.nbytes for tensor in distinct.values()) > BUFFER_LIMIT + size:
        largest = max(wanted, key=lambda name: wanted[name].nbytes)
        raise CheckpointError(
            f"it asks for '{largest}' of shape {list(wanted[largest].shape)}, and computed "
            f"buffers may take only {BUFFER_LIMIT >> 20} MiB more than the checkpoint does"
        )
    for stored in state.values():  # the initializers must leave these alone
        stored._is_hf_initialized = True
    for module in model.modules():  # from_pretrained may have marked them as done
        vars(module).pop("_is_hf_initialized", None)
    fresh = {
        key: like(old, torch.zeros_like(old, device="cpu") if old.is_meta else old)
        for key, old in distinct.items()
    }
    for name, old in wanted.items():
        place(model, name, fresh[id(old)])
    with torch.no_grad(), Isolated(torch.get_default_dtype()):
        # Its decorator would patch torch.nn.init for the whole process. Meta tensors need no guard.
        inspect.unwrap(type(model).initialize_weights)(model)
    tensors = dict(model.named_buffers(remove_duplicate=False)) | model.state_dict(keep_vars=True)
    moved: dict[int, Tensor] = {}
    for name in wanted.keys() & tensors.keys():
        tensor = tensors[name]
        if tensor.is_floating_point() and not tensor.is_meta and bool(tensor.isnan().any()):
            raise CheckpointError(f"its settings make '{name}' NaN. Restore the published config")
        place(model, name, moved.setdefault(id(tensor), like(tensor, tensor.to(device))))


def initialize(model: Any, names: Collection[str], device: torch.device) -> None:
    """Give the tensors of a new head the random values that ``from_pretrained`` would."""
    state = model.state_dict(keep_vars=True)
    for name in names:
        place(model, name, like(state[name], torch.zeros_like(state[name], device=device)))
    with torch.no_grad():
        for path in dict.fromkeys(name.rpartition(".")[0] for name in names):
            model._init_weights(model.get_submodule(path))


def untie(model: nn.Module, keys: Collection[str], tensor: Tensor) -> None:
    """Give the names ``keys`` a tensor of their own in place of the tied ``tensor``."""
    twin = on_meta(tensor)
    for key in keys:
        place(model, key, twin)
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
