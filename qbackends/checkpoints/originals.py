"""Tell whether a folder holds the float model that a quantized one was made from."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import CheckpointError
from ..marking import ORIGIN, pretrained
from ..nn.linear import Linear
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
    layers = [module for module in model.modules() if isinstance(module, Linear)]
    origins = [vars(module).get(ORIGIN) for module, _ in pretrained(model)]
    for checkpoint in _float_checkpoints(folder):
        if any(_is_same(origin, folder) for origin in origins if origin):
            return True
        if any(_rounds_to(checkpoint, layer) for layer in layers[:_LAYERS]):
            return True
    return False


def _float_checkpoints(folder: Path) -> Iterator[Checkpoint]:
    """A folder whose settings are damaged, or that holds several sets, is read file by file."""
    files = [file for file in folder.glob("*") if file.suffix in SUFFIXES]
    for path in [folder, *files] if files else ():
        with suppress(CheckpointError):  # what cannot be opened is no model to lose
            if (checkpoint := Checkpoint(path)).format is None:
                yield checkpoint
            if path is folder:
                return


def _is_same(origin: Any, folder: Path) -> bool:
    return os.path.isdir(origin) and os.path.samefile(origin, folder)


def _rounds_to(checkpoint: Checkpoint, layer: Linear) -> bool:
    """Whether a stored matrix is near the layer's weight, and holds more than that weight does."""
    weight, is_transposed = layer.unpack(), "nf" in vars(layer)
    ours = weight.dequantize().T if is_transposed else weight.select(slice(_ROWS)).dequantize()
    shape = (weight.out_features, weight.in_features)[:: -1 if is_transposed else 1]
    stored = (e.read(slice(_ROWS)) for e in checkpoint.floats.values() if e.shape == shape)
    return any(_is_finer(theirs, ours[:_ROWS].cpu(), layer.spec.dtype) for theirs in stored)


def _is_finer(theirs: Tensor, ours: Tensor, dtype: torch.dtype) -> bool:
    if not theirs.is_floating_point() or torch.equal(theirs, ours.to(dtype).to(theirs.dtype)):
        return False
    return bool(torch.cosine_similarity(theirs.float().flatten(), ours.flatten(), 0) > _ALIKE)
