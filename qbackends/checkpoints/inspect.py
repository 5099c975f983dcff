"""What a checkpoint holds and what is wrong with it, found a tensor at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch

from ..errors import CheckpointError, Error
from ..formats.registry import UNQUANTIZED
from ..integrations import skeleton
from ..progress import track
from ..weight import FLOATS
from .checkpoint import Checkpoint
from .config import check_limits, make_config
from .matching import Match


@dataclass
class Share:
    """The layers in one scheme, or the tensors in one dtype."""

    count: int = 0
    weights: int = 0
    nbytes: int = 0


@dataclass
class Findings:
    """What ``examine`` found. ``damage`` stops or spoils a load, and ``suspicions`` only warn."""

    path: str
    format: str
    model_type: str | None
    files: dict[str, int]
    quantized: dict[str, Share] = field(default_factory=dict)
    floats: dict[str, Share] = field(default_factory=dict)
    checked_against_config: bool = False
    suspicions: list[str] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)


def examine(checkpoint: Checkpoint) -> Findings:
    """Decode every layer and read every tensor, keeping none."""
    files = dict.fromkeys(entry.file for entry in checkpoint.entries.values())
    found = Findings(
        path=str(checkpoint.location),
        format=(checkpoint.format or UNQUANTIZED).name,
        model_type=checkpoint.config.get("model_type"),
        files={file.name: file.stat().st_size for file in files},
        suspicions=checkpoint.notes,
    )
    inputs = _match_config(checkpoint, found)
    for name, layer in track(checkpoint.layers.items(), "Checking"):
        try:
            weight = layer.decode(inputs.get(f"{name}.weight"))
        except CheckpointError as error:
            if str(error) not in found.damage:
                found.damage.append(str(error))
            continue
        kind = f"{weight.scheme}{'' if weight.perm is None else ', act-order'}"
        size = sum(entry.nbytes for entry in layer.entries.values())
        _count(found.quantized, kind, weight.out_features * weight.in_features, size)
    for entry in track(checkpoint.floats.values(), "Checking", "tensor"):
        kind = str(entry.dtype).removeprefix("torch.")
        _count(found.floats, kind, math.prod(entry.shape), entry.nbytes)
        try:
            for rows in entry.blocks() if entry.dtype in FLOATS else ():
                checkpoint.read(entry, rows)
        except CheckpointError as error:
            found.damage.append(str(error))
    return found


def _match_config(checkpoint: Checkpoint, found: Findings) -> dict[str, int]:
    """Compare names and shapes with an outline of the model that has no memory behind it."""
    try:
        config = make_config(checkpoint.config, checkpoint.config_file)
        model_class = skeleton.choose_class(config, None)
        outline = skeleton.build(model_class, config, torch.float32, len(checkpoint.entries))
    except Error:  # transformers is absent, or does not know this model
        return {}
    found.checked_against_config = True
    try:
        check_limits(outline.config.to_dict(), checkpoint.config_file)
        return Match(checkpoint, outline).inputs
    except CheckpointError as error:
        found.damage.append(str(error))
        return {}


def _count(table: dict[str, Share], kind: str, weights: int, nbytes: int) -> None:
    share = table.setdefault(kind, Share())
    share.count += 1
    share.weights += weights
    share.nbytes += nbytes
