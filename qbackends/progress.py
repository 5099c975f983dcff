"""Progress bars for long work."""

import sys
import threading
from collections.abc import Iterable
from typing import Any, ClassVar, TypeVar
from weakref import WeakSet

from tqdm import tqdm

from .process import fork_safe

T = TypeVar("T")


class _Bar(tqdm):
    """A bar that shares no lock with other bars and starts no thread, so that a fork is safe."""

    monitor_interval = 0
    _instances: ClassVar[WeakSet[Any]] = WeakSet()
    _lock = fork_safe(threading.RLock())


def track(items: Iterable[T], description: str, unit: str = "layer") -> Iterable[T]:
    """Show a bar with the time left: after a second on a terminal, and each minute in a log."""
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    pace = {"delay": 1} if is_terminal else {"delay": 60, "mininterval": 60, "maxinterval": 60}
    bar: Iterable[T] = _Bar(items, description, unit=unit, leave=False, miniters=1, **pace)
    return bar
