"""Read a file of text, JSON, JSON Lines or CSV into records, however it was saved."""

from __future__ import annotations

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import re
import threading
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..errors import CalibrationError, QuantWarning, describe

_MOST_BYTES = 1 << 26  # some 15 million tokens: the rest of a corpus is never needed
_OPENERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BETWEEN_VALUES = re.compile(r"(?:[\s,\x1e]|(?:#|//|```).*)*")
_JSON = json.JSONDecoder(strict=False)
_FIELD_LIMIT = threading.Lock()


def records(path: Path) -> Iterator[Any]:
    """The file's JSON values or CSV rows, or else all of its text as one string."""
    text = _decode(_read(path), path)
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    if suffixes & {".json", ".jsonl", ".ndjson"} or _starts_as_json(text):
        return _values(text, path)
    if suffixes & {".csv", ".tsv"}:
        return _rows(text, path)
    return iter([text])


def _read(path: Path) -> bytes:
    try:
        with path.expanduser().open("rb") as raw:
            magic = raw.peek(8)
            opener = next((o for mark, o in _OPENERS.items() if magic.startswith(mark)), None)
            file = raw if opener is None else opener(raw)
            data = file.read(_MOST_BYTES)
            if len(data) < _MOST_BYTES:
                return data
            if ".json" in path.suffixes[-2:]:  # one value, which cannot be read in part
                return data + file.read()
            return data[: data.rfind(b"\n") // 4 * 4] if b"\n" in data else data
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise CalibrationError(
            f"'{path}' cannot be read ({describe(error)}). Give a text or JSON Lines file."
        ) from error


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
            f"'{path}' is not text in a known encoding. Save it as UTF-8 text or JSON Lines, or "
            "open it with the datasets library and pass the dataset."
        )
    if guessed:
        warnings.warn(
            f"'{path}' is not valid Unicode, and was read as {encoding}, so some characters may "
            "be wrong. Save it as UTF-8.",
            QuantWarning,
            stacklevel=2,
        )
    return text.replace("\x00", "").replace("\r\n", "\n").replace("\r", "\n")


def _starts_as_json(text: str) -> bool:
    """Whether a record or a list comes first, and no prose after it, as after a "[1]"."""
    text = text.lstrip()
    try:
        value, end = _JSON.raw_decode(text)
    except ValueError:
        return False
    return isinstance(value, dict | list) and text[_skip(text, end) :][:1] in '{["'


def _skip(text: str, position: int) -> int:
    """Where the next JSON value should start."""
    gap = _BETWEEN_VALUES.match(text, position)
    return position if gap is None else gap.end()


def _values(text: str, path: Path) -> Iterator[Any]:
    """JSON values one after another: a line each, pretty-printed, or a single document."""
    position = 0
    while (position := _skip(text, position)) < len(text):
        try:
            value, position = _JSON.raw_decode(text, position)
        except json.JSONDecodeError as error:
            line = text.count("\n", 0, position) + 1
            raise CalibrationError(
                f"The value that starts on line {line} of '{path}' is not JSON ({error}). "
                "Mend or remove it; if the file is plain text, name it .txt."
            ) from None
        yield value


def _rows(text: str, path: Path) -> Iterator[dict[str, str]]:
    text = re.sub(r"\A\n*(sep=.\n)?", "", text)  # a spreadsheet's note of the delimiter
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    rows, fault = _table(text, delimiter, csv.QUOTE_MINIMAL)
    if fault and delimiter == "\t":  # many writers of TSV quote nothing
        plain, failed = _table(text, delimiter, csv.QUOTE_NONE)
        rows, fault = (rows, fault) if failed else (plain, None)
    yield from rows
    if fault:
        raise CalibrationError(
            f"'{path}' is not CSV ({fault}). Quote its fields, or save the data as JSON Lines."
        )


def _table(text: str, delimiter: str, quoting: Any) -> tuple[list[dict[str, str]], str | None]:
    """The rows up to the first fault, and what that is."""
    reader = csv.DictReader(io.StringIO(text), delimiter=delimiter, quoting=quoting, strict=True)
    rows = []
    with _FIELD_LIMIT:  # the limit belongs to the process, and a document can exceed it
        limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))
        try:
            for row in reader:
                if None in row:
                    raise csv.Error("it has more fields than the header")
                rows.append(row)
        except csv.Error as error:
            return rows, f"line {reader.reader.line_num}: {error}"
        finally:
            csv.field_size_limit(limit)
    return rows, None
