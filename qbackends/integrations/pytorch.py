"""Whether torch needs to see the operations of a call, or they may be done behind its back."""

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import Parameter

any_autocast = torch._C._is_any_autocast_enabled
_is_tracing = torch._C._is_tracing
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._is_torch_function_mode_enabled
_in_functorch = torch._C._are_functorch_transforms_active


def is_traced(x: Tensor) -> bool:
    """Whether a graph is being recorded, which only operators enter."""
    return is_compiling() or type(x) is not Tensor or _is_tracing() or _dispatch_modes() > 0


def is_transformed() -> bool:
    """Whether ``vmap``, ``jvp`` or the like is at work, which only plain torch serves."""
    return _in_functorch() or forward_ad._current_level >= 0


def is_plain(*tensors: object) -> bool:
    """Whether these are ordinary tensors, and all that anyone wants of a result is its values.

    This runs hundreds of times a token, so it spells out what the two above ask.
    """
    if is_compiling():
        return False
    for x in tensors:
        if (type(x) is not Tensor and type(x) is not Parameter) or (
            x.requires_grad and is_grad_enabled()
        ):
            return False
    return not (
        any_autocast()
        or _is_tracing()
        or _dispatch_modes()
        or _function_modes()
        or _in_functorch()
        or forward_ad._current_level >= 0
    )
