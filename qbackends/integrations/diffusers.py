"""The models of diffusers, which ``save`` and ``load`` handle and its own methods cannot.

diffusers has no way to register a quantizer, so ``from_pretrained`` cannot read packed weights.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..errors import CheckpointError, UsageError
from .callers import calling_frame
from .isolation import Isolated

CLASS_KEY = "_class_name"
"""The key in a config.json that names the model's class."""


def is_model(model: object) -> bool:
    """Whether ``model`` is a diffusers model. This never imports diffusers."""
    modeling = sys.modules.get("diffusers.models.modeling_utils")
    return modeling is not None and isinstance(model, modeling.ModelMixin)


def refuse_save_pretrained() -> None:
    """Raise if diffusers' ``save_pretrained`` is what asks a quantized layer for its state.

    It would write a folder that it cannot open, and then advise filling the layers at random. The
    layer makes this check, and not the model, since ``apply`` may have seen only a part of that.
    """
    frame = calling_frame("diffusers") if "diffusers" in sys.modules else None
    if frame is not None and frame.f_code.co_name == "save_pretrained":
        raise CheckpointError(
            f"This {type(frame.f_locals['self']).__name__} has quantized layers, which diffusers "
            "could not open again, so its weights were not saved. Save it with "
            "qbackends.save(model, folder), and open it with qbackends.load(folder). For a float "
            "checkpoint, call qbackends.dequantize(model) before save_pretrained."
        )


def settings(model: Any) -> dict[str, Any]:
    """The contents of the model's config.json."""
    return dict(json.loads(model.to_json_string())) if hasattr(model, "to_json_string") else {}


def build(config: Mapping[str, Any], wanted: Any, dtype: torch.dtype, tensors: int) -> nn.Module:
    """The model that ``config`` describes, with no memory for the weights of its layers.

    Only a class of diffusers itself is built, unless the caller has passed one as ``wanted``.
    """
    try:
        import diffusers
    except ImportError:
        raise UsageError("it is a diffusers model. Run `pip install diffusers`") from None
    kind: Any = wanted or getattr(diffusers, str(config[CLASS_KEY]), None)
    if diffusers.ModelMixin not in getattr(kind, "__mro__", ()):
        raise UsageError(
            f"{wanted or config[CLASS_KEY]!r} is not a model class of diffusers. Pass the model's "
            "class as model="
        )
    with _EmptyOnMeta(), Isolated(dtype, max_tensors=1000 + 8 * tensors):
        model: Any = kind.from_config(dict(config))
    for name, parameter in model.named_parameters():
        if not set(name.split(".")).isdisjoint(model._keep_in_fp32_modules or ()):
            parameter.data = parameter.data.float()
    return model  # type: ignore[no-any-return]


class _EmptyOnMeta(TorchFunctionMode):
    """Puts uninitialized tensors on the meta device. The tables that a model computes stay real."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        place = {"device": "meta"} if func is torch.empty else {}
        return func(*args, **(kwargs or {}) | place)
