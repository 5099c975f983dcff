"""Pack documents, chats and token ids into samples, until there are enough."""

from __future__ import annotations

import math
import reprlib
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from ...checkpoints.tokenizer import tokenizer_of
from ...errors import CalibrationError, CheckpointError, UsageError, describe
from .batches import Batch
from .inputs import Inputs
from .records import Chat

LENGTH = 512
_MOST_LENGTH = 1 << 17  # for a model that states no limit of its own
CHARACTERS_A_TOKEN = 16  # an upper estimate, so that a long document is not tokenized whole


def well_formed(text: str) -> str:
    """``text`` without the halves of surrogate pairs, which JSON can hold and tokenizers refuse."""
    return text.encode(errors="replace").decode()


def plain_chat(chat: Chat) -> str:
    """A chat as text, for a model with no chat template."""
    return "\n".join(f"{message['role']}: {message['content']}" for message in chat)


class Packer:
    """Joins documents, cuts them into windows of ``length`` tokens, and adds those to ``samples``.

    ``room`` is the number of tokens that are still wanted. It is infinite for all of the data.
    With ``spreads``, a text that is far too long gives windows from all through it.
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any,
        length: int | None,
        windows: int | None,
        longest: int | None = None,
    ) -> None:
        self.model, self._given = model, tokenizer
        self.inputs = Inputs(model, getattr(tokenizer, "pad_token_id", None))
        positions = self.inputs.positions
        if length and positions and length > positions:
            raise CalibrationError(
                f"The model takes at most {positions} tokens at once, not {length}. "
                f"Choose a length of {positions} or less."
            )
        self.length = length or min(LENGTH, positions or LENGTH, longest or LENGTH)
        self.room = math.inf if windows is None else windows * self.length
        self.samples: list[Batch] = []
        self._pending: list[int] = []
        self._separator = ""
        self.spreads = False

    @cached_property
    def tokenizer(self) -> Any:
        """The caller's tokenizer, or else the one stored with the model."""
        if self._given is not None:
            return getattr(self._given, "tokenizer", self._given)  # a processor holds one
        try:
            return tokenizer_of(self.model, self.inputs.config)
        except (UsageError, CheckpointError) as error:
            raise CalibrationError(
                f"Text needs a tokenizer, and {str(error).rstrip('.')}. Save the tokenizer in the "
                "model's folder, or give token ids instead of text, as records with the field "
                "'input_ids'. In Python, you can also pass tokenizer=."
            ) from None

    def _encode(self, text: str, special: bool = False) -> list[int]:
        text = well_formed(text)
        return list(self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"])

    def _encode_start(self, text: str, tokens: float) -> list[int]:
        """More than ``tokens`` tokens from the start of ``text``, or else all."""
        size = int(min(len(text), tokens * CHARACTERS_A_TOKEN))
        while len(ids := self._encode(text[:size])) <= tokens and size < len(text):
            size *= 4
        return ids

    @cached_property
    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before and after a text, which each window gets."""
        bare, framed = self._encode("a"), self._encode("a", special=True)
        start = next((i for i in range(len(framed)) if framed[i : i + len(bare)] == bare), None)
        return ([], []) if start is None else (framed[:start], framed[start + len(bare) :])

    def add_text(self, text: str) -> None:
        """Add the windows that ``text`` completes. Its remainder waits for the next text."""
        if not text.strip():
            return
        text, self._separator = self._separator + text, "" if text.endswith("\n") else "\n\n"
        before, after = self._special_tokens
        body = max(1, self.length - len(before) - len(after))
        ids = self._encode_start(text, self.room * (1 + self.spreads))
        if self.spreads and len(ids) > 2 * self.room > 0:
            count = math.ceil(self.room / self.length)
            for start, end in pairwise(len(text) * part // count for part in range(count + 1)):
                self._add_window(
                    [*before, *self._encode_start(text[start:end], body)[:body], *after]
                )
            return
        ids = self._pending + ids
        end = len(ids) - len(ids) % body
        for start in range(0, end, body):
            self._add_window([*before, *ids[start : start + body], *after])
        self._pending = ids[end:]

    def add_chat(self, chat: Chat) -> None:
        """Add the windows of a chat, which shares none. With no chat template, it is plain text."""
        if not any(message["content"].strip() for message in chat):
            return
        if not getattr(self.tokenizer, "chat_template", None):
            self.add_text(plain_chat(chat))
            return
        try:
            text = self.tokenizer.apply_chat_template(chat, tokenize=False)
            ids = self._encode_start(text, self.room + self.length)
        except Exception as error:
            raise CalibrationError(
                f"The model's chat template refuses the chat {reprlib.repr(chat)} "
                f"({describe(error)}). Mend or remove it."
            ) from error
        for start in range(0, len(ids), self.length):
            self._add_window(ids[start : start + self.length])

    def pair(self, item: Any) -> Batch | None:
        """The sample for ``item``, if it is two texts and the model reads them together."""
        return None

    def finish(self) -> None:
        """Add the last, shorter window."""
        if self._pending:
            before, after = self._special_tokens
            self._add_window([*before, *self._pending, *after])

    def _add_window(self, window: list[int]) -> None:
        if self.room <= 0:
            return
        if self.inputs.positions is None and len(window) > _MOST_LENGTH:
            raise CalibrationError(
                f"A window can have at most {_MOST_LENGTH:,} tokens, not {len(window):,}. "
                f"Choose a shorter length, such as {LENGTH}."
            )
        ids = torch.tensor(window, device="cpu")
        self.samples += self.inputs.of_record({"input_ids": ids, "attention_mask": ids >= 0})
        self.room -= len(window)
