"""torch's private names, behind functions that say what they mean.

A layer asks on every call whether autocast, a tracer or a transform is active, and only private
functions answer quickly enough. If a release of torch drops one, its answer becomes "maybe": the
call takes a slower path that is right either way, and the first such call warns.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import Parameter

from ..errors import warn

T = TypeVar("T", bound=Tensor)

_missing: set[str] = set()
_SLOWER = "quantized layers take a slower path. Their results are still right"


def _stand_in(name: str, effect: str = _SLOWER) -> Callable[..., bool]:
    """A function in place of one that torch lacks. It answers True, and warns the first time."""
    _missing.add(name)
    pending = {name: f"torch {torch.__version__} has no {name}, so {effect}. Upgrade qbackends."}

    def maybe(*args: object) -> bool:
        if not is_compiling() and (message := pending.pop(name, None)):
            warn(message)
        return True

    return maybe


def _bind(name: str, effect: str = _SLOWER) -> Callable[..., Any]:
    return getattr(torch._C, name, None) or _stand_in(name, effect)


_any_autocast = _bind("_is_any_autocast_enabled")
_function_modes = _bind("_is_torch_function_mode_enabled")
_jit_tracing = _bind("_is_tracing")
_dispatch_modes = _bind("_len_torch_dispatch_stack")
_in_functorch = _bind("_are_functorch_transforms_active")
_forbid_data_ptr = _bind(
    "_set_throw_on_mutable_data_ptr",
    "C++ code that takes the memory of a quantized layer's .weight may crash instead of raising",
)
_forward_ad: Any = forward_ad
if not hasattr(forward_ad, "_current_level"):
    _forward_ad, _in_functorch = SimpleNamespace(_current_level=-1), _stand_in("_current_level")

_SEES_TRACERS = _missing.isdisjoint({"_is_tracing", "_len_torch_dispatch_stack"})
_SEES_TRANSFORMS = _missing.isdisjoint({"_are_functorch_transforms_active", "_current_level"})


def is_plain(*tensors: object) -> bool:
    """Whether these are ordinary tensors in an eager call that wants nothing but values.

    Only then may a kernel run without torch seeing its operations. This is called hundreds of
    times a token, so it repeats the tests below instead of calling them.
    """
    if is_compiling():
        return False
    for x in tensors:
        if (type(x) is not Tensor and type(x) is not Parameter) or (
            x.requires_grad and is_grad_enabled()
        ):
            return False
    return not (
        _any_autocast()
        or _jit_tracing()
        or _dispatch_modes()
        or _function_modes()
        or _in_functorch()
        or _forward_ad._current_level >= 0
    )


def is_autocasting(device: torch.device) -> bool:
    """Whether autocast is on for ``device``."""
    return (
        _any_autocast()
        and device.type != "meta"  # torch raises if it is asked about this one
        and torch.is_autocast_enabled(device.type)
    )


def is_traced(x: Tensor) -> bool:
    """Whether a graph may be recording ``x``, so that a kernel must be called as an operator."""
    if is_compiling() or type(x) is not Tensor:
        return True
    # An operator is right in eager mode too, but it cannot be transformed.
    return bool(_jit_tracing() or _dispatch_modes()) and (_SEES_TRACERS or not is_transformed(x))


def is_transformed(x: Tensor) -> bool:
    """Whether ``vmap``, ``jvp`` or the like is active, which needs plain torch operations."""
    active = _in_functorch() or _forward_ad._current_level >= 0
    if _SEES_TRANSFORMS:
        return bool(active)
    is_wrapped = torch.func.debug_unwrap(x) is not x
    return is_wrapped or forward_ad.unpack_dual(x, level=0).tangent is not None


def is_intercepted() -> bool:
    """Whether a tensor made now may belong to a tracer or a transform, and so cannot be cached."""
    return bool(is_compiling() or _dispatch_modes() or _in_functorch())


def version(tensor: Tensor) -> int:
    """The counter that every in-place write to ``tensor`` increases."""
    return tensor._version


def uncompiled(model: nn.Module) -> nn.Module:
    """The model inside ``torch.compile``'s wrapper, or ``model`` itself if it is not one."""
    return getattr(model, "_orig_mod", model)


def is_dtensor(tensor: object) -> bool:
    """Whether ``tensor`` is spread over ranks. It goes by name, as the class is slow to import."""
    return type(tensor).__name__ == "DTensor"


def tree_leaves(tree: Any) -> list[Any]:
    """The values inside nested lists, tuples, dicts and model outputs."""
    return torch.utils._pytree.tree_leaves(tree)


def tree_map_only(kind: type[Any], function: Callable[[Any], Any], tree: Any) -> Any:
    """``tree`` with ``function`` applied to each leaf that is a ``kind``."""
    return torch.utils._pytree.tree_map_only(kind, function, tree)


def state_dict_metadata(state_dict: object) -> dict[str, dict[str, Any]]:
    """The notes by module name that a state dict carries. A plain dict has none."""
    return getattr(state_dict, "_metadata", {})


def is_assigning(local_metadata: dict[str, Any]) -> bool:
    """Whether ``load_state_dict`` was called with ``assign=True``."""
    return bool(local_metadata.get("assign_to_params_buffers", False))


def without_storage(cls: type[T], like: Tensor) -> T:
    """An instance of the subclass ``cls`` with the shape, strides and dtype of ``like``.

    It has no memory, and torch asks its ``__torch_dispatch__`` for its device.
    """
    with torch.inference_mode(False):
        tensor: T = Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            strides=like.stride(),
            storage_offset=like.storage_offset(),
            dtype=like.dtype,
            device=like.device,
            dispatch_device=True,
        )
    _forbid_data_ptr(tensor)
    return tensor


def pose_as_parameter(tensor: Any) -> None:
    """Make ``isinstance(tensor, nn.Parameter)`` true for an instance of a tensor subclass."""
    tensor._is_param = True


def without_torch_function() -> AbstractContextManager[object]:
    """A context in which the ``__torch_function__`` of tensor subclasses is not called."""
    return torch._C.DisableTorchFunctionSubclass()


def written_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments of a call that ``operator`` changes in place, according to its schema."""
    return [
        args[i] if i < len(args) else kwargs.get(argument.name)
        for i, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
