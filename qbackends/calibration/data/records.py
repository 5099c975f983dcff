"""Find the text or the chat in a record."""

from __future__ import annotations

import ast
import json
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from ...errors import CalibrationError

Chat = list[dict[str, Any]]

_CHAT_FIELDS = ("messages", "conversations", "conversation", "chat")
_TEXT_FIELDS = ("text", "content", "document", "article", "body", "sentence", "code")
_PARTS = (  # the fields that are joined into one text, in this order
    *("system", "instruction", "context", "prompt", "question", "problem", "input"),
    *_TEXT_FIELDS,
    *("output", "response", "completion", "chosen", "solution", "answer", "target", "summary"),
)
_UNUSED = {"id", "idx", "index", "label", "meta", "metadata", "source", "timestamp", "url", ""}
_ROLES = {"human": "user", "gpt": "assistant"}
_PROSE = 40  # characters: an unknown field that is shorter is taken for a label
_ALSO_LABELS = {"code", "output", "answer", "target"}  # parts that as often hold a class or an id
_LABEL = re.compile(r"[\W\d_]*|(?a:[\w.:@/+-]{1,39}|(?=\D*\d)[\w.:@/+-]+)")
_TOKEN_FIELD = re.compile(r"tok|input|enc|seq|text|^(ids|data|train|samples?|x)$")


class Row(dict[str, Any]):
    """A row of a table, which knows the line of its header."""

    def __init__(self, cells: Iterable[tuple[str, Any]], header_line: int) -> None:
        super().__init__(cells)
        self.header_line = header_line


class UnknownFields:
    """The values that were read as text from fields with unfamiliar names.

    One value proves little, since a review can be "10/10", so a field is judged on all of them.
    """

    def __init__(self) -> None:
        self.records = 0  # how many have given text, from any field
        self._fields: dict[str, tuple[Mapping[Any, Any], list[str]]] = {}

    def add(self, record: Mapping[Any, Any], name: str, value: Any) -> None:
        values = value if isinstance(value, list) else [value]
        if all(isinstance(item, str) for item in values):
            self._fields.setdefault(name, (record, []))[1].extend(values)

    def check(self) -> None:
        """Refuse a field that gave only ids, numbers or labels. A list of words is text."""
        for name, (record, values) in self._fields.items():
            if all(map(is_label, values)) and not self._is_word_list(record, values):
                cause = f"The field {name!r} holds ids, numbers or labels, such as {values[0]!r}"
                raise _no_text(record, f"{cause}, and no other field was found to hold the text")

    def _is_word_list(self, record: Mapping[Any, Any], values: list[str]) -> bool:
        words = {value for value in values if value.strip().rstrip(".").isalpha()}
        is_all = len(values) >= self.records and not any(map(_is_phrase, record.values()))
        return is_all and len(words) >= 0.9 * len(values)


def _no_text(record: Mapping[Any, Any], cause: str, more: str = "") -> CalibrationError:
    if isinstance(record, Row):
        more = f" Line {record.header_line} was read as the header; if it is not one, replace it."
    return CalibrationError(
        f"{cause} in a record with the fields {reprlib.repr(list(record))}. Put the text, as a "
        f"string, in a field named 'text', or a chat in one named 'messages'.{more}"
    )


def count_known(names: Iterable[str]) -> int:
    """How many of ``names`` are usual names of fields."""
    return len({name.strip().lower() for name in names} & {*_CHAT_FIELDS, *_PARTS, *_UNUSED})


def names_text_field(names: Iterable[str]) -> bool:
    """Whether one of ``names`` says beyond doubt where the text is."""
    return any(name.strip().lower() in (*_CHAT_FIELDS, "text") for name in names)


def is_label(text: str) -> bool:
    """Whether ``text`` could be a number, a date, an id or a one-word label."""
    return bool(_LABEL.fullmatch(text.strip()))


def is_sentence(text: str) -> bool:
    """Whether ``text`` is a sentence, and so not a column's name. A question can be a name."""
    is_long = _is_prose(text) or (_is_phrase(text) and text.endswith((".", "!")))
    return is_long and not text.rstrip().endswith(("?", ":"))


def as_chat(value: Any) -> Chat | None:
    """OpenAI's or ShareGPT's messages as ``role`` and ``content``, or None if it is no chat."""
    if not isinstance(value, list | tuple) or not all(isinstance(v, Mapping) for v in value):
        return None
    messages = [_plain_keys(message) for message in value]
    has_roles = all(message.keys() & {"role", "from"} for message in messages)
    if not has_roles or not any(message.keys() & {"content", "value"} for message in messages):
        return None
    chat = []
    for message in messages:
        role = str(message.get("role") or message.get("from")).strip().lower()
        content = message.get("content") or message.get("value") or ""
        if isinstance(content, list):
            content = "".join(map(_part_text, content))
        chat.append({"role": _ROLES.get(role, role), "content": str(content)})
    return chat


