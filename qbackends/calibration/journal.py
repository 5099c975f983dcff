"""Finished layers on disk, so that a run that was killed can go on."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .. import __version__
from ..errors import CheckpointError, describe
from ..planning import Target
from ..weight import QuantWeight


def digest(items: Iterable[object]) -> str:
    """A hash of tensors, by their bytes, and of anything else, by its text."""
    state = hashlib.sha256()
    for item in items:
        if isinstance(item, Tensor):
            state.update(f"{item.dtype}{item.shape}".encode())
            state.update(
                item.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data
            )
        else:
            state.update(str(item).encode())
    return state.hexdigest()


class Journal:
    """A file for each layer in ``folder``; with no folder, nothing is kept.

    Each file carries a key: a hash of the run's settings and data, and of the float weight of
    this layer and of all before it. A file with another key, or a damaged one, is computed anew.
    """

    def __init__(self, folder: Path | None, run: Iterable[object]) -> None:
        self.folder, self._key = folder, ""
        if folder is not None:
            self._key = digest((__version__, digest(run)))
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise self._unwritable(error) from error

    def _path(self, target: Target) -> Path:
        assert self.folder is not None
        return self.folder / f"{digest([target.name])[:24]}.safetensors"

    def _unwritable(self, error: Exception) -> CheckpointError:
        return CheckpointError(
            f"Finished layers cannot be kept in '{self.folder}' ({describe(error)}). "
            "Free some space there or choose another folder, and run the command again."
        )

    def read(self, target: Target, matrix: Tensor) -> QuantWeight | None:
        """Move on to ``target``, and give what an earlier run made of it, if anything."""
        if self.folder is None:
            return None
        self._key = digest((self._key, target.name, matrix))
        try:
            with safe_open(self._path(target), "pt") as file:
                tensors = {name: file.get_tensor(name).clone() for name in sorted(file.keys())}
                if (file.metadata() or {}).get("key") != digest((self._key, *tensors.values())):
                    return None
        except (OSError, SafetensorError):
            return None
        return QuantWeight(target.spec.scheme, target.spec.in_features, **tensors)

    def write(self, target: Target, weight: QuantWeight) -> None:
        """Keep the result for the target that was last read."""
        if self.folder is None:
            return
        tensors = dict(sorted(weight.tensors().items()))
        draft = self._path(target).with_suffix(".tmp")
        try:
            save_file(tensors, draft, {"key": digest((self._key, *tensors.values()))})
            os.replace(draft, self._path(target))
        except (OSError, SafetensorError) as error:
            raise self._unwritable(error) from error
