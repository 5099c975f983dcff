"""Find a checkpoint's folder and its weights, here or on the hub."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

from torch import Tensor

from ...errors import CheckpointError, UsageError, describe
from . import atomic, companions, writing
from .base import CONFIG, Container, Entry
from .hub import Hub
from .jsonfile import read_json, write_json
from .tensor_files import open_tensors

SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
ADAPTER = "adapter_config.json"
_INDEX = ".index.json"
_USUAL = ("model", "pytorch_model")
_NOT_WEIGHTS = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state|adapter_model|openvino).*"
)
_SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5})(\.\w+)")
_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)((?:/\w[\w.-]*)*)")


class Folder(Container):
    """A folder of JSON settings and of safetensors files or pickles, as transformers writes it."""

    def settings(self, name: str = CONFIG) -> dict[str, Any] | None:
        return read_json(self.folder / name) if (self.folder / name).is_file() else None

    def settings_file(self, name: str = CONFIG) -> Path:
        return self.folder / name

    def entries(self, base_name: str | None = None) -> dict[str, Entry]:
        return open_weights(self.folder, self.file, base_name)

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
        return {
            name: goes for name, goes in files if name not in read and not name.endswith(_INDEX)
        }

    @classmethod
    @contextmanager
    def replacing(cls, path: Path) -> Iterator[Container]:
        with atomic.replacing(path) as stage:
            yield cls(stage)

    def write_tensors(
        self, tensors: Iterable[tuple[str, Tensor]], metadata: dict[str, str]
    ) -> None:
        writing.write_tensors(self.folder, tensors, metadata)

    def write_settings(self, settings: Mapping[str, dict[str, Any]]) -> None:
        for name, values in settings.items():
            write_json(self.folder / name, values)
        # Some releases of safetensors make files that only their owner can read.
        for file in self.folder.glob("*.safetensors"):
            shutil.copymode(self.folder / CONFIG, file)


class Location(NamedTuple):
    """A local folder, the weights file if one was named, and the hub id if it came from there."""

    folder: Path
    file: str | None = None
    repo: str | None = None


def locate(path: str | os.PathLike[str], hub: Hub, subfolder: str, whole: bool) -> Location:
    """Find a folder, a weights file or a hub id. ``whole`` fetches other libraries' files too."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"Expected a path or a hub id, not {type(path).__name__}.")
    local = Path(path).expanduser() / (subfolder or "")
    if os.path.isdir(local):
        return Location(local)
    if os.path.isfile(local):
        return Location(local.parent, None if local.name == "config.json" else local.name)
    match = _HUB_ID.fullmatch(path) if isinstance(path, str) else None
    # Nobody means a repository by a path into a folder of their own.
    if (
        not match
        or match[0].endswith(SUFFIXES)
        or (local.parent.is_dir() and (match[2] or subfolder))
    ):
        raise CheckpointError(f"{local} does not exist. Give a folder, a weights file or a hub id.")
    inside = PurePosixPath(match[2].lstrip("/"), subfolder or "")
    return Location(_download(match[1], inside, hub, whole=whole), None, match[1])


def locate_config(path: str | os.PathLike[str], hub: Hub) -> Path:
    """The config file of a folder or a hub id; a file stands for itself."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"Expected a config, a path or a hub id, not {type(path).__name__}.")
    if os.path.isdir(path):
        return Path(path) / "config.json"
    match = _HUB_ID.fullmatch(path) if isinstance(path, str) else None
    if match and not match[0].endswith(".json") and not os.path.exists(path):
        inside, hub = PurePosixPath(match[2].lstrip("/")), replace(hub, revision=None)
        return _download(match[1], inside, hub, with_weights=False) / "config.json"
    return Path(path)


def _download(
    repo: str, inside: PurePosixPath, hub: Hub, with_weights: bool = True, whole: bool = False
) -> Path:
    """Fetch the settings and one set of weights: many repositories hold several."""
    try:
        try:
            paths = [PurePosixPath(name) for name in hub.files(repo)]
        except Exception as error:
            return _cached(repo, inside, hub, with_weights, error)
        files = [str(path.relative_to(inside)) for path in paths if path.is_relative_to(inside)]
        if not files:
            raise CheckpointError(f"'{repo}' has no folder '{inside}'. Check its name on the hub.")
        names = [name for name in files if "/" not in name]
        wanted = companions.is_companion if whole else companions.is_essential
        small = [n for n in files if (n in names and n.endswith(".json")) or wanted(n)]
        snapshot = hub.fetch(repo, [str(inside / name) for name in small or files[:1]])
        folder = snapshot / inside
        if with_weights:
            weights = _choose(folder, names, None)
            if weights[0].endswith(_INDEX):
                weights = sorted(set(_read_index(folder / weights[0]).values()))
            hub.fetch(repo, [str(inside / name) for name in weights], snapshot)
        return folder
    except CheckpointError:
        raise
    except Exception as error:
        name = PurePosixPath(repo, inside)
        raise CheckpointError(
            f"'{name}' is not a local folder, and the hub did not give it ({describe(error)}). "
            "Check the name, the network and your login."
        ) from error


def _cached(
    repo: str, inside: PurePosixPath, hub: Hub, with_weights: bool, error: Exception
) -> Path:
    """Offline, what was fetched before. If that is not enough, the hub's ``error`` is the cause."""
    if (config := hub.cached(repo, str(inside / "config.json"))) is None:
        raise error
    if with_weights:
        try:
            open_weights(config.parent, None, None)
        except CheckpointError:
            raise error from None
    return config.parent


def open_weights(folder: Path, named: str | None, base_name: str | None) -> dict[str, Entry]:
    """Every stored tensor. ``base_name`` is the settings' hint, which may be wrong."""
    names = [file.name for file in folder.iterdir() if not file.is_dir()]
    chosen = _choose(folder, names, base_name) if named is None else _with_shards(named)
    index = folder / chosen[0] if chosen[0].endswith(_INDEX) else None
    homes = _read_index(index) if index else {}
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
            raise CheckpointError(f"{folder / home}: '{key}' is missing, though {index} lists it.")
    if not entries:
        raise CheckpointError(f"{folder / chosen[0]} holds no tensors.")
    return entries


def _choose(folder: Path, names: Collection[str], base_name: str | None) -> list[str]:
    """An index, a single file, or the shards of a set that has lost its index."""
    sets: dict[tuple[str, str], str] = {}
    # Later wins. As in transformers, a single file outranks a stale index.
    for name in sorted(names, key=lambda n: (not _SHARD.fullmatch(n), not n.endswith(_INDEX), n)):
        stem, suffix = os.path.splitext(_SHARD.sub(r"\1\4", name.removesuffix(_INDEX)))
        if suffix in SUFFIXES and not stem.startswith(".") and not _NOT_WEIGHTS.fullmatch(stem):
            sets[stem, suffix] = name
    if not sets and ADAPTER in names:
        raise CheckpointError(
            f"{folder} holds a PEFT adapter, not a model. Load its base model, then call "
            "peft.PeftModel.from_pretrained."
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
    return _with_shards(found[0])


def _with_shards(name: str) -> list[str]:
    if (match := _SHARD.fullmatch(name)) is None or not int(match[3]):
        return [name]
    stem, _, total, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{total}{suffix}" for number in range(1, int(total) + 1)]


def _read_index(file: Path) -> dict[str, str]:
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
