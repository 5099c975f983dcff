"""Progress bars for long work."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def track(items: Iterable[T], description: str, unit: str = "layer") -> Iterable[T]:
    """Show a bar with the time left: after a second on a terminal, and each minute in a log."""
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    pace = {"delay": 1} if is_terminal else {"delay": 60, "mininterval": 60, "maxinterval": 60}
    bar: Iterable[T] = tqdm(items, description, unit=unit, leave=False, **pace)
    return bar
