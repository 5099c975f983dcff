"""Write a folder of safetensors files, a shard at a time, and its settings."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from ...errors import CheckpointError
from .base import CONFIG, not_finite, spoils

SHARD_BYTES = 2_000_000_000
"""Also the most that a save holds in memory beside the model, but for one larger tensor."""


def write_tensors(
    folder: Path, tensors: Iterable[tuple[str, Tensor]], metadata: dict[str, str]
) -> None:
    """``model.safetensors``, or numbered shards and their index."""
    shards: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    storages: set[int] = set()
    size = total = 0

    def flush() -> None:
        save_file(shard, folder / f"{len(shards)}.part", {"format": "pt"} | metadata)
        shards.append(list(shard))
        shard.clear()
        storages.clear()

    for name, tensor in tensors:
        if not isinstance(tensor, Tensor) or tensor.is_meta:
            raise CheckpointError(
                f"Cannot save '{name}': it is not a tensor with values. "
                "Load the model onto one device first."
            )
        if shard and size + tensor.nbytes > SHARD_BYTES:
            flush()
            size = 0
        tensor = tensor.detach().cpu().contiguous()
        if (found := not_finite(tensor)) and spoils(name, found):
            raise CheckpointError(
                f"Cannot save '{name}': it holds {found}, so the checkpoint would not open. "
                "Go back to earlier weights, or keep these with torch.save(model.state_dict(), f)."
            )
        storage = tensor.untyped_storage().data_ptr()
        shard[name] = tensor.clone() if storage in storages else tensor  # safetensors shares none
        storages.add(storage)
        size, total = size + tensor.nbytes, total + tensor.nbytes
    flush()
    names = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    for number, name in enumerate(names if len(shards) > 1 else ["model.safetensors"]):
        (folder / f"{number}.part").rename(folder / name)
    if len(shards) > 1:
        homes = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        _write_json(folder / "model.safetensors.index.json", index)


def write_settings(folder: Path, settings: dict[str, dict[str, Any]]) -> None:
    """Write the settings, by file name, after the tensors. They must include the config."""
    for name, values in settings.items():
        _write_json(folder / name, values)
    # Some releases of safetensors make files that only their owner can read.
    for file in folder.glob("*.safetensors"):
        shutil.copymode(folder / CONFIG, file)


def _write_json(file: Path, value: dict[str, Any]) -> None:
    file.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n", encoding="utf-8")
