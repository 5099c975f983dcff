"""Small tensor helpers for plugins that make or take apart a ``QuantWeight``."""

from .bitpack import pack, unpack, words
from .codebooks import MULTIPLIERS, largest
from .constants import divide, table
from .weight import FLOATS, narrowed, row_blocks

__all__ = [
    "FLOATS",
    "MULTIPLIERS",
    "divide",
    "largest",
    "narrowed",
    "pack",
    "row_blocks",
    "table",
    "unpack",
    "words",
]
