"""Progress bars for long work."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def track(items: Iterable[T], description: str, unit: str = "layer") -> Iterable[T]:
    """Show a bar with the time left, once the work has taken a second, if stderr is a terminal."""
    bar: Iterable[T] = tqdm(items, description, unit=unit, delay=1, leave=False, disable=None)
    return bar
