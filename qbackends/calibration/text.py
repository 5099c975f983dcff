"""Turn documents and chats into windows of tokens."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from torch import nn

from ..errors import CalibrationError, describe

Chat = list[dict[str, Any]]

_CHAT_FIELDS = ("messages", "conversations", "conversation", "chat", "chosen")
_TEXT_FIELDS = ("text", "content", "document", "article", "body", "sentence", "code")
_TURN_FIELDS = (
    *("system", "instruction", "context", "prompt", "question", "input"),
    *("output", "response", "completion", "answer"),
)
_LABELS = {"id", "idx", "index", "label", "meta", "metadata", "source", "timestamp", "url", ""}
_ROLES = {"human": "user", "gpt": "assistant"}
_CHARACTERS_A_TOKEN = 16  # generous: what is tokenized at first of a long document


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


def in_record(record: Mapping[Any, Any]) -> Any:
    """What a record with no token ids holds: a text, a chat or a list of more records."""
    fields = {key: value for key, value in _plain_keys(record).items() if key not in _LABELS}
    for name in (*_CHAT_FIELDS, *_TEXT_FIELDS):
        if isinstance(fields.get(name), list | str if name in _TEXT_FIELDS else list):
            return fields[name]
    turns = [fields[name] for name in _TURN_FIELDS if fields.get(name)]
    if turns and all(isinstance(turn, str) for turn in turns):
        return "\n\n".join(turns)
    if turns and all(map(as_chat, turns)):
        return [message for turn in turns for message in turn]
    if not any(fields.values()) or (fields.keys() & {*_CHAT_FIELDS, *_TEXT_FIELDS} and not turns):
        return ""
    values = list(fields.values())
    if len(values) == 1 and isinstance(values[0], Mapping):
        return values[0]
    found: list[Any] = [
        v for v in values if isinstance(v, list) and v and isinstance(v[0], Mapping)
    ] or [value for value in values if isinstance(value, str | list)]
    if len(found) != 1:
        raise CalibrationError(
            f"It is not clear where the text is in a record with the fields "
            f"{reprlib.repr(list(record))}. Name that field 'text', or 'messages' for a chat."
        )
    return found[0]


def _plain_keys(record: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in record.items()}


class Packer:
    """Joins documents and cuts them into windows, up to a number of windows' worth of tokens."""

    def __init__(self, model: nn.Module, tokenizer: Any, length: int, windows: int | None) -> None:
        self.model, self._given, self.length = model, tokenizer, length
        self.room = None if windows is None else windows * length
        self._pending: list[int] = []
        self._joint = ""

    @cached_property
    def tokenizer(self) -> Any:
        """The caller's, or else the one stored with the model."""
        if self._given is not None:
            return getattr(self._given, "tokenizer", self._given)  # a processor holds one
        place = getattr(getattr(self.model, "config", None), "_name_or_path", "")
        cause = "the model names no folder that holds one"
        if place:
            try:
                from transformers import AutoTokenizer

                tokenizer = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
                # With no files, transformers builds one that knows only its special tokens.
                if len(tokenizer) > len(tokenizer.all_special_ids) + 1:
                    return tokenizer
                cause = f"'{place}' holds none"
            except Exception as error:
                cause = f"none loads from '{place}' ({describe(error).splitlines()[0]})"
        raise CalibrationError(
            f"Text needs a tokenizer, and {cause}. Pass tokenizer=, or token ids instead of text."
        )

    @property
    def full(self) -> bool:
        return self.room is not None and self.room <= 0

    def _encode(self, text: str, special: bool = False) -> list[int]:
        text = text.encode(errors="replace").decode()  # JSON can hold half a surrogate pair
        ids = self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]
        return list(ids)

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before and after a text, which each window gets."""
        bare, framed = self._encode("a"), self._encode("a", special=True)
        start = next((i for i in range(len(framed)) if framed[i : i + len(bare)] == bare), None)
        return ([], []) if start is None else (framed[:start], framed[start + len(bare) :])

    def add_text(self, text: str) -> Iterator[list[int]]:
        """The windows that ``text`` completes."""
        if self.full or not text.strip():
            return
        text, self._joint = self._joint + text, "" if text.endswith("\n") else "\n\n"
        size = len(text) if self.room is None else self.room * _CHARACTERS_A_TOKEN
        while len(ids := self._encode(text[:size])) <= (self.room or 0) and size < len(text):
            size *= 4
        before, after = self._frame
        body = max(1, self.length - len(before) - len(after))
        ids, start = self._pending + ids, 0
        while len(ids) - start >= body and not self.full:
            yield self.spend([*before, *ids[start : start + body], *after])
            start += body
        self._pending = [] if self.full else ids[start:]

    def add_chat(self, chat: Chat) -> Iterator[list[int]]:
        """A chat starts a window of its own, in the model's template if it has one."""
        if not any(message["content"].strip() for message in chat):
            return
        if not getattr(self.tokenizer, "chat_template", None):
            yield from self.add_text("\n".join(f"{m['role']}: {m['content']}" for m in chat))
            return
        try:
            ids = self._encode(self.tokenizer.apply_chat_template(chat, tokenize=False))
        except Exception as error:
            raise CalibrationError(
                f"The model's chat template refuses the chat {reprlib.repr(chat)} "
                f"({describe(error)}). Mend or remove it."
            ) from error
        for start in range(0, len(ids), self.length):
            if not self.full:
                yield self.spend(ids[start : start + self.length])

    def finish(self) -> Iterator[list[int]]:
        """The last, shorter window."""
        if self._pending and not self.full:
            yield self.spend([*self._frame[0], *self._pending, *self._frame[1]])

    def spend(self, window: list[int]) -> list[int]:
        self.count(len(window))
        return window

    def count(self, tokens: int) -> None:
        if self.room is not None:
            self.room -= tokens
