"""The container interface: where a checkpoint is stored, whatever format its layers are in."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import CheckpointError
from ...integrations.generation import load_tokenizer
from ...weight import FLOATS, row_blocks

CONFIG = "config.json"
SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5})(\.\w+)")
COUNT_LIMIT = 10_000
"""The most layers, experts or the like that a checkpoint may claim."""


@dataclass(frozen=True, eq=False)
class Entry:
    """A stored tensor that has not been read yet. Its bytes are known to be in its file."""

    file: Path
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    reader: Callable[[Entry, slice | None], Tensor] = field(repr=False)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"'{self.name}' ({str(self.dtype).removeprefix('torch.')} {list(self.shape)})"

    def read(self, rows: slice | None = None) -> Tensor:
        """A new tensor on the CPU: all of this one, or a range of its first dimension."""
        return self.reader(self, rows)

    def part(self, index: int) -> Entry:
        """One item along the first dimension."""

        def read(_: Entry, rows: slice | None) -> Tensor:
            return self.read(slice(index, index + 1))[0][rows or slice(None)]

        return Entry(self.file, f"{self.name}[{index}]", self.dtype, self.shape[1:], read)

    def blocks(self) -> Iterable[slice | None]:
        """The ``rows`` with which to read all of it, a small part at a time."""
        return row_blocks(self.shape[0], math.prod(self.shape[1:])) if self.shape else [None]


def read_from_file(offset: int, entry: Entry, rows: slice | None) -> Tensor:
    """The reader of an entry whose values lie in order, from ``offset`` on."""
    shape = entry.shape
    if rows is not None:
        start, stop, _ = rows.indices(shape[0])
        offset += start * math.prod(shape[1:]) * entry.dtype.itemsize
        shape = (stop - start, *shape[1:])
    tensor = torch.empty(shape, dtype=entry.dtype, device="cpu")
    try:
        with entry.file.open("rb") as stream:
            stream.seek(offset)
            count = stream.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
    except OSError as error:
        raise CheckpointError(f"{entry.file}: cannot read {entry}: {error}") from error
    if count != tensor.nbytes:
        raise CheckpointError(f"{entry.file}: {entry} was truncated while it was being read.")
    return tensor


@dataclass
class Container(ABC):
    """A checkpoint's settings, tensors and companion files. ``open_container`` finds one.

    Settings are JSON tables under the names that transformers gives their files, such as
    "config.json". A container that has no such files translates its own metadata to them.

    Attributes:
        folder: the local folder that the checkpoint lies in.
        file: the name of the weights file, if one was named. It may lie among unrelated ones.
        repo: the hub id, if the checkpoint came from the hub.
    """

    folder: Path
    file: str | None = None
    repo: str | None = None

    @property
    def location(self) -> Path:
        """The path that stands for the checkpoint in messages, and that leads to its tokenizer."""
        return self.folder

    def tokenizer(self) -> Any:
        """The tokenizer that goes with the weights."""
        return load_tokenizer(self.folder)

    @abstractmethod
    def settings(self, name: str = CONFIG) -> dict[str, Any] | None:
        """A new copy of the settings ``name``, or None if there are none."""

    @abstractmethod
    def settings_file(self, name: str = CONFIG) -> Path:
        """The file to name in a message about the settings ``name``."""

    @abstractmethod
    def entries(self, base_name: str | None = None) -> dict[str, Entry]:
        """Every stored tensor. ``base_name`` is what the settings call the weights, if they do."""

    @abstractmethod
    def companions(
        self, entries: Iterable[Entry], model_type: object, out: Path
    ) -> dict[str, bool]:
        """The files in ``folder`` besides the settings and the weights that hold ``entries``.

        Each comes with whether it belongs in a copy of the model that is written to ``out``.
        A subfolder that holds another model of the same ``model_type`` does not.
        """


def shards_of(name: str) -> list[str]:
    """The names of all the files that belong with this one, in order."""
    if (match := SHARD.fullmatch(name)) is None or not int(match[3]):
        return [name]
    stem, _, total, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{total}{suffix}" for number in range(1, int(total) + 1)]


def not_finite(values: Tensor) -> str | None:
    """The word "NaN" or "inf", if ``values`` holds one."""
    # A sum is many times quicker than a test of each value, but may overflow.
    if values.dtype not in FLOATS or math.isfinite(values.sum()) or bool(values.isfinite().all()):
        return None
    return "NaN" if bool(values.isnan().any()) else "inf"


def spoils(name: str, found: str) -> bool:
    """Whether the value ``found`` in the tensor ``name`` would spoil every output.

    Loading and saving refuse the same ones. Bounds and masks are infinite by design, and an unused
    tensor may never have been set.
    """
    role = name.rpartition(".")[2]
    return role.endswith(("weight", "_proj")) or (role, found) == ("bias", "NaN")
