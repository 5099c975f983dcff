"""Helpers that keep state valid when the process is interrupted, forks, or starts a worker."""

import os
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import Any, TypeVar

T = TypeVar("T")


def complete(step: Callable[[], T]) -> T:
    """Run ``step``, which must be quick and safe to repeat. Ctrl-C takes effect only after it."""
    try:
        return step()
    except KeyboardInterrupt:
        step()
        raise


def fork_safe(lock: T) -> T:
    """``lock``, released in a forked child, which lacks the thread that may have held it."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    return lock


def kept_for_worker(tensors: T) -> T:
    """``tensors``, kept alive if they are being pickled for a worker that is about to start.

    Such a pickle holds only their file descriptors, which close when the tensors are freed.
    """
    starting: Any = get_spawning_popen()
    if starting is not None:
        vars(starting).setdefault("_qbackends_tensors", []).append(tensors)
    return tensors
