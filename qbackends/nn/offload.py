"""Layers that accelerate offloads to the CPU or the disk.

accelerate moves a module's parameters by name, and a packed weight is none. So an offloaded layer
fetches its own canonical tensors for each call, and packs them once they are on its device.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..interface import LayerSpec, QuantLinear
from ..weight import QuantWeight


class Offloaded(QuantLinear):
    """Stands for a backend's kernel, which exists only during a call."""

    name = "offloaded"

    def __init__(
        self, weight: QuantWeight, spec: LayerSpec, build: Callable[..., QuantLinear], name: str
    ) -> None:
        nn.Module.__init__(self)
        self.spec, self._weight, self._build = spec, replace(weight, perm=None), build
        vars(self)["name"] = name

    def unpack(self) -> QuantWeight:
        return self._weight.to(self.spec.device)

    def rows(self, index: Tensor) -> Tensor:
        return self._weight.select(index.cpu()).to(self.spec.device).dequantize()

    def matmul(self, x: Tensor) -> Tensor:
        return self._build(self.unpack(), self.spec).matmul(x)


def offloading_hook(module: nn.Module) -> Any:
    """The hook with which accelerate offloads ``module``'s own parameters, or None."""
    hook = vars(module).get("_hf_hook")
    return next((h for h in getattr(hook, "hooks", [hook]) if getattr(h, "offload", False)), None)


def execution_device(hook: Any) -> torch.device | None:
    """Where a hook runs its module, as a tensor there would name it."""
    device = getattr(hook, "execution_device", None)
    return None if device is None else torch.empty(0, device=device).device


def park(weight: QuantWeight, hook: Any) -> QuantWeight:
    """``weight`` where the hook keeps its module's tensors: on the CPU, or mapped from a file."""
    stored = hook.weights_map
    prefix = getattr(stored, "prefix", "")
    loader = getattr(stored, "dataset", stored)
    memory: Any = getattr(loader, "state_dict", loader)
    if prefix + "packed" in memory:  # accelerate took this from our state dict: share it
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
