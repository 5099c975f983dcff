"""Turn calibration or evaluation data, in any form that users have it, into samples."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import CalibrationError
from . import files, records, text
from .batches import Batch
from .inputs import Inputs, as_tensor

Piece = str | records.Chat | Batch

LENGTH = 512
MOST_TOKENS = 10_000_000  # their activations are 160 GB in a model of 1B weights
_MOST_LENGTH = 1 << 17  # for a model that states no limit of its own
_MOST_DEPTH = 256
_SUFFIXES = (".txt", ".json", ".jsonl", ".csv", ".tsv", ".gz", ".bz2", ".xz", ".parquet")


def samples(
    model: nn.Module, data: Any, tokenizer: Any, length: int | None, windows: int | None
) -> list[Batch]:
    """The samples in ``data``, each the arguments of one call to ``model``.

    Text is cut into windows of ``length`` tokens. Of text, files and datasets, only the first
    ``windows`` windows' worth is read. Other model inputs are used whole.
    """
    inputs = Inputs(model, getattr(tokenizer, "pad_token_id", None))
    if length is not None and inputs.positions is not None and length > inputs.positions:
        raise CalibrationError(
            f"The model takes at most {inputs.positions} tokens at once, not {length}. "
            f"Choose a length of {inputs.positions} or less."
        )
    length = length or min(LENGTH, inputs.positions or LENGTH)
    reader = _Reader(inputs, text.Packer(model, tokenizer, length, windows))
    given, is_file = data, _names_a_file(data)
    source = f"'{data}'" if is_file else "The data"
    if is_file:
        data = files.records(Path(data))
    elif isinstance(data, Mapping) and all(hasattr(v, "column_names") for v in data.values()):
        data = data["train"] if "train" in data else list(data.values())  # a DatasetDict
    elif isinstance(data, list | tuple) and data and all(map(_is_listed_file, data)):
        data, is_file = [Path(name) for name in data], True
    elif isinstance(data, tuple):
        data = list(data)  # only a tuple within the data is a call's arguments
    reader.is_corpus = is_file or hasattr(data, "column_names")
    try:
        found = reader.samples(data)
    except CalibrationError as error:
        if not _names_a_file(given) or source in str(error):
            raise
        raise CalibrationError(f"In {source}: {error}") from error
    if not found:
        raise CalibrationError(
            f"{source} is empty: it holds no text and no tokens other than padding. "
            "Give some text, in a field named 'text' if it has fields, or token ids."
        )
    return found


def too_many(length: int, circumstance: str) -> CalibrationError:
    """The error for a request of more than ``MOST_TOKENS``."""
    return CalibrationError(
        f"The samples times their length of {length:,} come to more than the limit of "
        f"{MOST_TOKENS:,} tokens, {circumstance}. Ask for fewer samples or a shorter length: "
        f"64 samples of {LENGTH} tokens are usually enough."
    )


def _too_deep() -> CalibrationError:
    return CalibrationError(
        f"The data is nested more than {_MOST_DEPTH} levels deep, or holds itself. Remove that "
        "part, or give a flat list of texts, chats or records."
    )


def _names_a_file(data: Any) -> bool:
    """Whether ``data`` is a path. A string is one, unless it is prose and no such file exists."""
    if not isinstance(data, str):
        return isinstance(data, os.PathLike)
    if "\n" in data or not data.strip():
        return False
    suffix = os.path.splitext(data)[1][1:]
    path_like = len(data) < 256 and (" " not in data or suffix.isalnum() or os.sep in data)
    return path_like or os.path.exists(data)


def _is_listed_file(item: Any) -> bool:
    """Whether an item of a list is a path. A single word is text there, unless a file has it."""
    if not isinstance(item, str) or not _names_a_file(item):
        return isinstance(item, os.PathLike)
    return item.lower().endswith(_SUFFIXES) or os.path.isfile(item)


class _Reader:
    """Reads nested data. If ``is_corpus``, token ids count towards the limit as text does."""

    def __init__(self, inputs: Inputs, packer: text.Packer) -> None:
        self.inputs, self.packer = inputs, packer
        self.is_corpus = False
        self.guesses = records.Guesses()

    def samples(self, data: Any) -> list[Batch]:
        found: list[Batch] = []
        try:
            pieces = self.read(data, 0)
            is_vast = (self.packer.room or 0) > MOST_TOKENS
            for piece in list(self._bounded(pieces)) if is_vast else pieces:
                if isinstance(piece, str):
                    found += self.windows(self.packer.add_text(piece))
                elif isinstance(piece, list):
                    found += self.windows(self.packer.add_chat(piece))
                else:
                    found.append(piece)
        except RecursionError:
            raise _too_deep() from None
        self.guesses.check()
        return [*found, *self.windows(self.packer.finish())]

    def _bounded(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """Refuse more than ``MOST_TOKENS`` of data, before any of it is tokenized."""
        size = 0
        for piece in pieces:
            if isinstance(piece, Batch):
                size += piece.tokens * self.is_corpus
            elif isinstance(piece, str):
                size += len(piece)
            else:
                size += sum(len(message["content"]) for message in piece)
            if size > MOST_TOKENS:
                raise too_many(self.packer.length, "and the data is longer than that in characters")
            yield piece

    def windows(self, windows: Iterable[list[int]]) -> Iterator[Batch]:
        for window in windows:
            if self.inputs.positions is None and len(window) > _MOST_LENGTH:
                raise CalibrationError(
                    f"A window can have at most {_MOST_LENGTH:,} tokens, not {len(window):,}. "
                    f"Choose a shorter length, such as {LENGTH}."
                )
            ids = torch.tensor(window, device="cpu")
            yield from self.inputs.of_record({"input_ids": ids, "attention_mask": ids >= 0})

    def _counted(self, found: Iterable[Batch]) -> Iterator[Batch]:
        for sample in found:
            if self.is_corpus:
                if self.packer.full:
                    return
                self.packer.count(sample.tokens)
            yield sample

    def read(self, item: Any, depth: int) -> Iterator[Piece]:
        """The texts, chats and samples in one item, which may be a collection of more."""
        if item is None:
            return
        if depth > _MOST_DEPTH:
            raise _too_deep()
        if isinstance(item, str):
            yield item
        elif isinstance(item, os.PathLike):
            yield from self.read(files.records(Path(item)), depth + 1)
        elif hasattr(item, "iterrows"):  # a pandas DataFrame
            yield from self.read((row.dropna().to_dict() for _, row in item.iterrows()), depth + 1)
        elif chat := records.as_chat(item):
            yield chat
        elif isinstance(item, Mapping):
            if self.inputs.takes(item):
                yield from self._counted(self.inputs.of_record(item))
            else:
                yield from self.read(records.content(item, self.guesses), depth + 1)
        elif isinstance(item, tuple) and _holds_tensors(item):
            yield from self._counted(self.inputs.of_tuple(item))
        elif not _holds_tensors(item) and (tensor := as_tensor(item)) is not None:
            long_run = tensor.ndim == 1 and not tensor.is_floating_point()
            step = min(self.packer.length, max(1, tensor.numel()))
            for part in tensor.split(step) if long_run else [tensor]:
                yield from self._counted(self.inputs.of_tensor(part))
        elif isinstance(item, Iterable | torch.utils.data.Dataset) and not isinstance(item, bytes):
            for inner in _items(item):
                if isinstance(inner, list) and _holds_tensors(inner):
                    inner = tuple(inner)  # as a DataLoader gives its tuples
                yield from self.read(inner, depth + 1)
                if self.packer.full:
                    break
        else:
            raise CalibrationError(
                f"{reprlib.repr(item)} ({type(item).__name__}) cannot be read as data. Give "
                "strings, chats, records with a field named 'text', or lists of token ids. In "
                "Python, model inputs, datasets and paths are read too."
            )


def _items(collection: Any) -> Iterable[Any]:
    if isinstance(collection, Iterable):
        return collection
    return (collection[index] for index in range(len(collection)))


def _holds_tensors(item: Any) -> bool:
    return isinstance(item, list | tuple) and bool(item) and isinstance(item[0], Tensor)
