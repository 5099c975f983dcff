"""AWQ's "gemm" files: ``qweight`` [in, out / 8], ``qzeros`` [groups, out / 8], ``scales``."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import bitpack
from ..errors import CheckpointError
from ..weight import QuantWeight, narrowed, row_blocks
from . import groups
from .base import FLOATS, Contents, Format, Settings, Tensors, take, take_scales

_COLUMN_OF_NIBBLE = [0, 2, 4, 6, 1, 3, 5, 7]
_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]


def check(settings: Settings) -> None:
    """Refuse AWQ's other layouts."""
    version = settings.typed(str, "version", "checkpoint_format", "format") or "gemm"
    if version != "gemm" or settings.typed(str, "backend") == "llm-awq":
        version = "llm-awq" if version == "gemm" else version
        raise CheckpointError(f"its AWQ layout is {version!r}; we read 'gemm'")
    settings.typed(int, "group_size", "q_group_size")


def _unpack(words: Tensor) -> Tensor:
    """[rows, out / 8] -> uint8 [rows, out]."""
    nibbles = bitpack.unpack(words, 4, 8 * words.shape[1]).unflatten(1, (-1, 8))
    return torch.flatten(nibbles[:, :, _NIBBLE_OF_COLUMN], 1)


def _pack(codes: Tensor) -> Tensor:
    return bitpack.pack(codes.unflatten(1, (-1, 8))[:, :, _COLUMN_OF_NIBBLE].flatten(1), 4)


def decode(tensors: Tensors, settings: Settings, in_features: int | None = None) -> QuantWeight:
    """One layer."""
    qweight = take(tensors, "qweight", (torch.int32,), in_features, None)
    width, words = qweight.shape
    scales = take_scales(tensors, "scales", None, 8 * words)
    zeros = _unpack(take(tensors, "qzeros", (torch.int32,), len(scales), words))
    packed = qweight.new_empty(8 * words, bitpack.words(width, 4))
    for block in row_blocks(words, 8 * width, qweight.device):
        packed[8 * block.start : 8 * block.stop] = bitpack.pack(_unpack(qweight[:, block]).T, 4)
    size = settings.typed(int, "group_size", "q_group_size")
    return groups.assemble(
        4, width, packed, scales.T, zeros.T, claimed_size=size, settings=settings
    )


def encode(weight: QuantWeight) -> dict[str, Tensor]:
    """One layer."""
    groups.need_integers(weight.scheme)
    if weight.scheme.bits != 4:
        raise CheckpointError(f"it holds 4 bits, not {weight.scheme}. Quantize with 'int4'")
    groups.need_input_order(weight)
    groups.need_whole_groups(weight)
    if weight.out_features % 8:
        raise CheckpointError(
            f"it packs outputs in eights, and there are {weight.out_features}. "
            "Use the format 'compressed-tensors'"
        )
    return {
        "qweight": _pack(weight.codes().T),
        "qzeros": _pack(groups.zero_points(weight).T),
        "scales": narrowed(weight.scales).T,
    }


def _describe(contents: Contents) -> dict[str, Any]:
    (scheme,) = set(contents.schemes.values())
    return {
        "quant_method": "awq",
        "version": "gemm",
        "bits": 4,
        "group_size": scheme.group_size or -1,
        "zero_point": True,
        "modules_to_not_convert": list(contents.floats),
    }


FORMAT = Format(
    "awq",
    marks=("qweight", "qzeros"),
    shares=("scales",),
    outputs=lambda tensors: take(tensors, "scales", FLOATS, None, None).shape[1],
    decode=decode,
    check=check,
    encode=encode,
    describe=_describe,
)
