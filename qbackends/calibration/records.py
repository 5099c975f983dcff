"""Find the text or the chat in a record."""

from __future__ import annotations

import ast
import json
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..errors import CalibrationError

Chat = list[dict[str, Any]]

_CHAT_FIELDS = ("messages", "conversations", "conversation", "chat")
_TEXT_FIELDS = ("text", "content", "document", "article", "body", "sentence", "code")
_PARTS = (
    *("system", "instruction", "context", "prompt", "question", "problem", "input"),
    *_TEXT_FIELDS,
    *("output", "response", "completion", "chosen", "solution", "answer", "target", "summary"),
)
_UNUSED = {"id", "idx", "index", "label", "meta", "metadata", "source", "timestamp", "url", ""}
_ROLES = {"human": "user", "gpt": "assistant"}
_PROSE = 40  # characters: an unknown field that is shorter is taken for a label


def as_chat(value: Any) -> Chat | None:
    """A list of messages, in OpenAI's or ShareGPT's spelling, as role and content."""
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
            content = "".join(p if isinstance(p, str) else p.get("text") or "" for p in content)
        chat.append({"role": _ROLES.get(role, role), "content": str(content)})
    return chat


def content(record: Mapping[Any, Any]) -> Any:
    """What a record with no token ids holds: a text, a chat or a list of more records."""
    fields = {key: value for key, value in _plain_keys(record).items() if key not in _UNUSED}
    for name in (*_CHAT_FIELDS, "text"):
        if (value := fields.get(name)) and isinstance(value, list | str):
            return _unquoted(value)
    if fields and all(map(_is_indexed, fields.values())):  # pandas' JSON: column, then row
        rows = dict.fromkeys(row for column in fields.values() for row in column)
        return [{name: column.get(row) for name, column in fields.items()} for row in rows]
    if (joined := _joined(fields)) is not None:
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
        raise CalibrationError(
            f"It is not clear where the text is in a record with the fields "
            f"{reprlib.repr(list(record))}. Name that field 'text', or 'messages' for a chat."
        )
    return found[0]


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
    return "\n\n".join([*texts, *filter(_is_prose, others)])


def _is_prose(value: Any) -> bool:
    return isinstance(value, str) and len(value) >= _PROSE and (" " in value or not value.isascii())


def _is_indexed(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(str(key).isdigit() for key in value)


def _unquoted(value: Any) -> Any:
    """A chat that was saved as a string, as a CSV file must; anything else as it is."""
    if isinstance(value, str) and value.startswith("[{"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError):
                return as_chat(parse(value)) or value
    return value


def _plain_keys(record: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in record.items()}
