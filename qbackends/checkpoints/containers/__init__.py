"""Where a checkpoint's settings and tensors are stored, whatever format the layers are in."""

from __future__ import annotations

import os

from .base import CONFIG, Container, Entry
from .folder import Folder, locate
from .hub import Hub

__all__ = ["CONFIG", "Container", "Entry", "Folder", "Hub", "open_container"]


def open_container(
    path: str | os.PathLike[str], hub: Hub | None = None, subfolder: str = "", whole: bool = False
) -> Container:
    """Open a folder, a weights file or a hub id. ``whole`` downloads every companion file too."""
    return Folder(*locate(path, hub or Hub(), subfolder, whole))
