"""``load_tokenizer``: the tokenizer that goes with a checkpoint, whatever its container."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..integrations import generation
from ..model.mark import ORIGIN
from .containers import Hub, open_container
from .containers.gguf.reading import GgufFile

_VERSION = "_qbackends_origin_version"


def load_tokenizer(
    path: str | os.PathLike[str],
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Any:
    """The transformers tokenizer, with its chat template, of anything that ``load`` opens.

    A GGUF file has its tokenizer inside, so this is the way to get that one. For a hub id, it
    downloads what ``load`` would.
    """
    return open_container(path, Hub(revision, token, cache_dir)).tokenizer()


def note_origin(model: Any, location: Path) -> None:
    """Remember where ``model`` came from, and for a file, which version of it that was."""
    vars(model)[ORIGIN] = os.path.abspath(location)
    if location.is_file():
        vars(model)[_VERSION] = _version(location)


def origin_file(model: Any) -> GgufFile | None:
    """The GGUF file that ``model`` was loaded from, unless that has gone or changed since."""
    file = Path(vars(model).get(ORIGIN, ""))
    is_there = file.is_file() and vars(model).get(_VERSION) == _version(file)
    return GgufFile(file.parent, file.name) if is_there else None


def _version(file: Path) -> tuple[int, int]:
    return file.stat().st_size, file.stat().st_mtime_ns


def tokenizer_of(model: Any, config: Any = None) -> Any:
    """The tokenizer from where ``model`` was loaded. The caller adds a remedy to the error."""
    place = vars(model).get(ORIGIN, "")  # a hub id alone would lose the revision
    if _VERSION in vars(model):
        if (file := origin_file(model)) is None:
            raise UsageError(f"{place}, which the model came from, has been moved or replaced")
        return file.tokenizer()
    if not os.path.isdir(place):
        place = getattr(config or getattr(model, "config", None), "name_or_path", "")
    if not place:
        raise UsageError("the model names no folder that holds one")
    return generation.load_tokenizer(place)
