"""Find the header of a CSV or TSV file, and read its rows as records."""

from __future__ import annotations

import csv
import io
import re
import threading
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ...errors import CalibrationError, warn
from ...process import fork_safe
from . import records

_TOP_LINES = 100  # how far down a header is looked for
_JUDGED_ROWS = 1000
# A cell that is really several, joined by a delimiter that the header did not have.
_UNSPLIT = re.compile(r"\A[^\s;|]+[;\t|]\S|\S[;\t|][^\s;|]+\Z")
_FIELD_LIMIT = fork_safe(threading.Lock())


def rows(text: str, path: Path, is_cut: bool) -> Iterator[records.Row]:
    """The rows below the header. If ``is_cut``, the text may end inside one."""
    top = text[: 1 << 16]
    *lines, _ = f"{top}\n".split("\n", len(top) - len(top.lstrip("\n")) + _TOP_LINES)
    line = _header_line(lines, path)
    text, delimiter = text.split("\n", line - 1)[-1], _delimiter(lines[line - 1])
    table, fault = _table(text, delimiter, csv.QUOTE_MINIMAL, line, is_cut)
    if fault and delimiter == "\t":  # many writers of TSV quote nothing
        plain, failed = _table(text, delimiter, csv.QUOTE_NONE, line, is_cut)
        table, fault = (table, fault) if failed else (plain, None)
    header, *table = table or [[]]
    if not records.names_text_field(header) and _hides_text(header, table[:_JUDGED_ROWS]):
        raise CalibrationError(
            f"Line {line} of '{path}' does not name the columns of the rows below it. Start the "
            "file with a header that does, and name the column of text 'text'."
        )
    if len(header) == 1 and records.is_sentence(header[0]):
        header, table = ["text"], [header, *table]
    for cells in table:
        yield records.Row(zip_longest(header, cells), line)
    if fault:
        raise CalibrationError(
            f"'{path}' is not CSV ({fault}). Start the file with a header that names every column "
            "and quote the fields, or save the data as JSON Lines."
        )


def _delimiter(line: str) -> str:
    """The commonest delimiter outside quotes. ``csv.Sniffer`` fails on a single column."""
    line = re.sub('"[^"]*"', "", line)
    common = max(",;\t", key=line.count)
    return "|" if "|" in line and common not in line else common


def _header_line(lines: list[str], path: Path) -> int:
    """The number of the first line with content, or of a later one with more usual field names."""
    filled, quotes = {}, 0
    for number, line in enumerate(lines, 1):
        if not quotes % 2 and not re.fullmatch("sep=.", line):  # Excel's note of its delimiter
            cells = next(csv.reader([line], delimiter=_delimiter(line)))
            if names := [cell.strip() for cell in cells if cell.strip()]:
                filled[number] = names
        quotes += line.count('"')
    first = best = min(filled, default=1)
    if "text" in filled.get(first, ["text"]):
        return first
    for number, names in filled.items():
        known = records.count_known(names)
        if len(names) == 1:
            fits = names == ["text"] and len(filled[first]) == 1 and " " in filled[first][0]
        else:
            fits = known > 1 or len(names) > len(filled[first])
        has_number = not all(any(map(str.isalpha, name)) for name in names)
        if fits and known > records.count_known(filled[best]) and (known > 1 or not has_number):
            best = number
    if best != first:
        warn(f"The header of '{path}' was found on line {best}, and what is above it was skipped.")
    return best


def _hides_text(header: list[str], table: list[list[str]]) -> bool:
    """Whether most of the text is in columns with no name, or the rows have another delimiter."""
    if len(header) == 1:
        return 2 * sum(bool(_UNSPLIT.search(cells[0])) for cells in table) > len(table)
    sizes = [
        len(cell) if name.strip() else -len(cell)
        for cells in table
        for name, cell in zip(header, cells, strict=False)
        if not records.is_label(cell)
    ]
    return sum(sizes) < 0


def _table(
    text: str, delimiter: str, quoting: Any, first_line: int, is_cut: bool
) -> tuple[list[list[str]], str | None]:
    """The rows up to the first malformed one, and what is wrong with that one."""
    source = io.StringIO(text)
    reader = csv.reader(source, delimiter=delimiter, quoting=quoting, strict=True)
    table: list[list[str]] = []
    with _FIELD_LIMIT:  # the limit belongs to the process, and a document can exceed it
        limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))
        try:
            for cells in filter(None, reader):
                if table and len(cells) > len(table[0]):
                    raise csv.Error(f"it has more fields than the header on line {first_line}")
                table.append(cells)
        except csv.Error as error:
            if not is_cut or source.read(1):
                return table, f"line {first_line - 1 + reader.line_num}: {error}"
        finally:
            csv.field_size_limit(limit)
    return table, None
