"""A folder of JSON settings and of safetensors files or pickles, as transformers writes it."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from ...errors import CheckpointError
from . import companions
from .base import CONFIG, SHARD, Container, Entry, shards_of
from .gguf.reading import is_gguf
from .jsonfile import read_json
from .tensor_files import open_tensors

SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
ADAPTER = "adapter_config.json"
INDEX = ".index.json"
_USUAL = ("model", "pytorch_model")
_NOT_WEIGHTS = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state|adapter_model|openvino).*"
)


class Folder(Container):
    def settings(self, name: str = CONFIG) -> dict[str, Any] | None:
        return read_json(self.folder / name) if (self.folder / name).is_file() else None

    def settings_file(self, name: str = CONFIG) -> Path:
        return self.folder / name

    def entries(self, base_name: str | None = None) -> dict[str, Entry]:
        folder = self.folder
        names = [file.name for file in folder.iterdir() if not file.is_dir()]
        chosen = shards_of(self.file) if self.file else choose_weights(folder, names, base_name)
        index = folder / chosen[0] if chosen[0].endswith(INDEX) else None
        homes = read_index(index) if index else {}
        entries: dict[str, Entry] = {}
        for name in sorted(set(homes.values())) if index else chosen:
            if not os.path.isfile(folder / name):
                held = next((f", with '{key}'," for key, home in homes.items() if home == name), "")
                raise CheckpointError(
                    f"{folder / name}: this shard{held} is missing. Copy or download it again."
                )
            for key, entry in open_tensors(folder / name).items():
                if key in entries:
                    raise CheckpointError(
                        f"{entry.file}: '{key}' is surplus: it is in {entries[key].file.name} too."
                    )
                entries[key] = entry
        for key, home in homes.items():
            if key not in entries:
                raise CheckpointError(
                    f"{folder / home}: '{key}' is missing, though {index} lists it."
                )
        if not entries:
            raise CheckpointError(f"{folder / chosen[0]} holds no tensors.")
        return entries

    def companions(
        self, entries: Iterable[Entry], model_type: object, out: Path
    ) -> dict[str, bool]:
        if self.file is not None:
            paths = [*self.folder.glob("*"), *self.folder.glob(f"{companions.TEMPLATES}/*")]
            names = [path.relative_to(self.folder).as_posix() for path in paths if path.is_file()]
            return dict.fromkeys(filter(companions.is_essential, names), True)

        def is_copy(path: Path) -> bool:
            with suppress(CheckpointError):  # it has no config, or another library's
                if model_type and read_json(path / CONFIG).get("model_type") == model_type:
                    return True
            return path.resolve() == out.resolve()

        read = {entry.file.name for entry in entries}
        files = companions.listed(self.folder, is_copy)
        return {name: goes for name, goes in files if name not in read and not name.endswith(INDEX)}


def has_only_gguf(names: Collection[str]) -> bool:
    """Whether a folder with these files has its model in GGUF, and in no other container."""
    return any(map(is_gguf, names)) and not any(name.endswith(SUFFIXES) for name in names)


def choose_weights(folder: Path, names: Collection[str], base_name: str | None) -> list[str]:
    """An index, a single file, or the shards of a set that has lost its index."""
    sets: dict[tuple[str, str], str] = {}
    # Later wins. As in transformers, a single file outranks a stale index.
    for name in sorted(names, key=lambda n: (not SHARD.fullmatch(n), not n.endswith(INDEX), n)):
        stem, suffix = os.path.splitext(SHARD.sub(r"\1\4", name.removesuffix(INDEX)))
        if suffix in SUFFIXES and not stem.startswith(".") and not _NOT_WEIGHTS.fullmatch(stem):
            sets[stem, suffix] = name
    if not sets and ADAPTER in names:
        raise CheckpointError(
            f"{folder} holds a PEFT adapter, not a model. Load its base model, then call "
            "peft.PeftModel.from_pretrained."
        )
    if not sets and "model_index.json" in names:
        raise CheckpointError(
            f"{folder} holds a diffusers pipeline, not one model. Name a part of it, as in "
            "subfolder='transformer' or subfolder='unet'."
        )
    if not sets:
        raise CheckpointError(f"{folder} holds no weights: no {', '.join(SUFFIXES)} file.")
    stems = {stem for stem, _ in sets}
    stems = (
        stems & {base_name}
        or {stem for stem in stems if stem.startswith("gptq_model")}
        or stems & set(_USUAL)
        or stems
    )
    suffix = next(s for s in SUFFIXES if any((stem, s) in sets for stem in stems))
    found = sorted(sets[stem, suffix] for stem in stems if (stem, suffix) in sets)
    if len(found) > 1:
        raise CheckpointError(
            f"{folder} holds several sets of weights: {', '.join(found)}. Give the path of one."
        )
    return shards_of(found[0])


def read_index(file: Path) -> dict[str, str]:
    homes = read_json(file).get("weight_map")
    if not isinstance(homes, dict) or not homes:
        raise CheckpointError(f"{file} has no 'weight_map'. Restore it.")
    for key, home in homes.items():
        # Links are followed: the hub's cache is made of them.
        if (
            not isinstance(home, str)
            or "\0" in home
            or any(
                p.anchor or ".." in p.parts for p in (PurePosixPath(home), PureWindowsPath(home))
            )
        ):
            raise CheckpointError(f"{file}: '{key}' is in {home!r}, which is outside the folder.")
    return homes
