"""Recognize the float modules that compute ``x @ W.T + b`` and nothing else."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..integrations.accelerate import execution_device, fetch_weight, hook_of, offloading_hook
from ..integrations.pytorch import is_dtensor
from ..interface import LayerSpec
from ..scheme import Scheme

_PLAIN_OPERATIONS = {"linear", "matmul", "__matmul__", "add", "__add__", "t", "__get__"}


def is_transposed(layer: nn.Module) -> bool:
    """Whether a linear layer's float weight is [in, out].

    That is so for a ``Conv1D``, and for the quantized layer that replaced one and kept its ``nf``.
    """
    return "nf" in vars(layer)


def is_conv1d(module: nn.Module) -> bool:
    """Whether ``module`` is a float ``Conv1D``, which is transformers' linear layer for GPT-2."""
    return any(cls.__name__ == "Conv1D" for cls in type(module).__mro__) and is_transposed(module)


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def matrix(module: Any) -> Tensor:
    """The weight as [out, in]. It is a view, unless it is offloaded or spread over ranks."""
    weight: Tensor = module.weight.detach()
    if weight.is_meta and (hook := offloading_hook(module)) is not None:
        weight = fetch_weight(hook, weight.dtype)
    elif is_dtensor(weight):
        weight = weight.full_tensor()  # type: ignore[attr-defined]
    return weight.T if is_conv1d(module) else weight


def spec(module: Any, scheme: Scheme | str) -> LayerSpec:
    """The spec that ``module`` would have in ``scheme``. It reads no values."""
    weight = module.weight
    outputs, inputs = reversed(weight.shape) if is_conv1d(module) else weight.shape
    device = execution_device(offloading_hook(module)) or weight.device
    return LayerSpec(Scheme.parse(scheme, inputs), inputs, outputs, device, weight.dtype)


def bias(module: nn.Module) -> Tensor | None:
    return getattr(module, "bias", None)


def obstacle(module: nn.Module) -> str | None:
    """Why a quantized Linear could not stand in for ``module``, or None if it can."""
    if not is_linear(module):
        return "it is not an nn.Linear or a Conv1D"
    weight = module._parameters.get("weight")
    if {"kernel", "shard"} & module._modules.keys() and weight is None:
        return "it is already quantized"
    if weight is None:
        return "its weight is computed, as by a parametrization or pruning; remove that first"
    split = is_dtensor(weight) and "forward" in vars(module)
    plain = type(weight) is nn.Parameter or (split and isinstance(module, nn.Linear))
    if not plain or not weight.is_floating_point() or weight.itemsize < 2:
        return f"its weight is a {type(weight).__name__} of {weight.dtype}, not plain floats"
    if weight.ndim != 2 or weight.numel() == 0:
        return f"its weight has shape {list(weight.shape)}"
    extras = {*module._parameters, *module._buffers, *module._modules} - {"weight", "bias"}
    if extras:
        return f"it holds more than a weight and a bias ({', '.join(sorted(extras))})"
    if "forward" in vars(module) and not split and hook_of(module) is None:
        return "its forward has been replaced"
    author = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    if author is not nn.Linear and author.__name__ != "Conv1D" and not _acts_plain(module):
        return f"{type(module).__name__} has a forward of its own"
    return None


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(getattr(func, "__name__", ""))
        return func(*args, **(kwargs or {}))


def _acts_plain(module: nn.Module) -> bool:
    """Whether a subclass's own forward, like Falcon's, only spells out the usual matmul.

    It runs on a stand-in with small tensors. Matching values are not enough, since a clamp or a
    dropout may do nothing today, so the operations must be those of a matmul too.
    """
    forward = type(module).forward
    if len(inspect.signature(forward).parameters) != 2:
        return False
    values = torch.arange(1.0, 28.0, device="cpu")
    x, weight = values[:12].view(1, 3, 4), values[12:24].view(3, 4)
    offset = None if bias(module) is None else values[24:]
    stand_in = object.__new__(type(module))
    vars(stand_in).update(vars(module), _parameters={"weight": weight, "bias": offset})
    for training in (False, True):
        stand_in.training = training
        try:
            with _Recorder() as recorder:
                y = forward(stand_in, x)
            if not torch.equal(y, nn.functional.linear(x, weight, offset)):
                return False
        except Exception:
            return False
        if not recorder.names <= _PLAIN_OPERATIONS:
            return False
    return True
