"""Turn documents and chats into windows of tokens."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from torch import nn

from ...errors import CalibrationError, describe
from ...model.mark import ORIGIN
from .records import Chat

_CHARACTERS_A_TOKEN = 16  # generous: what is tokenized at first of a long document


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
        place = vars(self.model).get(ORIGIN, "")  # a hub id alone would lose the revision
        if not os.path.isdir(place):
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
        remedy = "Save the tokenizer in the model's folder, or give" if place else "Give"
        raise CalibrationError(
            f"Text needs a tokenizer, and {cause}. {remedy} token ids instead of text, as records "
            "with the field 'input_ids'. In Python, you can also pass tokenizer=."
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
        ids = self._encode_start(text, self.room)
        before, after = self._frame
        body = max(1, self.length - len(before) - len(after))
        ids, start = self._pending + ids, 0
        while len(ids) - start >= body and not self.full:
            yield self.spend([*before, *ids[start : start + body], *after])
            start += body
        self._pending = [] if self.full else ids[start:]

    def add_chat(self, chat: Chat) -> Iterator[list[int]]:
        """A chat starts a window of its own, in the model's template if it has one."""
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