def _part_text(part: Any) -> str:
    text = (part.get("text") or "") if isinstance(part, Mapping) else part
    if not isinstance(text, str):
        raise CalibrationError(
            f"A chat message's content holds {reprlib.repr(part)}, which is not text. Make the "
            "content a string; token ids belong in a record's field 'input_ids'."
        )
    return text


def content(record: Mapping[Any, Any], unknown: UnknownFields) -> Any:
    """What a record with no token ids holds: a text, a chat or a list of more records."""
    fields = {key: value for key, value in _plain_keys(record).items() if key not in _UNUSED}
    for name in (*_CHAT_FIELDS, "text"):
        if (value := fields.get(name)) and isinstance(value, list | str):
            unknown.records += 1
            return _unquoted(value)
    if fields and all(map(_is_indexed, fields.values())):  # pandas saves column by column
        rows = dict.fromkeys(row for column in fields.values() for row in column)
        return [{name: column.get(row) for name, column in fields.items()} for row in rows]
    if (joined := _joined(fields)) is not None:
        unknown.records += 1
        if _has_only_labels(fields) and isinstance(joined, str):
            unknown.add(record, next(name for name in _PARTS if fields.get(name)), joined)
        return joined
    values = [value for value in fields.values() if value]
    if len(values) == 1 and isinstance(values[0], Mapping):
        return values[0]
    found: list[Any] = [v for v in values if isinstance(v, list) and isinstance(v[0], Mapping)]
    blank = any(not fields[name] for name in fields.keys() & {*_CHAT_FIELDS, *_PARTS})
    if not values or (blank and not found):
        return [value for value in values if _is_prose(value)]
    found = found or [fields[name] for name in _TEXT_FIELDS if isinstance(fields.get(name), list)]
    found = found or [value for value in values if isinstance(value, str | list)]
    if len(found) != 1:
        raise _no_text(record, "It is not clear where the text is")
    name = next(name for name, value in fields.items() if value is found[0])
    if name not in _TEXT_FIELDS:
        if _holds_integers(found[0]) and not _TOKEN_FIELD.search(name):
            more = " If the numbers are token ids, name their field 'input_ids'."
            raise _no_text(record, f"The field {name!r} holds numbers, and there is no text", more)
        unknown.add(record, name, found[0])
    unknown.records += isinstance(found[0], str)
    return found[0]


def _holds_integers(value: Any) -> bool:
    """Whether a list, or a list of lists, starts with an integer."""
    first = value[0]
    return isinstance(first[0] if isinstance(first, list) and first else first, int)


def _has_only_labels(fields: Mapping[str, Any]) -> bool:
    """Whether the known parts of a record are no more than a class or an id."""
    parts = {name: fields[name] for name in _PARTS if fields.get(name)}
    return parts.keys() <= _ALSO_LABELS and all(
        isinstance(part, str) and is_label(part) for part in parts.values()
    )


def _joined(fields: Mapping[str, Any]) -> str | Chat | None:
    """The known parts of a record in their usual order, and then any other prose that it has."""
    parts = [_unquoted(fields[name]) for name in _PARTS if fields.get(name)]
    chat = [message for part in parts for message in as_chat(part) or ()]
    texts = [part for part in parts if isinstance(part, str)]
    if chat:
        said = {message["content"] for message in chat}
        return [*({"role": "user", "content": text} for text in texts if text not in said), *chat]
    if not texts:
        return None
    others = (value for name, value in fields.items() if name not in (*_PARTS, "rejected"))
    is_text = _is_phrase if _has_only_labels(fields) else _is_prose
    return "\n\n".join([*texts, *filter(is_text, others)])


def _is_phrase(value: Any) -> bool:
    return isinstance(value, str) and not is_label(value)


def _is_prose(value: Any) -> bool:
    return isinstance(value, str) and len(value) >= _PROSE and (" " in value or not value.isascii())


def _is_indexed(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(str(key).isdigit() for key in value)


def _unquoted(value: Any) -> Any:
    """The chat in a string, which is how a CSV file stores one. Other values are unchanged."""
    if isinstance(value, str) and value.startswith("[{"):
        for parse in (json.loads, ast.literal_eval):
            try:
                parsed = parse(value)
            except (ValueError, SyntaxError, TypeError, MemoryError):
                continue  # if neither parses it, it is plain text
            return as_chat(parsed) or value
    return value


def _plain_keys(record: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in record.items()}
