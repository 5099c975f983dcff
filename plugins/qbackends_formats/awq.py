"""AWQ's "gemm" files: ``qweight`` [in, out / 8], ``qzeros`` [groups, out / 8], ``scales``."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from qbackends import CheckpointError, QuantWeight, toolkit
from qbackends.formats import Contents, LayerInfo, Settings, Shapes, Tensors, take, take_scales
from qbackends.toolkit import FLOATS, narrowed, row_blocks

from . import groups, shared

_COLUMN_OF_NIBBLE = [0, 2, 4, 6, 1, 3, 5, 7]
_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]


def _unpack(words: Tensor) -> Tensor:
    """The uint8 codes [rows, out] in the words [rows, out / 8]."""
    nibbles = toolkit.unpack(words, 4, 8 * words.shape[1]).unflatten(1, (-1, 8))
    return torch.flatten(nibbles[:, :, _NIBBLE_OF_COLUMN], 1)


def _pack(codes: Tensor) -> Tensor:
    return toolkit.pack(codes.unflatten(1, (-1, 8))[:, :, _COLUMN_OF_NIBBLE].flatten(1), 4)


def decode(tensors: Tensors, settings: Settings, in_features: int | None = None) -> QuantWeight:
    """A layer's weight, with its codes packed along the inputs as ours are."""
    qweight = take(tensors, "qweight", (torch.int32,), in_features, None)
    width, words = qweight.shape
    scales = take_scales(tensors, "scales", None, 8 * words)
    zeros = _unpack(take(tensors, "qzeros", (torch.int32,), len(scales), words))
    packed = qweight.new_empty(8 * words, toolkit.words(width, 4))
    for block in row_blocks(words, 8 * width, qweight.device):
        packed[8 * block.start : 8 * block.stop] = toolkit.pack(_unpack(qweight[:, block]).T, 4)
    size = settings.typed(int, "group_size", "q_group_size")
    return groups.assemble(
        4, width, packed, scales.T, zeros.T, claimed_size=size, settings=settings
    )


def encode(weight: QuantWeight) -> dict[str, Tensor]:
    """A layer's tensors. AWQ stores zero points even for a symmetric weight."""
    return {
        "qweight": _pack(weight.codes().T),
        "qzeros": _pack(groups.zero_points(weight).T),
        "scales": narrowed(weight.scales).T,
    }


class AWQ(shared.BlockFormat):
    name = "awq"
    marks = ("qweight", "qzeros")
    shares = ("scales",)
    has_activation_scales = True
    decode = staticmethod(decode)
    encode = staticmethod(encode)

    def check(self, settings: Settings) -> None:
        version = settings.typed(str, "version", "checkpoint_format", "format") or "gemm"
        if version != "gemm" or settings.typed(str, "backend") == "llm-awq":
            version = "llm-awq" if version == "gemm" else version
            raise CheckpointError(f"its AWQ layout is {version!r}; we read 'gemm'")
        settings.typed(int, "group_size", "q_group_size")

    def detect(self, stored: Shapes, settings: Settings) -> bool:
        return shared.packed_axis(stored) == "outputs"

    def outputs(self, tensors: Tensors) -> int:
        return take(tensors, "scales", FLOATS, None, None).shape[1]

    def priority(self, contents: Contents) -> int:
        return 10

    def layer_refusal(self, layer: LayerInfo) -> str | None:
        if layer.scheme.bits != 4:
            return f"it holds 4 bits, not {layer.scheme}. Quantize with 'int4'"
        if layer.out_features % 8:
            return f"it packs outputs in eights, and there are {layer.out_features}"
        return (
            shared.no_conv1d(layer)
            or shared.no_fp32_layer(layer)
            or shared.no_codebook(layer)
            or shared.no_act_order(layer)
            or shared.no_partial_group(layer)
        )

    def vllm_refusal(self, contents: Contents) -> str | None:
        scheme = self.common_scheme(contents)
        if (scheme.group_size or 32) % 32:
            return f"its AWQ groups are multiples of 32, and this is {scheme}"
        return shared.no_float_experts(contents)

    def describe(self, contents: Contents) -> dict[str, Any]:
        return {
            "quant_method": self.name,
            "version": "gemm",
            "bits": 4,
            "group_size": self.common_scheme(contents).group_size or -1,
            "zero_point": True,
            "modules_to_not_convert": contents.float_names,
        }
