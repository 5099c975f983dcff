"""Ranks and devices. Outside a process group, each function acts as for a single rank."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import Error, UsageError, describe

T = TypeVar("T")


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    """This process's number, which is 0 outside a process group."""
    return dist.get_rank() if _joined() else 0


def count() -> int:
    """The number of processes."""
    return dist.get_world_size() if _joined() else 1


def gather(value: T) -> list[T]:
    """Every process's ``value``."""
    values = [value] * count()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def add_up(tensor: Tensor) -> None:
    """Replace ``tensor`` with its sum over the processes."""
    if count() > 1:
        dist.all_reduce(tensor)


def from_first(compute: Callable[[], T]) -> T:
    """Run ``compute`` on rank 0 and broadcast its result, so that all agree to the last bit."""
    with together():
        box: list[Any] = [compute() if rank() == 0 else None]
    if count() > 1:
        dist.broadcast_object_list(box)
    result: T = box[0]
    return result


@contextmanager
def together(active: bool = True) -> Iterator[None]:
    """Raise an error of ours on every rank if any meets one, so that none is left waiting.

    Every rank must enter the block. For work that ranks do independently, ``active`` is False.
    """
    if not active:
        yield
        return
    try:
        yield
    except Error as error:
        gather(error)
        raise
    errors: list[Error | None] = gather(None)
    if failure := next(filter(None, errors), None):
        raise failure


def usable(device: str | int | torch.device) -> torch.device:
    """``device`` with its index filled in, or UsageError if it cannot hold a tensor."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError, TypeError, ValueError) as error:
        raise UsageError(
            f"The device {str(device)!r} cannot be used ({describe(error)}). Use 'cpu', or a "
            "device that `qbackends doctor` lists."
        ) from None


@contextmanager
def torchrun(device: str | torch.device = "cpu") -> Iterator[tuple[int, torch.device]]:
    """Join the process group if torchrun started this process. Gives its rank and its device."""
    device = usable(device)
    if _joined() or int(os.environ.get("WORLD_SIZE", 1)) < 2 or "RANK" not in os.environ:
        yield rank(), device
        return
    if device.type == "cuda":
        device = usable(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield rank(), device
    finally:
        dist.destroy_process_group()
