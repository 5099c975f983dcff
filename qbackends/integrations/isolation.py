"""Run a model's constructor and initializers without changing anything that other threads use.

transformers would set torch's default dtype and draw from its global random generator, which both
belong to the whole process. A torch function mode belongs to one thread, so it stands in for them.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..errors import CheckpointError
from .pytorch import tree_leaves

_DRAWS = {
    *("rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson"),
    *("normal_", "uniform_", "random_", "bernoulli_", "exponential_", "log_normal_", "cauchy_"),
}
_DRAWS_LIKE = {"rand_like": torch.rand, "randn_like": torch.randn}
_CASTS = ("to", "float", "type")


class Isolated(TorchFunctionMode):
    """A mode that gives this thread a default dtype and a random generator of its own.

    It also stops a constructor that makes more than ``max_tensors`` empty tensors.
    """

    def __init__(self, dtype: torch.dtype, max_tensors: float = math.inf) -> None:
        super().__init__()
        self.dtype, self.generator = dtype, torch.Generator().manual_seed(0)
        self.tensors_left = max_tensors

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.tensors_left -= func is torch.empty
        if self.tensors_left < 0:
            raise CheckpointError("it describes far more layers than the weights hold")
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name in _DRAWS_LIKE:
            like = {"dtype": args[0].dtype, "device": args[0].device}
            func, args, kwargs = _DRAWS_LIKE[name], (args[0].shape,), like | kwargs
        draws = name in _DRAWS or name in _DRAWS_LIKE or "generator" in kwargs
        if draws and kwargs.get("generator") is None:
            kwargs["generator"] = self.generator
        result = func(*args, **kwargs)
        is_default = isinstance(result, Tensor) and result.dtype == torch.get_default_dtype()
        if is_default and result.dtype != self.dtype and _chose_default(name, args, kwargs):
            return result.detach().to(self.dtype).requires_grad_(result.requires_grad)
        return result


def _chose_default(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a result has the default dtype only because that is the default."""
    if name in _CASTS or kwargs.get("dtype") is not None:
        # A dtype that was passed is the default only if the caller asked torch for the default.
        frame: Any = sys._getframe(2)
        while frame.f_code.co_name == "__torch_function__":  # other modes
            frame = frame.f_back
        return name != "float" and "get_default_dtype" in frame.f_code.co_names
    inputs = tree_leaves((args, kwargs))
    return not any(isinstance(item, Tensor) and item.is_floating_point() for item in inputs)
