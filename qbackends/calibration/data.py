"""Data as users have it, turned into samples."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import CalibrationError
from . import files, records, text
from .batches import Batch
from .inputs import Inputs, as_tensor

LENGTH = 512
_SUFFIXES = (".txt", ".json", ".jsonl", ".csv", ".tsv", ".gz", ".bz2", ".xz", ".parquet")


def samples(
    model: nn.Module, data: Any, tokenizer: Any, length: int | None, windows: int | None
) -> list[Batch]:
    """Read ``data``, or raise CalibrationError.

    Text is cut into windows of ``length`` tokens. Of text, files and datasets, only the first
    ``windows`` windows' worth is read. Other model inputs are used whole.
    """
    inputs = Inputs(model, getattr(tokenizer, "pad_token_id", None))
    if length is not None and inputs.positions is not None and length > inputs.positions:
        raise CalibrationError(
            f"The model takes at most {inputs.positions} tokens at once, not {length}. "
            "Choose a shorter length."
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
        found = [*reader.read(data), *reader.windows(reader.packer.finish())]
    except CalibrationError as error:
        if not _names_a_file(given) or source in str(error):
            raise
        raise CalibrationError(f"In {source}: {error}") from error
    if not found:
        raise CalibrationError(
            f"{source} is empty: it holds no text and no tokens other than padding. "
            'Pass text or token ids; to calibrate with no data, pass "self".'
        )
    return found


def _names_a_file(data: Any) -> bool:
    """A string is a path, unless it reads as prose and no such file exists."""
    if not isinstance(data, str):
        return isinstance(data, os.PathLike)
    if "\n" in data or not data.strip():
        return False
    suffix = os.path.splitext(data)[1][1:]
    path_like = len(data) < 256 and (" " not in data or suffix.isalnum() or os.sep in data)
    return path_like or os.path.exists(data)


def _is_listed_file(item: Any) -> bool:
    """Among several strings, a single word is text too, so a path needs more evidence."""
    if not isinstance(item, str) or not _names_a_file(item):
        return isinstance(item, os.PathLike)
    return item.lower().endswith(_SUFFIXES) or os.path.isfile(item)


class _Reader:
    def __init__(self, inputs: Inputs, packer: text.Packer) -> None:
        self.inputs, self.packer = inputs, packer
        self.is_corpus = False

    def windows(self, windows: Iterable[list[int]]) -> Iterator[Batch]:
        for window in windows:
            ids = torch.tensor(window, device="cpu")
            yield from self.inputs.of_record({"input_ids": ids, "attention_mask": ids >= 0})

    def _counted(self, found: Iterable[Batch]) -> Iterator[Batch]:
        for sample in found:
            if self.is_corpus:
                if self.packer.full:
                    return
                self.packer.count(sample.tokens)
            yield sample

    def read(self, item: Any) -> Iterator[Batch]:
        """The samples in one item, which may be a collection of more."""
        if item is None:
            return
        if isinstance(item, str):
            yield from self.windows(self.packer.add_text(item))
        elif isinstance(item, os.PathLike):
            yield from self.read(files.records(Path(item)))
        elif hasattr(item, "iterrows"):  # a pandas DataFrame
            yield from self.read(row.dropna().to_dict() for _, row in item.iterrows())
        elif chat := records.as_chat(item):
            yield from self.windows(self.packer.add_chat(chat))
        elif isinstance(item, Mapping):
            if self.inputs.takes(item):
                yield from self._counted(self.inputs.of_record(item))
            else:
                yield from self.read(records.content(item))
        elif isinstance(item, tuple) and _holds_tensors(item):
            yield from self._counted(self.inputs.of_tuple(item))
        elif not _holds_tensors(item) and (tensor := as_tensor(item)) is not None:
            long_run = tensor.ndim == 1 and not tensor.is_floating_point()
            for part in tensor.split(self.packer.length) if long_run else [tensor]:
                yield from self._counted(self.inputs.of_tensor(part))
        elif isinstance(item, Iterable | torch.utils.data.Dataset) and not isinstance(item, bytes):
            for inner in _items(item):
                if isinstance(inner, list) and _holds_tensors(inner):
                    inner = tuple(inner)  # as a DataLoader gives its tuples
                yield from self.read(inner)
                if self.packer.full:
                    break
        else:
            raise CalibrationError(
                f"{reprlib.repr(item)} ({type(item).__name__}) cannot be read as data. Pass token "
                "ids, model inputs, strings, chats, a dataset, or the path of a file."
            )


def _items(collection: Any) -> Iterable[Any]:
    if isinstance(collection, Iterable):
        return collection
    return (collection[index] for index in range(len(collection)))


def _holds_tensors(item: Any) -> bool:
    return isinstance(item, list | tuple) and bool(item) and isinstance(item[0], Tensor)
