"""A checkpoint as it lies on disk: its settings, its format, and its tensors by layer."""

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

from ..errors import CheckpointError, Error
from ..formats import (
    Format,
    Settings,
    autoround,
    awq,
    bitsandbytes,
    chatglm,
    compressed_tensors,
    gptq,
)
from ..formats.base import FLOATS
from ..model.plan import matches
from ..weight import QuantWeight
from . import native
from .containers.folder import ADAPTER, locate, locate_config, open_weights
from .containers.hub import Hub
from .containers.jsonfile import read_json, tidied
from .containers.tensor_files import Entry

FORMATS = {
    module.FORMAT.name: module.FORMAT
    for module in (gptq, awq, compressed_tensors, bitsandbytes, chatglm, native)
}

UNAPPLIED_ADAPTER = (
    "It holds a PEFT adapter, which is not applied: these are the base model's weights. "
    "Add the adapter with peft.PeftModel.from_pretrained(model, folder)."
)

_SETTINGS_FILES = ("quant_config.json", "quantize_config.json")
_SECTIONS = ("quantization_config", "compression_config")
_TOP_LEVEL = ("wbits", "groupsize", "quantization_bit")
_ALIASES = {"compressed_tensors": "compressed-tensors", "sparseml": "compressed-tensors"}


def dotted(*parts: object) -> str:
    """A name from its parts. The root module's name is empty."""
    return ".".join(text for part in parts if (text := str(part)))


class Layer(Mapping[str, Tensor]):
    """A stored quantized layer. Looking a tensor up reads it."""

    def __init__(self, name: str, layout: Format, settings: Settings) -> None:
        self.name, self.format, self.settings = name, layout, replace(settings, layer=name)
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
        with self._explained():
            return self.format.outputs(self)

    def decode(
        self, in_features: int | None = None, device: torch.device | None = None
    ) -> QuantWeight:
        """Read and check the weight. A card, if given, repacks it far sooner than the CPU would."""
        tensors = dict(self)
        # Some accelerators have no float64.
        if device is not None and all(t.dtype != torch.float64 for t in tensors.values()):
            tensors = {suffix: tensor.to(device) for suffix, tensor in tensors.items()}
        with self._explained():
            weight = self.format.decode(tensors, self.settings, in_features)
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


def files_of(entries: Iterable[Entry]) -> str:
    """The files that hold ``entries``, for a message."""
    first, *rest = dict.fromkeys(entry.file for entry in entries)
    return ", ".join(
        [str(first), *(file.name for file in rest[:3]), *(["..."] if rest[3:] else [])]
    )


