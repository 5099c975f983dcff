"""Where a checkpoint's settings and tensors are stored, whatever format the layers are in."""

from __future__ import annotations

import os
import re
from pathlib import Path, PurePosixPath

from ...errors import CheckpointError, UsageError
from .base import CONFIG, Container, Entry, shards_of
from .folder import SUFFIXES, Folder, has_only_gguf
from .gguf import reading as gguf
from .gguf.reading import GgufFile
from .hub import Hub

__all__ = ["CONFIG", "Container", "Entry", "Folder", "Hub", "locate_config", "open_container"]

_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)((?:/\w[\w.-]*)*)")
_TAGGED = re.compile(r"(..+):([\w.-]+)")


def open_container(
    path: str | os.PathLike[str], hub: Hub | None = None, subfolder: str = "", whole: bool = False
) -> Container:
    """Open a folder, a weights file or a hub id. ``whole`` downloads every companion file too.

    A suffix such as ":Q4_K_M" picks one of several GGUF models.
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"Expected a path or a hub id, not {type(path).__name__}.")
    local, tag = Path(path).expanduser() / (subfolder or ""), None
    if not os.path.exists(local) and (tagged := _TAGGED.fullmatch(str(path))):
        path, tag = tagged.groups()
        local = Path(path).expanduser() / (subfolder or "")
    if os.path.isdir(local):
        names = os.listdir(local)
        if tag or has_only_gguf(names):
            return GgufFile(local, gguf.choose(local, names, tag))
        return Folder(local)
    if os.path.isfile(local) and not tag:
        if gguf.is_gguf(local):
            return GgufFile(local.parent, shards_of(local.name)[0])
        return Folder(local.parent, None if local.name == CONFIG else local.name)
    match = _HUB_ID.fullmatch(path) if isinstance(path, str) else None
    # Nobody means a repository by a path into a folder of their own.
    if (
        not match
        or match[0].endswith(SUFFIXES)
        or (gguf.is_gguf(match[1]) and not match[2] and not tag)
        or (local.parent.is_dir() and (match[2] or subfolder))
    ):
        raise CheckpointError(f"{local} does not exist. Give a folder, a weights file or a hub id.")
    inside = PurePosixPath(match[2].lstrip("/"), subfolder or "")
    found = (hub or Hub()).download(match[1], inside, whole=whole, tag=tag)
    if found.is_file():
        return GgufFile(found.parent, found.name, match[1])
    return Folder(found, repo=match[1])


def locate_config(path: str | os.PathLike[str], hub: Hub) -> Path:
    """The config file of a folder or a hub id; a file stands for itself."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"Expected a config, a path or a hub id, not {type(path).__name__}.")
    if os.path.isdir(path):
        return Path(path) / CONFIG
    match = _HUB_ID.fullmatch(path) if isinstance(path, str) else None
    if match and not match[0].endswith(".json") and not os.path.exists(path):
        inside = PurePosixPath(match[2].lstrip("/"))
        return hub.download(match[1], inside, with_weights=False) / CONFIG
    return Path(path)
