"""Keep a save from replacing the float original of a model, or a config that is no model's."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import CheckpointError, UsageError
from ..integrations.diffusers import CLASS_KEY
from ..integrations.pretrained import pretrained
from ..model.dequantize import WAS_QUANTIZED
from ..model.mark import ORIGIN
from ..nn.linear import Linear
from .checkpoint import Checkpoint
from .containers import Entry, Folder
from .containers.atomic import is_weights
from .containers.folder import SUFFIXES
from .containers.tensor_files import open_tensors, read_header

DEQUANTIZED = {"qbackends": "dequantized"}
"""The metadata of a float file that we wrote from rounded weights, and that is no original."""

_ROWS = 8
_LAYERS = 16
_ALIKE = 0.7
"""The cosine between a weight and its rounding is 0.8 or more, even in two bits."""


def protect(model: nn.Module, folder: Path, writes_floats: bool) -> None:
    """Raise if saving ``model`` to ``folder`` would lose something that cannot be made again."""
    if _is_float_original(model, folder, writes_floats):
        raise UsageError(
            f"Saving to {folder} would replace the float model that this one was made from, or one "
            "much like it, and rounding cannot be undone. Give another folder, or delete the float "
            "weights first."
        )
    if _has_foreign_config(folder):
        raise UsageError(
            f"Saving to {folder} would replace its config.json, which is not a model's. "
            "Give another folder, or move that file."
        )


def has_weights(folder: Path) -> bool:
    """Whether ``folder`` holds weights that a save would replace."""
    return any(map(is_weights, folder.glob("*")))


def _has_foreign_config(folder: Path) -> bool:
    try:
        keys = {key.strip().lower() for key in Folder(folder).settings() or ()}
    except CheckpointError:  # a damaged one is no loss
        return False
    is_models = not keys.isdisjoint(
        {"model_type", "architectures", "quantization_config", CLASS_KEY}
    )
    return bool(keys) and not is_models and not has_weights(folder)


def _is_float_original(model: nn.Module, folder: Path, writes_floats: bool) -> bool:
    """Whether saving ``model`` to ``folder`` would lose float weights that it holds rounded.

    A path cannot settle that alone: it may be relative, the folder may have been renamed, and a
    model may have been filled from a state dict. So some of the weights are compared too.
    """
    if not (entries := _float_entries(folder)):
        return False
    if writes_floats and _was_dequantized(entries[0].file):
        return False
    origins = [vars(module).get(ORIGIN) for module, _ in pretrained(model)]
    if any(_is_same(origin, folder) for origin in origins if origin):
        return True
    return any(_rounds_to(entries, layer) for layer in rounded_layers(model)[:_LAYERS])


def rounded_layers(model: nn.Module) -> list[nn.Module]:
    """The layers that are quantized, or were."""
    return [m for m in model.modules() if isinstance(m, Linear) or WAS_QUANTIZED in vars(m)]


def _was_dequantized(file: Path) -> bool:
    metadata = read_header(file)[0].get("__metadata__") if file.suffix == ".safetensors" else None
    return isinstance(metadata, dict) and DEQUANTIZED.items() <= metadata.items()


def _float_entries(folder: Path) -> list[Entry]:
    """The tensors in ``folder``, unless it holds a quantized checkpoint."""
    files = [file for file in folder.glob("*") if file.suffix in SUFFIXES]
    with suppress(CheckpointError):  # its settings are damaged, or it holds several sets or none
        if files:
            checkpoint = Checkpoint(folder)
            return [] if checkpoint.format else list(checkpoint.floats.values())
    entries: list[Entry] = []
    for file in filter(is_weights, files):
        with suppress(CheckpointError):  # a file that cannot be opened is no model to lose
            entries += open_tensors(file).values()
    return [] if any(entry.dtype == torch.int32 for entry in entries) else entries


def _is_same(origin: Any, folder: Path) -> bool:
    return os.path.isdir(origin) and os.path.samefile(origin, folder)


def _rounds_to(entries: list[Entry], layer: Any) -> bool:
    """Whether a stored matrix is near the layer's weight, and holds more than that weight does."""
    weight = layer.weight.T if getattr(layer, "_was_conv1d", False) else layer.weight
    alike = [entry for entry in entries if entry.shape == weight.shape and not weight.is_meta]
    ours = weight[:_ROWS].detach().clone().cpu() if alike else weight
    return any(_is_finer(entry.read(slice(_ROWS)), ours) for entry in alike)


def _is_finer(theirs: Tensor, ours: Tensor) -> bool:
    if not theirs.is_floating_point() or torch.equal(theirs, ours.to(theirs.dtype)):
        return False
    cosine = torch.cosine_similarity(theirs.float().flatten(), ours.float().flatten(), 0)
    return bool(cosine > _ALIKE)
