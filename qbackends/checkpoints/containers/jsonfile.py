"""Read JSON settings files, including ones that were edited by hand."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from ...errors import CheckpointError, describe

SIZE_LIMIT = 100_000_000
DEPTH_LIMIT = 32

_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_FLOAT = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?")
_WORDS = {"true": True, "false": False, "null": None}


def read_json(file: Path) -> dict[str, Any]:
    """The JSON object in ``file``, which is in UTF-8, UTF-16, UTF-32 or Windows' cp1252."""
    try:
        if file.stat().st_size > SIZE_LIMIT:
            raise ValueError(f"it is larger than {SIZE_LIMIT} bytes")
        try:
            value = json.loads(data := file.read_bytes(), object_pairs_hook=json_table)
        except UnicodeDecodeError:
            value = json.loads(data.decode("cp1252"), object_pairs_hook=json_table)
        if not isinstance(value, dict):
            raise ValueError("it does not hold a table of settings")
        _check_depth(value, DEPTH_LIMIT)
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{file} cannot be read as JSON ({describe(error)}). Repair or restore it."
        ) from error
    return value


def json_table(pairs: list[tuple[str, Any]]) -> dict[str, Any] | float:
    """A JSON object. A key with two different values is refused, since either could be meant."""
    match pairs:
        case [("__float__", "Infinity" | "-Infinity" | "NaN" as word)]:  # transformers' spelling
            return float(word)
    table: dict[str, Any] = {}
    for key, value in pairs:
        if table.setdefault(key, value) is not value and table[key] != value:
            raise ValueError(f"'{key}' is given twice, as {table[key]!r} and as {value!r}")
    return table


def _check_depth(value: Any, allowed: int) -> None:
    if isinstance(value, dict | list):
        if not allowed:
            raise ValueError(f"it nests deeper than {DEPTH_LIMIT} levels")
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, allowed - 1)


def unquoted(value: Any) -> Any:
    """The number, truth value or null that a string spells; anything else as it is."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if _INTEGER.fullmatch(text):
        return int(text)
    if len(text) < 40 and _FLOAT.fullmatch(text):
        return float(text)
    return _WORDS.get(text, value.strip())


def tidied(value: Any) -> Any:
    """Settings with their keys in lower case and their values unquoted, at every depth."""
    if isinstance(value, dict):
        return {key.strip().lower(): tidied(item) for key, item in value.items()}
    return [tidied(item) for item in value] if isinstance(value, list) else unquoted(value)
