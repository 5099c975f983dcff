"""Find a checkpoint's folder and its weights, here or on the hub."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath, PureWindowsPath

from ..errors import CheckpointError, UsageError, describe
from .files import Entry, open_tensors
from .jsonfile import read_json

SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
ADAPTER = "adapter_config.json"
_INDEX = ".index.json"
_USUAL = ("model", "pytorch_model")
_NOT_WEIGHTS = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state|adapter_model|openvino).*"
)
_COMPANIONS = re.compile(
    r"(tokenizer|vocab|merges|special_tokens_map|added_tokens|chat_template|normalizer|tekken"
    r"|(video_|pre)*processor_config|.+(?=\.(model|spm|tiktoken)$)|LICENSE|NOTICE).*"
)
TEMPLATES = "additional_chat_templates"
"""The subfolder of a tokenizer's named chat templates."""
_SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5})(\.\w+)")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def is_companion(name: str) -> bool:
    """Whether a file goes with the model: a tokenizer's, a processor's or a licence."""
    return bool(_COMPANIONS.fullmatch(name)) and not name.endswith(".py")


def locate(path: str | os.PathLike[str], revision: str | None = None) -> tuple[Path, str | None]:
    """The local folder of a folder, a weights file or a hub id, and the file if one was named."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"Expected a path or a hub id, not {type(path).__name__}.")
    local = Path(path).expanduser()
    if os.path.isdir(local):
        return local, None
    if os.path.isfile(local):
        return local.parent, None if local.name == "config.json" else local.name
    if not isinstance(path, str) or not _HUB_ID.fullmatch(path) or path.endswith(SUFFIXES):
        raise CheckpointError(f"{path} does not exist. Give a folder, a weights file or a hub id.")
    return _download(path, revision), None


def locate_config(path: str | os.PathLike[str]) -> Path:
    """The config file of a folder or a hub id; a file stands for itself."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"Expected a config, a path or a hub id, not {type(path).__name__}.")
    if os.path.isdir(path):
        return Path(path) / "config.json"
    if isinstance(path, str) and _HUB_ID.fullmatch(path) and not path.endswith(".json"):
        return _download(path, None, with_weights=False) / "config.json"
    return Path(path)


def _download(repo: str, revision: str | None, with_weights: bool = True) -> Path:
    """Fetch the settings and one set of weights: many repositories hold several."""
    from huggingface_hub import list_repo_files

    try:
        try:
            files = list_repo_files(repo, revision=revision)
        except Exception as error:
            return _cached(repo, revision, error)
        names = [name for name in files if "/" not in name]
        small = [name for name in names if name.endswith(".json") or is_companion(name)]
        small += [name for name in files if name.startswith(f"{TEMPLATES}/")]
        folder = _fetch(repo, revision, small or names[:1])
        if not with_weights:
            return folder
        weights = _choose(folder, names, None)
        if weights[0].endswith(_INDEX):
            weights = sorted(set(_read_index(folder / weights[0]).values()))
        return _fetch(repo, folder.name, weights)
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"'{repo}' is not a local folder, and the hub did not give it ({describe(error)}). "
            "Check the name, the network and your login."
        ) from error


def _fetch(repo: str, revision: str | None, names: list[str]) -> Path:
    """The cache's folder, which is named after its commit. Only a real download shows a bar."""
    from huggingface_hub import hf_hub_download

    first = Path(hf_hub_download(repo, names[0], revision=revision))
    folder = first.parents[names[0].count("/")]
    for name in names[1:]:
        hf_hub_download(repo, name, revision=folder.name)
    return folder


def _cached(repo: str, revision: str | None, error: Exception) -> Path:
    """Offline, the part of a repository that was fetched before."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repo, "config.json", revision=revision)
    if not isinstance(config, str):
        raise error
    return Path(config).parent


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
