"""Make samples for a model of sentence-transformers, which reads each text alone."""

from __future__ import annotations

import re
import reprlib
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import CalibrationError, Error, describe
from ...integrations import sentence_transformers
from .batches import Batch
from .files import WholeText
from .records import Chat
from .text import CHARACTERS_A_TOKEN, Packer, plain_chat, well_formed


class SentencePacker(Packer):
    """Makes each text a sample, with the model's own tokenizer, prompt and limit on length.

    Texts are never joined: every token of an encoder sees the whole input, so a window of several
    would give activations that ``encode`` never does.
    """

    def __init__(self, model: Any, tokenizer: Any, length: int | None, windows: int | None) -> None:
        limit = model.max_seq_length
        self.limit = limit if isinstance(limit, int) else None
        if length and self.limit and length > self.limit:
            raise CalibrationError(
                f"The model reads at most {self.limit} tokens of a text, not {length}. Choose a "
                f"length of {self.limit} or less, or raise the model's max_seq_length."
            )
        inner: nn.Module | None = model.transformers_model
        super().__init__(model if inner is None else inner, tokenizer, length, windows, self.limit)
        self.model, self.takes_pairs = model, sentence_transformers.takes_pairs(model)

    def add_text(self, text: str) -> None:
        """Add ``text``, or each line of a text file. A text that is too long is cut in halves."""
        lines = re.finditer(".+", text) if isinstance(text, WholeText) else None
        for line in [text] if lines is None else (match[0] for match in lines):
            if self.room <= 0:
                break
            self._add_parts(line.strip())

    def _add_parts(self, text: str) -> None:
        if not text or self.room <= 0:
            return
        if len(text) <= self.length * CHARACTERS_A_TOKEN:
            sample = self._sample(well_formed(text))
            if sample.tokens <= self.length and sample.tokens != self.limit:  # it was not truncated
                self.samples.append(sample)
                self.room -= sample.tokens
                return
        if not (middle := len(text) // 2):
            raise CalibrationError(
                f"A length of {self.length} tokens leaves no room for text beside the model's "
                "prompt and special tokens. Raise the length, or the model's max_seq_length."
            )
        middle = max(text.rfind(" ", middle // 2, middle + 1), 0) or middle
        self._add_parts(text[:middle].strip())
        self._add_parts(text[middle:].strip())

    def add_chat(self, chat: Chat) -> None:
        if any(message["content"].strip() for message in chat):
            self.add_text(plain_chat(chat))

    def pair(self, item: Any) -> Batch | None:
        is_pair = isinstance(item, list | tuple) and len(item) == 2
        if self.takes_pairs and is_pair and all(isinstance(text, str) for text in item):
            return self._sample((well_formed(item[0]), well_formed(item[1])))
        return None

    def _sample(self, text: str | tuple[str, str]) -> Batch:
        try:
            features = sentence_transformers.features(self.model, text)
        except Error:
            raise
        except Exception as error:
            raise CalibrationError(
                f"The model cannot read the text {reprlib.repr(text)} ({describe(error)}). Give "
                "texts that its own encode or predict takes with no other argument."
            ) from error
        tensors = (value for value in features.values() if isinstance(value, Tensor))
        return Batch((features,), joins=all(t.ndim == 2 and len(t) == 1 for t in tensors))

    def finish(self) -> None:
        """Put the samples that came as token ids in a dict too, with the mask for pooling."""
        for index, sample in enumerate(self.samples):
            if "input_ids" in sample.kwargs:
                mask = {"attention_mask": torch.ones_like(sample.kwargs["input_ids"])}
                self.samples[index] = Batch((mask | sample.kwargs,), joins=sample.joins)
