"""Turn calibration or evaluation data, in any form that users have it, into samples."""

from __future__ import annotations

import math
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import CalibrationError
from ...integrations import sentence_transformers
from . import files, records
from .batches import Batch
from .inputs import as_tensor
from .sentences import SentencePacker
from .text import LENGTH, Packer

Piece = str | records.Chat | Batch

MOST_TOKENS = 10_000_000  # their activations are 160 GB in a model of 1B weights
_MOST_DEPTH = 256
_SUFFIXES = (".txt", ".json", ".jsonl", ".csv", ".tsv", ".gz", ".bz2", ".xz", ".parquet")


def samples(
    model: nn.Module,
    data: Any,
    tokenizer: Any,
    length: int | None,
    windows: int | None,
    spread: bool = False,
) -> list[Batch]:
    """The samples in ``data``, each the arguments of one call to ``model``.

    Text is cut into windows of ``length`` tokens. Of text, files and datasets, only the first
    ``windows`` windows' worth is read. Other model inputs are used whole. With ``spread``, one
    long text gives windows from all through it, since its start may have only a topic or two.
    """
    kind = SentencePacker if sentence_transformers.is_model(model) else Packer
    packer = kind(model, tokenizer, length, windows)
    packer.spreads = spread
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
    try:
        _fill(packer, data, is_corpus=is_file or hasattr(data, "column_names"))
    except CalibrationError as error:
        if not _names_a_file(given) or source in str(error):
            raise
        raise CalibrationError(f"In {source}: {error}") from error
    if not packer.samples:
        raise CalibrationError(
            f"{source} is empty: it holds no text and no tokens other than padding. "
            "Give some text, in a field named 'text' if it has fields, or token ids."
        )
    return packer.samples


def too_many(length: int, circumstance: str) -> CalibrationError:
    """The error for a request of more than ``MOST_TOKENS``."""
    return CalibrationError(
        f"The samples times their length of {length:,} come to more than the limit of "
        f"{MOST_TOKENS:,} tokens, {circumstance}. Ask for fewer samples or a shorter length: "
        f"64 samples of {LENGTH} tokens are usually enough."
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


def _fill(packer: Packer, data: Any, is_corpus: bool) -> None:
    """Read until ``packer`` has no room. In a corpus, token ids take up room as text does."""
    unknown = records.UnknownFields()
    try:
        pieces: Iterable[Piece] = _pieces(data, packer, unknown)
        if MOST_TOKENS < packer.room < math.inf:
            pieces = list(_bounded(pieces, packer.length, is_corpus))
        for piece in pieces:
            if isinstance(piece, str):
                packer.add_text(piece)
            elif isinstance(piece, list):
                packer.add_chat(piece)
            else:
                packer.samples.append(piece)
                packer.room -= piece.tokens if is_corpus else 0
            if packer.room <= 0:
                break
    except RecursionError:
        raise CalibrationError(
            f"The data is nested more than {_MOST_DEPTH} levels deep, or holds itself. Remove that "
            "part, or give a flat list of texts, chats or records."
        ) from None
    unknown.check()
    packer.finish()


def _bounded(pieces: Iterable[Piece], length: int, is_corpus: bool) -> Iterator[Piece]:
    """Refuse more than ``MOST_TOKENS`` of data, before any of it is tokenized."""
    size = 0
    for piece in pieces:
        if isinstance(piece, str):
            size += len(piece)
        elif isinstance(piece, list):
            size += sum(len(message["content"]) for message in piece)
        elif is_corpus:
            size += piece.tokens
        if size > MOST_TOKENS:
            raise too_many(length, "and the data is longer than that in characters")
        yield piece


def _pieces(data: Any, packer: Packer, unknown: records.UnknownFields) -> Iterator[Piece]:
    """The texts, chats and samples in nested data. Nothing is read before it is asked for."""
    inputs = packer.inputs

    def read(item: Any, depth: int) -> Iterator[Piece]:
        if depth > _MOST_DEPTH:  # under a raised recursion limit, the C stack would overflow
            raise RecursionError
        if isinstance(item, str):
            yield item
        elif isinstance(item, os.PathLike):
            yield from read(files.records(Path(item)), depth + 1)
        elif hasattr(item, "iterrows"):  # a pandas DataFrame
            yield from read((row.dropna().to_dict() for _, row in item.iterrows()), depth + 1)
        elif depth and (pair := packer.pair(item)):
            yield pair
        elif chat := records.as_chat(item):
            yield chat
        elif isinstance(item, Mapping) and inputs.takes(item):
            yield from inputs.of_record(item)
        elif isinstance(item, Mapping):
            yield from read(records.content(item, unknown), depth + 1)
        elif isinstance(item, tuple) and _holds_tensors(item):
            yield from inputs.of_tuple(item)
        elif not _holds_tensors(item) and (tensor := as_tensor(item)) is not None:
            long_run = tensor.ndim == 1 and not tensor.is_floating_point()
            step = min(packer.length, max(1, tensor.numel()))
            for part in tensor.split(step) if long_run else [tensor]:
                yield from inputs.of_tensor(part)
        elif isinstance(item, Iterable | torch.utils.data.Dataset) and not isinstance(item, bytes):
            for inner in _items(item):
                is_call = isinstance(inner, list) and _holds_tensors(inner)  # from a DataLoader
                yield from read(tuple(inner) if is_call else inner, depth + 1)
        elif item is not None:
            raise CalibrationError(
                f"{reprlib.repr(item)} ({type(item).__name__}) cannot be read as data. Give "
                "strings, chats, records with a field named 'text', or lists of token ids. In "
                "Python, model inputs, datasets and paths are read too."
            )

    return read(data, 0)


def _items(collection: Any) -> Iterable[Any]:
    if isinstance(collection, Iterable):
        return collection
    return (collection[index] for index in range(len(collection)))


def _holds_tensors(item: Any) -> bool:
    return isinstance(item, list | tuple) and bool(item) and isinstance(item[0], Tensor)
