"""Print paths, names and messages that come from outside as text, never as terminal commands."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import UsageError

if TYPE_CHECKING:
    from rich.console import Console

# Controls, line separators, overrides of direction, and what UTF-8 or XML cannot hold.
_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def escape(text: object, keep: str = "") -> str:
    """``text`` with its control characters, other than ``keep``, spelled as Python spells them."""
    return _UNPRINTABLE.sub(lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], str(text))


def plain_console(**options: Any) -> Console:
    """A console that reads no markup or emoji codes. Text from outside still needs ``escape``."""
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False, **options)


def write_report(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write the report {path}: {error}. Give another path.") from None
