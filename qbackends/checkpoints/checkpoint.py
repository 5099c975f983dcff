"""A stored checkpoint: its settings, its format, and its tensors grouped into layers."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import CheckpointError, Error, describe
from ..formats import Format, Settings, registry
from ..formats.own import OwnFormat
from ..model.request import matches
from ..trial import is_out_of_memory
from ..weight import FLOATS, QuantWeight
from .containers import Entry, Hub, locate_config, open_container
from .containers.base import COUNT_LIMIT, not_finite, spoils
from .containers.folder import ADAPTER
from .containers.jsonfile import read_json, tidied

UNAPPLIED_ADAPTER = (
    "It holds a PEFT adapter, which is not applied: these are the base model's weights. "
    "Add the adapter with peft.PeftModel.from_pretrained(model, folder)."
)

_SETTINGS_FILES = ("quant_config.json", "quantize_config.json")
_SECTIONS = ("quantization_config", "compression_config", "quantization")
_TOP_LEVEL = ("wbits", "groupsize", "quantization_bit")


def dotted(*parts: object) -> str:
    """A name from its parts. The root module's name is empty."""
    return ".".join(text for part in parts if (text := str(part)))


class Layer(Mapping[str, Tensor]):
    """A stored quantized layer. Looking a tensor up reads it."""

    def __init__(self, name: str, format: Format, settings: Settings) -> None:
        self.name, self.format, self.settings = name, format, replace(settings, layer=name)
        self.entries: dict[str, Entry] = {}

    def __getitem__(self, suffix: str) -> Tensor:
        return self.entries[suffix].read()

    def __contains__(self, suffix: object) -> bool:
        return suffix in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def outputs(self) -> int:
        for name in self.format.row_tensors:
            if name in self and len(self.entries[name].shape) > 1:
                return self.entries[name].shape[0]
        with self._explained():
            found = self.format.outputs(self)
        return self.decode().out_features if found is None else found

    def decode(
        self, in_features: int | None = None, device: torch.device | None = None
    ) -> QuantWeight:
        """Read and check the weight. It is repacked on ``device``, as a GPU does that faster."""
        tensors = dict(self)
        # Some accelerators have no float64.
        if device is not None and all(t.dtype != torch.float64 for t in tensors.values()):
            tensors = {suffix: tensor.to(device) for suffix, tensor in tensors.items()}
        with self._explained():
            weight = self.format.decode(tensors, self.settings, in_features)
            if not isinstance(self.format, OwnFormat):
                weight.check_values()
        if in_features not in (None, weight.in_features):
            raise self.error(f"it has {weight.in_features} inputs, and the model {in_features}")
        return weight if device is None else weight.to(device)

    def error(self, cause: str) -> CheckpointError:
        """An error that names this layer's files and tensors."""
        for suffix in (*self.format.marks, *self.format.shares):
            cause = cause.replace(f"'{suffix}'", f"'{dotted(self.name, suffix)}'")
        return CheckpointError(
            f"{files_of(self.entries.values())}: in the {self.format.name} layer '{self.name}', "
            f"{cause.rstrip('.')}. It has {', '.join(map(str, self.entries.values()))}. "
            "Fetch the checkpoint again, or quantize its float model anew."
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise self.error(str(error)) from None
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise self.error(f"reading failed ({describe(error)})") from error


def files_of(entries: Iterable[Entry]) -> str:
    """The files that hold ``entries``, for a message."""
    first, *rest = dict.fromkeys(entry.file for entry in entries)
    return ", ".join(
        [str(first), *(file.name for file in rest[:3]), *(["..."] if rest[3:] else [])]
    )


class Checkpoint:
    """A checkpoint in a container. Opening one reads settings and headers, but no tensor.

    Attributes:
        location: its folder, or its GGUF file.
        repo: its hub id, if it came from the hub.
        config: the model's config, less its quantization settings.
        given_config: the caller's config object, if there was one.
        format: None for a float checkpoint.
        layers: the quantized layers, by name.
        floats: every other tensor, by name.
        notes: what looks damaged or mislabelled. Decoding a layer may add to them.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        config: Any = None,
        ignore: Iterable[str] = (),
        hub: Hub | None = None,
        subfolder: str = "",
        whole: bool = False,
    ) -> None:
        self.container = container = open_container(path, hub, subfolder, whole)
        self.location, self.repo = container.location, container.repo
        self.notes: list[str] = []
        self.config_file, self.config = container.settings_file(), container.settings() or {}
        values = self._take_settings()
        self.given_config = config if hasattr(config, "to_dict") else None
        if config is not None:
            if self.given_config is None:
                self.config_file = locate_config(config, replace(hub or Hub(), revision=None))
            self.config = config.to_dict() if self.given_config else read_json(self.config_file)
            values = self._take_settings() | values
        self.settings = Settings(values, self.note, model_type=self.config.get("model_type"))
        with self._blame_settings():
            self.settings = registry.translated(self.settings)
            labelled = registry.labelled(self.settings)
            if labelled is not None:
                labelled.check(self.settings)
        self.entries = container.entries(str(self.settings.get("model_file_base_name")))
        if container.file is None and container.settings_file(ADAPTER).is_file():
            self.note(UNAPPLIED_ADAPTER)
        self.floats = {
            key: entry
            for key, entry in self.entries.items()
            if not any(matches(pattern, key) for pattern in ignore)
        }
        self._unstack()
        self.format = registry.detect(self.floats, self.settings)
        self.layers: dict[str, Layer] = {}
        if self.format is not None:
            with self._blame_settings():
                self.format.check(self.settings)
            self._group(self.format)
        if labelled is not None and labelled is not self.format:
            found = (self.format or registry.UNQUANTIZED).name
            self.note(f"The settings say {labelled.name}, but the tensors are {found}.")

    @property
    def nbytes(self) -> int:
        """The size of its weights files."""
        return sum(file.stat().st_size for file in {entry.file for entry in self.entries.values()})

    @property
    def tensor_bytes(self) -> int:
        """The size of its tensors, without the files' indexes or a GGUF file's tokenizer."""
        return sum(entry.nbytes for entry in self.entries.values())

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)

    def read(self, entry: Entry, rows: slice | None = None) -> Tensor:
        """``entry.read``, refusing values that would spoil every output, and noting odd ones."""
        values = entry.read(rows)
        found = not_finite(values)
        if found and spoils(entry.name, found):
            raise CheckpointError(
                f"{entry.file}: {entry} holds {found}. Fetch the checkpoint again, or save it anew."
            )
        if found == "NaN" or (found and math.prod(entry.shape) > 1):
            self.note(f"{entry} holds {found}.")
        return values

    def float_dtypes(self) -> list[torch.dtype]:
        """The dtypes of the float tensors, the one with the most bytes first."""
        sizes: Counter[torch.dtype] = Counter()
        for entry in self.floats.values():
            if entry.dtype in FLOATS:
                sizes[entry.dtype] += entry.nbytes
        return [dtype for dtype, _ in sizes.most_common()] or [torch.float32]

    @contextmanager
    def _blame_settings(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            files = ", ".join(map(str, self._settings_files or [self.config_file]))
            raise CheckpointError(
                f"{files}: cannot read this checkpoint: {error}. If the settings are right, start "
                "from the float model or from another format."
            ) from None

    def _take_settings(self) -> dict[str, Any]:
        """The quantization settings from wherever they are kept. A file of their own wins."""
        self._settings_files: list[Path] = []
        found: list[tuple[Path, Any]] = []
        for table in (self.config.get("text_config"), self.config):
            if not isinstance(table, dict):
                continue
            for key in list(table):
                word = key.strip().lower()
                if word == "quantization" and not isinstance(table[key], dict):
                    continue  # only MLX's is a table of settings
                if word in _SECTIONS:
                    found.append((self.config_file, table.pop(key)))
                elif word in _TOP_LEVEL:
                    found.append((self.config_file, {word: table.pop(key) or None}))
                elif word == "model_type":
                    kind = table.pop(key)
                    table[word] = kind.strip().lower() if isinstance(kind, str) else kind
        for name in _SETTINGS_FILES:
            if (section := self.container.settings(name)) is not None:
                found.append((self.container.settings_file(name), section))
        merged: dict[str, Any] = {}
        for file, section in found:
            if section is not None and not isinstance(section, dict):
                raise CheckpointError(f"{file}: 'quantization_config' is not a table. Restore it.")
            values = {k: v for k, v in tidied(section or {}).items() if v is not None}
            if "format" in values and "config_groups" not in values:
                values.setdefault("checkpoint_format", values["format"])
            old, new = merged.get("checkpoint_format"), values.get("checkpoint_format")
            if old and new and str(old).lower() != str(new).lower():
                self.note(
                    f"{file.name} says {new!r}, which is used, but another file says {old!r}."
                )
            merged |= values
            if file not in self._settings_files:
                self._settings_files.append(file)
        return merged

    def _unstack(self) -> None:
        """Replace each stack of experts in ``floats`` with its parts."""
        for key, (before, after) in registry.stacks(self.floats).items():
            stack = self.floats.pop(key)
            if len(stack.shape) < 3 or not 0 < stack.shape[0] <= COUNT_LIMIT:
                raise CheckpointError(
                    f"{stack.file}: {stack} is not a stack of 1 to {COUNT_LIMIT} experts. "
                    "Fetch the checkpoint again."
                )
            self.floats |= {dotted(before, i, after): stack.part(i) for i in range(stack.shape[0])}

    def _group(self, format: Format) -> None:
        """Move the tensors of each quantized layer from ``floats`` to ``layers``."""
        for prefix in registry.layer_prefixes(format, self.floats):
            layer = Layer(prefix.removesuffix("."), format, self.settings)
            self.layers[layer.name] = layer
            for suffix in (*format.marks, *format.shares):
                if prefix + suffix in self.floats:
                    layer.entries[suffix] = self.floats.pop(prefix + suffix)
        for suffix in format.all_or_none:
            lacking = [layer for layer in self.layers.values() if suffix not in layer]
            if 0 < len(lacking) < len(self.layers):
                raise lacking[0].error(f"'{suffix}' is missing, though other layers have one")
