"""Access to bitsandbytes. It is slow to import, so that waits until a layer could use it."""

from collections.abc import Callable
from functools import cache
from importlib import import_module, metadata
from typing import Any

import torch
from torch import Tensor

_REMEDY = "run: pip install 'bitsandbytes>=0.50'"
_CPU_BLOCK = 1 << 20


@cache
def ops() -> Any:
    """The ``torch.library`` operators that importing bitsandbytes registers."""
    import_module("bitsandbytes")
    return torch.ops.bitsandbytes


def version() -> str | None:
    """The installed version, found without importing it."""
    try:
        return metadata.version("bitsandbytes")
    except metadata.PackageNotFoundError:
        return None


def problem(device: torch.device) -> str | None:
    """Why bitsandbytes cannot be used on ``device``, with the remedy."""
    try:
        if not hasattr(ops(), "gemm_4bit"):
            return f"bitsandbytes {version()} is too old; {_REMEDY}"
    except Exception as error:
        return f"bitsandbytes cannot be imported ({type(error).__name__}: {error}); {_REMEDY}"
    if device.type == "cuda" and not torch.cuda.is_available():
        return "torch finds no CUDA device; use the CPU"
    return None


def by_blocks(
    product: Callable[[Tensor, Tensor], Tensor], x: Tensor, codes: Tensor, scales: Tensor
) -> Tensor:
    """Join ``product(codes, scales)`` over runs of outputs.

    On the CPU bitsandbytes widens the whole weight that it is given to float. A block at a
    time, that copy is small and stays in the cache.
    """
    step = max(64, _CPU_BLOCK // x.shape[1]) * -(-x.shape[0] // 512)
    if not x.is_cpu or codes.shape[0] <= step:
        return product(codes, scales)
    return torch.cat(list(map(product, codes.split(step), scales.split(step))), dim=1)
