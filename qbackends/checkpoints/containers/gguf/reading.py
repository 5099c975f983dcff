"""A GGUF file, or a set of its shards, under transformers' names and settings."""

from __future__ import annotations

import re
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ....errors import CheckpointError
from ....formats.ggml_blocks import TYPES
from ....formats.gguf import mark_of
from ..base import CONFIG, COUNT_LIMIT, Container, Entry, read_from_file, shards_of
from . import settings, vocabulary
from .header import Header, Metadata, TensorInfo, damaged, read_header
from .names import Names

SUFFIX = ".gguf"
FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def is_gguf(name: str | Path) -> bool:
    return str(name).lower().endswith(SUFFIX)


def choose(place: object, names: Iterable[str], tag: str | None) -> str:
    """The first file of the one model among ``names``, or of the one of a type such as Q4_K_M."""
    models = [n for n in names if is_gguf(n) and not re.search(r"mmproj|imatrix|(^|/)\.", n)]
    firsts = sorted({shards_of(name)[0] for name in models})
    pattern = rf"(^|[^a-z0-9]){re.escape(tag or '')}(-\d{{5}}-of-\d{{5}})?\.gguf$"
    found = [n for n in firsts if not tag or re.search(pattern, n, re.IGNORECASE)]
    if len(found) != 1:
        what = f"{'several' if found else 'no'} GGUF models" + f" of the type {tag!r}" * bool(tag)
        raise CheckpointError(
            f"{place} holds {what}. Name one, as in '{place}:Q4_K_M' or by its file's name: "
            f"it has {', '.join(firsts[:30]) or 'none'}."
        )
    return found[0]


class GgufFile(Container):
    """``file`` is the first shard, which alone has the settings."""

    @property
    def location(self) -> Path:
        return self.folder / str(self.file)

    @cached_property
    def header(self) -> Header:
        """The first shard's, with the tensors of all."""
        first, *rest = headers = [self._shard(name) for name in shards_of(str(self.file))]
        tensors = [info for header in headers for info in header.tensors]
        claimed = [first.values.get(f"split.{key}") for key in ("count", "tensors.count")]
        if claimed[0] not in (None, 0, len(headers)) or claimed[1] not in (None, len(tensors)):
            raise CheckpointError(
                f"{self.location} is one of {claimed[0]} shards, with {claimed[1]} tensors, but "
                f"its name leads to {len(rest) + 1}, with {len(tensors)}. Restore their names, as "
                "in 'model-00001-of-00002.gguf'."
            )
        seen = set()
        for info in tensors:
            if info.name in seen:
                raise damaged(info.file, f"'{info.name}' appears twice")
            seen.add(info.name)
        return first._replace(tensors=tensors)

    def _shard(self, name: str) -> Header:
        if not (self.folder / name).is_file():
            raise CheckpointError(
                f"{self.folder / name}: this shard is missing. Copy or download it again."
            )
        return read_header(self.folder / name)

    @property
    def metadata(self) -> Metadata:
        return Metadata(self.location, self.header.values)

    def rotary_tensors(self) -> dict[str, Tensor]:
        infos = (info for info in self.header.tensors if info.name in settings.ROTARY_TENSORS)
        return {info.name: stored_entry(info).read().float() for info in infos}

    @cached_property
    def _config(self) -> dict[str, Any]:
        shapes = {info.name: info.shape for info in self.header.tensors}
        return settings.to_config(self.metadata, shapes, self.rotary_tensors())

    def settings(self, name: str = CONFIG) -> dict[str, Any] | None:
        if name == "generation_config.json":
            ids = {key: self._config[key] for key in ("bos_token_id", "pad_token_id")}
            return ids | {"eos_token_id": vocabulary.end_tokens(self.metadata) or None}
        return deepcopy(self._config) if name == CONFIG else None

    def settings_file(self, name: str = CONFIG) -> Path:
        return self.location

    def entries(self, base_name: str | None = None) -> dict[str, Entry]:
        width, entries = self._config.get("head_dim", 0), dict[str, Entry]()
        names = Names(self.header.values["general.architecture"], width)
        for info in self.header.tensors:
            if info.name in settings.ROTARY_TENSORS:
                continue
            entry, key = stored_entry(info), names.in_transformers(info.name) or info.name
            if info.type in TYPES:
                key = f"{key.removesuffix('.weight')}.{mark_of(info.type)}"
            rank = 3 if "*" in key else 2 if info.type in TYPES else len(info.shape)
            if len(info.shape) != rank or (rank == 3 and info.shape[0] > COUNT_LIMIT):
                raise damaged(info.file, f"'{info.name}' has the shape {list(info.shape)}")
            if "*" in key:
                entries |= {key.replace("*", str(i)): entry.part(i) for i in range(info.shape[0])}
            else:
                entries[key] = _translated(entry, names)
        return entries

    def companions(
        self, entries: Iterable[Entry], model_type: object, out: Path
    ) -> dict[str, bool]:
        return {}

    def tokenizer(self) -> Any:
        return vocabulary.to_tokenizer(self.metadata)


def stored_entry(info: TensorInfo) -> Entry:
    """A tensor as the file has it. A quantized one is rows of bytes."""
    if info.type not in TYPES and info.type not in FLOAT_TYPES:
        raise CheckpointError(
            f"{info.file}: '{info.name}' has the type {info.type}, which we do not read. "
            "Use the model in another type, such as Q4_K_M."
        )
    dtype = FLOAT_TYPES.get(info.type, torch.uint8)
    shape = (*info.shape[:-1], info.row_bytes // dtype.itemsize)
    return Entry(info.file, info.name, dtype, shape, partial(read_from_file, info.start))


def _translated(entry: Entry, names: Names) -> Entry:
    """A tensor as transformers holds it."""
    order, shift = names.row_order(entry.name, entry.shape[0]), names.shift(entry.name)
    if order is not None:

        def reordered(_: Entry, rows: slice | None) -> Tensor:
            wanted = order[rows or slice(None)]
            first = int(wanted.min())
            return entry.read(slice(first, int(wanted.max()) + 1)).index_select(0, wanted - first)

        return replace(entry, reader=reordered)
    if shift and entry.dtype.is_floating_point:
        return replace(
            entry, dtype=torch.float32, reader=lambda _, r: entry.read(r).float() - shift
        )
    if names.is_transposed(entry.name) and entry.dtype.is_floating_point and len(entry.shape) == 2:
        return replace(
            entry,
            shape=entry.shape[::-1],
            reader=lambda _, rows: entry.read().T[rows or slice(None)].contiguous(),
        )
    return entry
