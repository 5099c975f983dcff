"""Helpers that keep state valid when the process is interrupted, forks, or starts a worker, and one
that keeps it small."""

import ctypes
import os
import sys
import threading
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


def in_child(function: Callable[[], object]) -> Callable[[], object]:
    """Call ``function`` in every forked child, before it has any other thread."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)
    return function


def fork_safe(lock: T) -> T:
    """``lock``, released in a forked child, which lacks the thread that may have held it."""
    in_child(lambda: lock._at_fork_reinit())  # type: ignore[attr-defined]
    return lock


_thread = threading.local()
in_child(lambda: setattr(_thread, "has_forked", True))


def survived_fork() -> bool:
    """Whether this is a forked child's first thread."""
    return hasattr(_thread, "has_forked")


def kept_for_worker(tensors: T) -> T:
    """``tensors``, kept alive if they are being pickled for a worker that is about to start.

    Such a pickle holds only their file descriptors, which close when the tensors are freed.
    """
    starting: Any = get_spawning_popen()
    if starting is not None:
        vars(starting).setdefault("_qbackends_tensors", []).append(tensors)
    return tensors


def release_memory() -> None:
    """Give freed memory back to the system, where the C library is glibc.

    glibc does not reuse a freed tensor's place for an aligned one of the same size once something
    small lies beside it. A loop over blocks would otherwise grow as if it freed nothing.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
