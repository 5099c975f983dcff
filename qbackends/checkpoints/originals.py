"""Tell whether a folder holds the float model that a quantized one was made from."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import CheckpointError
from ..marking import ORIGIN, pretrained
from ..nn.linear import Linear
from .atomic import is_weights
from .files import Entry, open_tensors
from .folder import SUFFIXES
from .stored import Checkpoint

_ROWS = 8
_LAYERS = 16
_ALIKE = 0.7
"""The cosine between a weight and its rounding is 0.8 or more, even in two bits."""


def is_float_original(model: nn.Module, folder: Path) -> bool:
    """Whether saving ``model`` to ``folder`` would lose float weights that it holds rounded.

    A path cannot settle that alone: it may be relative, the folder may have been renamed, and a
    model may have been filled from a state dict. So some of the weights are compared too.
    """
    if not (entries := _float_entries(folder)):
        return False
    origins = [vars(module).get(ORIGIN) for module, _ in pretrained(model)]
    if any(_is_same(origin, folder) for origin in origins if origin):
        return True
    layers = [module for module in model.modules() if isinstance(module, Linear)]
    return any(_rounds_to(entries, layer) for layer in layers[:_LAYERS])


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


def _rounds_to(entries: list[Entry], layer: Linear) -> bool:
    """Whether a stored matrix is near the layer's weight, and holds more than that weight does."""
    weight, is_transposed = layer.unpack(), "nf" in vars(layer)
    ours = weight.dequantize().T if is_transposed else weight.select(slice(_ROWS)).dequantize()
    shape = (weight.out_features, weight.in_features)[:: -1 if is_transposed else 1]
    stored = (e.read(slice(_ROWS)) for e in entries if e.shape == shape)
    return any(_is_finer(theirs, ours[:_ROWS].cpu(), layer.spec.dtype) for theirs in stored)


def _is_finer(theirs: Tensor, ours: Tensor, dtype: torch.dtype) -> bool:
    if not theirs.is_floating_point() or torch.equal(theirs, ours.to(dtype).to(theirs.dtype)):
        return False
    return bool(torch.cosine_similarity(theirs.float().flatten(), ours.flatten(), 0) > _ALIKE)
