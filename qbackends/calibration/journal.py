"""The journal, which keeps finished layers on disk so that a killed calibration can resume."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from .. import __version__
from ..errors import CheckpointError, describe, warn
from ..model.plan import Target
from ..weight import QuantWeight

_LAYER_FILE = "[0-9a-f]" * 24 + ".*"
_HEADER_BYTES = 4096
_BORROWED = "borrowed"  # in a file's metadata: the folder was there before the journal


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


def _metadata(path: Path) -> dict[str, str]:
    """The metadata of a file that a journal wrote, even in part. Any other file has none."""
    if path.suffix not in (".safetensors", ".tmp") or path.is_symlink() or not path.is_file():
        return {}
    try:
        with path.open("rb") as file:  # safe_open refuses a cut file, and a path that is not UTF-8
            size = int.from_bytes(file.read(8), "little")
            metadata = json.loads(file.read(min(size, _HEADER_BYTES)))["__metadata__"]
        return metadata if len(metadata["key"]) == len(digest(())) else {}
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return {}


def _layers(folder: Path) -> dict[Path, dict[str, str]]:
    """The files that a journal wrote, with their metadata. A name alone does not prove that."""
    return {path: metadata for path in folder.glob(_LAYER_FILE) if (metadata := _metadata(path))}


def discard(folder: Path) -> None:
    """Remove what journals wrote in ``folder``, and the folder too if a journal made it."""
    try:
        layers = _layers(folder)
        for path in layers:
            path.with_suffix(".tmp").unlink(missing_ok=True)
            path.unlink(missing_ok=True)
        if _owns_folder(layers) and not folder.is_symlink() and not any(folder.iterdir()):
            folder.rmdir()
    except OSError as error:
        warn(
            f"The finished layers in '{folder}' cannot be removed ({describe(error)}). "
            "They are no longer needed, so you can delete them."
        )


def _owns_folder(layers: dict[Path, dict[str, str]]) -> bool:
    """Whether a journal made the folder that holds ``layers``."""
    return bool(layers) and not any(_BORROWED in metadata for metadata in layers.values())


class Journal:
    """Keeps a file for each finished layer in ``folder``. With no folder, it keeps nothing.

    Each file carries a key: a hash of the run's method, settings and data, and of the float weights
    of this layer and all before it. A layer whose file is stale or damaged is computed again.
    """

    def __init__(self, folder: Path | None, run: Iterable[object]) -> None:
        self.folder, self._key = folder, ""
        self._metadata: dict[str, str] = {}
        if folder is not None:
            self._key = digest((__version__, digest(run)))
            try:
                existed = folder.is_dir()
                folder.mkdir(parents=True, exist_ok=True)
                if not existed:
                    folder.rmdir()  # an empty folder would pass for the user's on the next run
                elif not _owns_folder(_layers(folder)):
                    self._metadata[_BORROWED] = "yes"
            except OSError as error:
                raise self._unwritable(error) from error

    def _path(self, name: str) -> Path:
        assert self.folder is not None
        return self.folder / f"{digest([name])[:24]}.safetensors"

    def _unwritable(self, error: Exception) -> CheckpointError:
        is_taken = isinstance(error, FileExistsError)
        remedy = "Move what has that name" if is_taken else "Make it writable and free some space"
        return CheckpointError(
            f"Finished layers cannot be kept in '{self.folder}' ({describe(error)}). "
            f"{remedy}, or choose another output folder, and run the command again."
        )

    def read(self, target: Target, matrix: Tensor) -> QuantWeight | None:
        """Advance the key to ``target``, and return an earlier run's result for it, if any."""
        if self.folder is None:
            return None
        self._key = digest((self._key, target.name, matrix))
        tensors = self.read_tensors(target.name)
        spec = target.spec
        return None if tensors is None else QuantWeight(spec.scheme, spec.in_features, **tensors)

    def read_tensors(self, name: str) -> dict[str, Tensor] | None:
        """What an earlier run kept as ``name``, if its key was the present one."""
        if self.folder is None:
            return None
        path = self._path(name)
        try:
            tensors = {key: t.clone() for key, t in sorted(load(path.read_bytes()).items())}
        except (OSError, SafetensorError):
            return None
        if _metadata(path).get("key") != digest((self._key, *tensors.values())):
            return None
        return tensors

    def write(self, target: Target, weight: QuantWeight) -> None:
        """Keep the result for the target that was last read."""
        self.write_tensors(target.name, weight.tensors())

    def write_tensors(self, name: str, tensors: dict[str, Tensor]) -> None:
        """Keep a few tensors as ``name``, under the present key."""
        if self.folder is None:
            return
        tensors = dict(sorted(tensors.items()))
        draft = self._path(name).with_suffix(".tmp")
        metadata = {"key": digest((self._key, *tensors.values())), **self._metadata}
        try:
            self.folder.mkdir(exist_ok=True)
            draft.unlink(missing_ok=True)
            # save_file writes through a file of a random name, which a kill would leave behind.
            draft.write_bytes(save(tensors, metadata))
            os.replace(draft, self._path(name))
        except (OSError, SafetensorError) as error:
            raise self._unwritable(error) from error
