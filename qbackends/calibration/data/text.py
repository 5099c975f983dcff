"""Turn documents and chats into windows of tokens."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from torch import nn

from ...errors import CalibrationError, UsageError, describe
from ...integrations.generation import load_tokenizer
from ...model.mark import ORIGIN
from .records import Chat

_CHARACTERS_A_TOKEN = 16  # an upper estimate, so that a long document is not tokenized whole


class Packer:
    """Joins documents and cuts them into windows of ``length`` tokens.

    ``room`` is the number of tokens that are still wanted, or None for all of the data.
    """

    def __init__(self, model: nn.Module, tokenizer: Any, length: int, windows: int | None) -> None:
        self.model, self._given, self.length = model, tokenizer, length
        self.room = None if windows is None else windows * length
        self._pending: list[int] = []
        self._separator = ""

    @cached_property
    def tokenizer(self) -> Any:
        """The caller's tokenizer, or else the one stored with the model."""
        if self._given is not None:
            return getattr(self._given, "tokenizer", self._given)  # a processor holds one
        place = vars(self.model).get(ORIGIN, "")  # a hub id alone would lose the revision
        if not os.path.isdir(place):
            place = getattr(getattr(self.model, "config", None), "name_or_path", "")
        cause = "the model names no folder that holds one. Give"
        if place:
            try:
                return load_tokenizer(place)
            except UsageError as error:
                cause = f"{error}. Save the tokenizer in the model's folder, or give"
        raise CalibrationError(
            f"Text needs a tokenizer, and {cause} token ids instead of text, as records with the "
            "field 'input_ids'. In Python, you can also pass tokenizer=."
        )

    @property
    def full(self) -> bool:
        return self.room is not None and self.room <= 0

    def _encode(self, text: str, special: bool = False) -> list[int]:
        text = text.encode(errors="replace").decode()  # JSON can hold half a surrogate pair
        ids = self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]
        return list(ids)

    def _encode_start(self, text: str, tokens: int | None) -> list[int]:
        """More than ``tokens`` tokens from the start of ``text``, or else all."""
        size = len(text) if tokens is None else tokens * _CHARACTERS_A_TOKEN
        while len(ids := self._encode(text[:size])) <= (tokens or 0) and size < len(text):
            size *= 4
        return ids

    @cached_property
    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before and after a text, which each window gets."""
        bare, framed = self._encode("a"), self._encode("a", special=True)
        start = next((i for i in range(len(framed)) if framed[i : i + len(bare)] == bare), None)
        return ([], []) if start is None else (framed[:start], framed[start + len(bare) :])

    def add_text(self, text: str) -> Iterator[list[int]]:
        """The windows that ``text`` completes."""
        if self.full or not text.strip():
            return
        ids = self._encode_start(self._separator + text, self.room)
        self._separator = "" if text.endswith("\n") else "\n\n"
        before, after = self._special_tokens
        body = max(1, self.length - len(before) - len(after))
        ids, start = self._pending + ids, 0
        while len(ids) - start >= body and not self.full:
            yield self._emit([*before, *ids[start : start + body], *after])
            start += body
        self._pending = [] if self.full else ids[start:]

    def add_chat(self, chat: Chat) -> Iterator[list[int]]:
        """The windows of a chat, which shares none. With no chat template, it is plain text."""
        if self.full or not any(message["content"].strip() for message in chat):
            return
        if not getattr(self.tokenizer, "chat_template", None):
            yield from self.add_text("\n".join(f"{m['role']}: {m['content']}" for m in chat))
            return
        try:
            text = self.tokenizer.apply_chat_template(chat, tokenize=False)
            ids = self._encode_start(text, self.room and self.room + self.length)
        except Exception as error:
            raise CalibrationError(
                f"The model's chat template refuses the chat {reprlib.repr(chat)} "
                f"({describe(error)}). Mend or remove it."
            ) from error
        for start in range(0, len(ids), self.length):
            if not self.full:
                yield self._emit(ids[start : start + self.length])

    def finish(self) -> Iterator[list[int]]:
        """The last, shorter window."""
        if self._pending and not self.full:
            before, after = self._special_tokens
            yield self._emit([*before, *self._pending, *after])

    def _emit(self, window: list[int]) -> list[int]:
        self.count(len(window))
        return window

    def count(self, tokens: int) -> None:
        if self.room is not None:
            self.room -= tokens
