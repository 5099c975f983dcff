"""The hooks with which accelerate places and offloads a module, and the fields inside them."""

from __future__ import annotations

import os
import tempfile
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..weight import QuantWeight

HOOK = "_hf_hook"
"""The attribute of a module that holds its hook."""
HOOK_ATTRIBUTES = ("forward", "_old_forward", HOOK)
"""All that attaching a hook sets on a module. They are bound to it, so a copy must omit them."""


def hook_of(module: nn.Module) -> Any:
    """The hook on ``module``, or None."""
    return module.__dict__.get(HOOK)


def offloading_hook(module: nn.Module) -> Any:
    """The hook that offloads ``module``'s own parameters, or None."""
    hook = hook_of(module)
    return next((h for h in getattr(hook, "hooks", [hook]) if getattr(h, "offload", False)), None)


def execution_device(hook: Any) -> torch.device | None:
    """The device on which a hook runs its module, with its index filled in."""
    device = getattr(hook, "execution_device", None)
    return None if device is None else torch.empty(0, device=device).device


def move_hook(old: nn.Module | None, new: nn.Module) -> None:
    """Attach the hook of ``old``, if it has one, to the module that replaces it."""
    if old is None or hook_of(old) is None or hook_of(new) is not None:
        return
    from accelerate.hooks import add_hook_to_module

    # An offloading hook notes where each tensor was, to put it back there when it is removed.
    # Attached a second time, it would note that they were on the meta device.
    offloading = offloading_hook(old)
    homes = getattr(offloading, "original_devices", {})
    add_hook_to_module(new, hook_of(old))
    if homes:
        kept = offloading.original_devices
        kept.update({name: homes[name] for name in kept.keys() & homes.keys()})


def forget_tensor(hook: Any, name: str) -> None:
    """Stop an offloading hook from restoring the tensor ``name`` when it is removed."""
    hook.original_devices.pop(name, None)


def fetch_weight(hook: Any, dtype: torch.dtype) -> Tensor:
    """The float weight that ``hook`` has offloaded, on the device where its module runs."""
    weight: Tensor = hook.weights_map["weight"].to(execution_device(hook), dtype)
    return weight


def offload_weight(hook: Any, weight: QuantWeight) -> QuantWeight:
    """``weight`` where the hook keeps its module's tensors: on the CPU, or mapped from a file."""
    stored = hook.weights_map
    prefix = getattr(stored, "prefix", "")
    loader = getattr(stored, "dataset", stored)
    memory: Any = getattr(loader, "state_dict", loader)
    if prefix + "packed" in memory:  # accelerate took this from our state dict, so share it
        tensors = {name: memory[prefix + name] for name in weight.tensors()}
        return QuantWeight(weight.scheme, weight.in_features, **tensors)
    if memory is not loader and prefix + "weight" not in memory:
        return _mapped(weight, getattr(loader, "save_folder", None))
    with suppress(KeyError):
        del memory[prefix + "weight"]  # the float weight that this one replaces
    return weight.to("cpu")


def _mapped(weight: QuantWeight, folder: str | None) -> QuantWeight:
    """A copy that the system may page out, in a file that goes away with it."""
    descriptor, path = tempfile.mkstemp(prefix="qbackends-", dir=folder)
    try:
        with os.fdopen(descriptor, "wb") as file:
            torch.save(weight.to("cpu").tensors(), file)
        tensors = torch.load(path, mmap=True, weights_only=True)
    finally:
        with suppress(PermissionError):  # Windows cannot unlink a mapped file
            os.unlink(path)
    return QuantWeight(weight.scheme, weight.in_features, **tensors)
