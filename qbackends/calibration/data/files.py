"""Read a file of text, JSON, JSON Lines or CSV into records, however it was saved."""

from __future__ import annotations

import bz2
import codecs
import gzip
import json
import lzma
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ...errors import CalibrationError, describe, warn
from . import tables

_MOST_BYTES = 1 << 26  # about 15 million tokens, which is more than calibration ever uses
_FIRST_VALUE = 1 << 22  # in a larger file, the first JSON value must end within so many characters
_SURE_VALUES, _SURE_CHARACTERS = 16, 1 << 16  # either is more JSON than a text would start with
# These go by content, since a download is often compressed or unpacked without being renamed.
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh[1-9]": bz2.open, b"\xfd7zXZ": lzma.open}
_BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_BETWEEN_VALUES: Any = re.compile(r"[\s,\x1e]*(?:(?:#|//|```).*[\s,\x1e]*)*")  # always matches
_RECORDS = re.compile(r'[\s\[]*\{\s*"')
_JSON = json.JSONDecoder(strict=False)


class WholeText(str):
    """All that a plain text file holds, as opposed to the text of one record."""


def records(path: Path) -> Iterator[Any]:
    """The file's JSON values or CSV rows, or else all of its text as one string."""
    text, is_cut = _read(path)
    lines = text[: text.rfind("\n") + 1] if is_cut else text
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    named_json = bool(suffixes & {".json", ".jsonl", ".ndjson"})
    is_json = named_json and path.suffix.lower() != ".txt"
    if is_cut and (is_json or _RECORDS.match(text)):
        _check_first_value(lines, path)
    found: Iterable[Any] = [WholeText(text)]
    if is_json or ((named_json or re.match(r"\s*[\[{]", text)) and _is_json(text, path)):
        found = (value for value, _ in _values(lines, path, is_cut))
    elif suffixes & {".csv", ".tsv"}:
        found = tables.rows(lines, path, is_cut)
    is_empty = True
    for record in found:
        is_empty = False
        yield record
    if is_cut and is_empty:
        raise _too_large(path)
    if is_cut:
        warn(f"Only the first {_MOST_BYTES >> 20} MiB of '{path}' were used.")


def _read(path: Path) -> tuple[str, bool]:
    """The text of the first ``_MOST_BYTES`` after decompression, and whether there is more."""
    try:
        with path.expanduser().open("rb") as raw:
            openers = (opener for mark, opener in _OPENERS.items() if re.match(mark, raw.peek(8)))
            file = next(openers, lambda plain: plain)(raw)
            data, is_cut = file.read(_MOST_BYTES), bool(file.read(1))
    except Exception as error:  # each decompressor has errors of its own
        raise CalibrationError(
            f"'{path}' cannot be read ({describe(error)}). Give the path of a whole, readable file "
            "of text, JSON Lines or CSV."
        ) from error
    return _decode(data, path), is_cut


def _decode(data: bytes, path: Path) -> str:
    """``data`` as text with Unix line ends. A few damaged bytes cost a warning, not the file."""
    # A statistical detector would take some valid UTF-8 and Windows-1252 for other code pages.
    encoding: str = json.detect_encoding(data) if data.startswith(_BYTE_ORDER_MARKS) else "utf-8"
    even, odd = data[:4096:2], data[1:4096:2]
    if encoding == "utf-8" and 4 * abs(lead := even.count(0) - odd.count(0)) > len(odd):
        encoding = "utf-16-be" if lead > 0 else "utf-16-le"  # ASCII's high bytes are zero
    try:
        text, is_damaged = codecs.getincrementaldecoder(encoding)().decode(data), False
    except UnicodeError:
        text, is_damaged = data.decode(encoding, "replace"), True
        if encoding == "utf-8" and not re.search(r"[^\x00-\x7f\ufffd]", text):  # no sign of UTF-8
            text, encoding = data.decode("cp1252", "replace"), "Windows-1252"
    text = text.replace("\ufeff", "").rstrip("\x00\x1a")
    if 20 * (text.count("\x00") + text.count("\ufffd")) > len(text):
        raise CalibrationError(
            f"'{path}' is not text in a known encoding. Save it as UTF-8 text or JSON Lines. In "
            "Python, you can also open it with the datasets library and pass the dataset."
        )
    if is_damaged:
        warn(
            f"'{path}' is not valid Unicode, and was read as {encoding}, so some characters may "
            "be wrong. Save it as UTF-8."
        )
    return text.replace("\x00", "").replace("\r\n", "\n").replace("\r", "\n")


def _values(text: str, path: Path, is_cut: bool = False) -> Iterator[tuple[Any, int]]:
    """Each JSON value in ``text`` and where it ends, on one line or pretty-printed."""
    position = count = 0
    while (position := _next_value(text, position)) < len(text):
        try:
            value, position = _JSON.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            if is_cut and getattr(error, "pos", None) == len(text):
                return
            line = text.count("\n", 0, position) + 1
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
            hint = "" if _is_sure(count, position) else "; if the file is plain text, name it .txt"
            raise CalibrationError(
                f"The value that starts on line {line} of '{path}' is not JSON ({cause}). Mend or "
                f"remove it{hint}."
            ) from None
        count += 1
        yield value, position


def _next_value(text: str, position: int) -> int:
    """Where the next JSON value starts, after any commas, comments and Markdown fences."""
    return int(_BETWEEN_VALUES.match(text, position).end())


def _is_sure(values: int, characters: int) -> bool:
    """Whether a file has been JSON for so long that a later fault is damage, not prose."""
    return values > _SURE_VALUES or (values > 1 and characters > _SURE_CHARACTERS)


def _is_json(text: str, path: Path) -> bool:
    """Whether a file with another suffix is JSON, and not prose that starts with, say, "[1]"."""
    count = end = 0
    try:
        for count, (value, stop) in enumerate(_values(text, path), 1):
            start = _next_value(text, end)
            is_quotation = isinstance(value, str) and "\n" not in text[end:start]
            if (count == 2 and text[start] not in '{["') or (count > 1 and is_quotation):
                return False
            if _is_sure(count, stop):
                break
            end = stop
    except CalibrationError:
        if count and _RECORDS.match(text):
            line = text.count("\n", 0, _next_value(text, end)) + 1
            warn(
                f"'{path}' starts as JSON, but line {line} is not, so all of it is read as plain "
                "text. If it is meant to be JSON, mend or remove that line."
            )
        return False
    return True


def _check_first_value(lines: str, path: Path) -> None:
    """Refuse one huge JSON document early, since parsing it takes several times its size."""
    end = lines.find("\n", _next_value(lines, 0) + _FIRST_VALUE)
    try:
        first = next(_values(lines[:end] if end >= 0 else lines, path, is_cut=True), None)
    except CalibrationError:
        return  # it is broken, not large, and reading it will say so
    if first is None:
        raise _too_large(path)


def _too_large(path: Path) -> CalibrationError:
    return CalibrationError(
        f"'{path}' is too large: at most {_MOST_BYTES >> 20} MiB of a file are read, after "
        "decompression, and its first value or row is not complete by then. Keep only a part of "
        "the data, or save it as JSON Lines, with a short record on each line."
    )
