"""Read a file of text, JSON, JSON Lines or CSV into records, however it was saved."""

from __future__ import annotations

import bz2
import codecs
import gzip
import json
import lzma
import re
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...errors import CalibrationError, QuantWarning, describe
from . import tables

_MOST_BYTES = 1 << 26  # some 15 million tokens: the rest of a corpus is never needed
_FIRST_VALUE = 1 << 22  # characters, and then to the end of the line, in a file that is cut
_SURE_VALUES, _SURE_CHARACTERS = 16, 1 << 16  # either is more JSON than a text would start with
_OPENERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BETWEEN_VALUES = re.compile(r"[\s,\x1e]*(?:(?:#|//|```).*[\s,\x1e]*)*")
_RECORDS = re.compile(r'[\s\[]*\{\s*"')
_JSON = json.JSONDecoder(strict=False)


def records(path: Path) -> Iterator[Any]:
    """The file's JSON values or CSV rows, or else all of its text as one string."""
    text, is_cut = _read(path)
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    says_json = bool(suffixes & {".json", ".jsonl", ".ndjson"})
    is_json = says_json and path.suffix.lower() != ".txt"
    if is_cut and (is_json or _RECORDS.match(text)):
        _check_first_value(text, path)
    end = text.rfind("\n") + 1 if is_cut else len(text)
    found: Iterator[Any]
    may_be_json = says_json or re.match(r"\s*[\[{]", text)
    if is_json or (may_be_json and _is_json(text, path)):
        found = (value for value, _ in _values(text[:end], path, is_cut))
    elif suffixes & {".csv", ".tsv"}:
        found = tables.rows(text[:end], path, is_cut)
    else:
        found = iter([text])
    is_empty = True
    for record in found:
        is_empty = False
        yield record
    if is_cut and is_empty:
        raise _too_large(path)
    if is_cut:
        warnings.warn(
            f"Only the first {_MOST_BYTES >> 20} MiB of '{path}' were used.",
            QuantWarning,
            stacklevel=2,
        )


def _read(path: Path) -> tuple[str, bool]:
    """The text of the first ``_MOST_BYTES``, and whether there is more."""
    try:
        with path.expanduser().open("rb") as raw:
            magic = raw.peek(8)
            opener = next((o for mark, o in _OPENERS.items() if magic.startswith(mark)), None)
            file = raw if opener is None else opener(raw)
            data, is_cut = file.read(_MOST_BYTES), bool(file.read(1))
    except (OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError) as error:
        raise CalibrationError(
            f"'{path}' cannot be read ({describe(error)}). Give the path of a whole, readable file "
            "of text, JSON Lines or CSV."
        ) from error
    return _decode(data, path), is_cut


def _too_large(path: Path) -> CalibrationError:
    return CalibrationError(
        f"'{path}' is too large: at most {_MOST_BYTES >> 20} MiB of a file are read, after "
        "decompression, and its first value or row is not complete by then. Keep only a part of "
        "the data, or save it as JSON Lines, with a short record on each line."
    )


def _check_first_value(text: str, path: Path) -> None:
    """Refuse a huge document without parsing it all, which takes several times its size."""
    end = text.find("\n", _skip(text, 0) + _FIRST_VALUE)
    head = text[: end if end >= 0 else text.rfind("\n") + 1]
    try:
        is_complete = next(_values(head, path, is_cut=True), None) is not None
    except CalibrationError:
        return  # it is broken, not large, and reading it says so
    if not is_complete:
        raise _too_large(path)


def _decode(data: bytes, path: Path) -> str:
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8")
    even, odd = data[:4096:2], data[1:4096:2]
    if encoding == "utf-8" and (0 in even) != (0 in odd) and 4 * data[:4096].count(0) > len(odd):
        encoding = "utf-16-be" if 0 in even else "utf-16-le"
    try:
        text, guessed = codecs.getincrementaldecoder(encoding)().decode(data), False
    except UnicodeError:
        text, guessed = data.decode(encoding, "replace"), True
        if encoding == "utf-8" and not re.search(r"[^\x00-\x7f\ufffd]", text):
            text, encoding = data.decode("cp1252", "replace"), "Windows-1252"
    text = text.replace("\ufeff", "").rstrip("\x00\x1a")
    if 20 * (text.count("\x00") + text.count("\ufffd")) > len(text):
        raise CalibrationError(
            f"'{path}' is not text in a known encoding. Save it as UTF-8 text or JSON Lines. In "
            "Python, you can also open it with the datasets library and pass the dataset."
        )
    if guessed:
        warnings.warn(
            f"'{path}' is not valid Unicode, and was read as {encoding}, so some characters may "
            "be wrong. Save it as UTF-8.",
            QuantWarning,
            stacklevel=2,
        )
    return text.replace("\x00", "").replace("\r\n", "\n").replace("\r", "\n")


def _is_json(text: str, path: Path) -> bool:
    """Whether a file under another name is JSON: records or lists, and no prose as after a "[1]".

    Once it has gone on as JSON for long, a fault is damage, which is reported if it is reached.
    """
    count = end = 0
    try:
        for count, (value, stop) in enumerate(_values(text, path), 1):
            if count == 2 and text[_skip(text, end)] not in '{["':
                return False
            if count > 1 and isinstance(value, str) and text.find("\n", end, _skip(text, end)) < 0:
                return False
            if count > _SURE_VALUES or (count > 1 and stop > _SURE_CHARACTERS):
                break
            end = stop
    except CalibrationError:
        if count and _RECORDS.match(text):
            line = text.count("\n", 0, _skip(text, end)) + 1
            warnings.warn(
                f"'{path}' starts as JSON, but line {line} is not, so all of it is read as plain "
                "text. If it is meant to be JSON, mend or remove that line.",
                QuantWarning,
                stacklevel=2,
            )
        return False
    return True


def _skip(text: str, position: int) -> int:
    """Where the next JSON value should start."""
    gap = _BETWEEN_VALUES.match(text, position)
    return position if gap is None else gap.end()


def _values(text: str, path: Path, is_cut: bool = False) -> Iterator[tuple[Any, int]]:
    """JSON values, each with its end: a line each, pretty-printed, or a single document."""
    position = count = 0
    while (position := _skip(text, position)) < len(text):
        try:
            value, position = _JSON.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            if is_cut and getattr(error, "pos", None) == len(text):
                return
            line = text.count("\n", 0, position) + 1
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
            is_sure = count > _SURE_VALUES or (count > 1 and position > _SURE_CHARACTERS)
            raise CalibrationError(
                f"The value that starts on line {line} of '{path}' is not JSON ({cause}). Mend or "
                f"remove it{'' if is_sure else '; if the file is plain text, name it .txt'}."
            ) from None
        count += 1
        yield value, position