class Checkpoint:
    """Opening one reads its settings and its files' headers, and no tensor.

    Attributes:
        repo: its hub id, if it came from the hub.
        is_folder: False if one weights file was named, which may lie among unrelated ones.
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
        hub = hub or Hub()
        self.folder, named, self.repo = locate(path, hub, subfolder, whole)
        self.is_folder = named is None
        self.notes: list[str] = []
        self.config_file = self.folder / "config.json"
        self.config = read_json(self.config_file) if self.config_file.exists() else {}
        self.settings = Settings(self._take_settings(), self.note)
        self.given_config = config if hasattr(config, "to_dict") else None
        if config is not None:
            if self.given_config is None:
                self.config_file = locate_config(config, hub)
            self.config = config.to_dict() if self.given_config else read_json(self.config_file)
            self.settings = Settings(self._take_settings() | dict(self.settings.values), self.note)
        with self._blame_settings():
            self.settings = Settings(autoround.translate(self.settings), self.note)
            labelled = _labelled(self.settings)
            if labelled is not None:
                labelled.check(self.settings)
            hint = self.settings.get("model_file_base_name")
        self.entries = open_weights(self.folder, named, str(hint))
        if named is None and (self.folder / ADAPTER).is_file():
            self.note(UNAPPLIED_ADAPTER)
        self.floats = {
            key: entry
            for key, entry in self.entries.items()
            if not any(matches(pattern, key) for pattern in ignore)
        }
        self.format = self._detect(labelled)
        self.layers: dict[str, Layer] = {}
        if self.format is not None:
            with self._blame_settings():
                self.format.check(self.settings)
            self._group(self.format)
        if labelled not in (None, self.format):
            found = self.format.name if self.format else "float"
            self.note(f"The settings say {labelled.name}, but the tensors are {found}.")

    @property
    def nbytes(self) -> int:
        """The size of its weights files."""
        return sum(file.stat().st_size for file in {entry.file for entry in self.entries.values()})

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
                if word in _SECTIONS:
                    found.append((self.config_file, table.pop(key)))
                elif word in _TOP_LEVEL:
                    found.append((self.config_file, {word: table.pop(key) or None}))
                elif word == "model_type":
                    table[word] = _model_type(table.pop(key))
        for name in _SETTINGS_FILES:
            if (file := self.folder / name).is_file():
                found.append((file, read_json(file)))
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

    def _detect(self, labelled: Format | None) -> Format | None:
        def stores(*suffixes: str) -> bool:
            return any(_split(key, suffixes) for key in self.floats)

        if labelled is not None and stores(*labelled.marks):
            return labelled
        # Our modules may hold floats alone, after `dequantize` on a model that has an adapter.
        has_ours = stores("act.scales") or any(map(native.is_marker, self.floats.values()))
        if labelled is native.FORMAT and has_ours and not stores("qweight", "weight_packed"):
            return labelled
        for key, entry in self.floats.items():
            if split := _split(key, ("qweight",)):
                scales = self.floats.get(dotted(split[0], "scales"))
                columns = tuple(8 * size for size in entry.shape[1:])
                return awq.FORMAT if scales and scales.shape[1:] == columns else gptq.FORMAT
        if stores("weight_packed"):
            return compressed_tensors.FORMAT
        if self.settings.get("quantization_bit") or self.config.get("model_type") == "chatglm":
            candidates = [chatglm.FORMAT, bitsandbytes.FORMAT]
        else:
            candidates = [bitsandbytes.FORMAT]
        if any(map(native.is_marker, self.floats.values())):
            candidates.append(native.FORMAT)
        return next((layout for layout in candidates if stores(*layout.marks)), None)

    def _group(self, layout: Format) -> None:
        names = [split[0] for key in self.floats if (split := _split(key, layout.marks))]
        # Integers under a float weight's name are a layer that has lost its other tensors.
        for key, entry in self.floats.items():
            if "weight" in layout.shares and (split := _split(key, ("weight",))):
                alone = layout is native.FORMAT and dotted(split[0], "scales") not in self.floats
                if not entry.dtype.is_floating_point and not alone:
                    names.append(split[0])
        for name in dict.fromkeys(names):
            layer = self.layers[name] = Layer(name, layout, self.settings)
            for suffix in (*layout.marks, *layout.shares):
                if (key := dotted(name, suffix)) in self.floats:
                    layer.entries[suffix] = self.floats.pop(key)
        lacking = [layer for layer in self.layers.values() if "g_idx" not in layer]
        if 0 < len(lacking) < len(self.layers):
            raise lacking[0].error("'g_idx' is missing, though other layers have one")


def not_finite(values: Tensor) -> str | None:
    """The word "NaN" or "inf", if ``values`` holds one."""
    # A sum is many times quicker than a test of each value, but may overflow.
    if values.dtype not in FLOATS or math.isfinite(values.sum()) or bool(values.isfinite().all()):
        return None
    return "NaN" if bool(values.isnan().any()) else "inf"


def spoils(name: str, found: str) -> bool:
    """Bounds and masks are infinite by design, and an unused tensor may never have been set."""
    role = name.rpartition(".")[2]
    return role.endswith(("weight", "_proj")) or (role, found) == ("bias", "NaN")


def _split(key: str, suffixes: Iterable[str]) -> tuple[str, str] | None:
    for suffix in suffixes:
        if key == suffix or key.endswith(f".{suffix}"):
            return key[: -len(suffix)].removesuffix("."), suffix
    return None


def _model_type(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def format_named(name: str) -> Format | None:
    name = name.strip().lower()
    return FORMATS.get(_ALIASES.get(name, name))


def _labelled(settings: Settings) -> Format | None:
    method = settings.typed(str, "quant_method", "method")
    if method is not None and format_named(method) is None:
        raise CheckpointError(
            f"its format ('quant_method') is {method!r}, which is unknown; we read "
            + ", ".join(FORMATS)
        )
    return None if method is None else format_named(method)
