"""GGUF's quantized tensors. A layer is one tensor of bytes, named after its ggml type."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..scheme import Scheme
from ..weight import QuantWeight, restate
from .base import Settings, Tensors, take
from .contents import Contents, LayerInfo
from .ggml_blocks import KEPT, TYPES, BlockType, WidenedType
from .own import OwnFormat

ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "phi3": "phi3",
    "gpt2": "gpt2",
}
"""GGUF's name for each of transformers' model types."""
_NAMES = ", ".join(kind.name.lower() for kind in KEPT if kind.name != "NVFP4")
_WIDE_MATRICES = (".gate.weight", "wpe.weight")
"""Routers and position tables, which llama.cpp reads in float32 only."""


def mark_of(type_name: str) -> str:
    """What follows a layer's name in the name of its tensor."""
    return f"ggml_{type_name}"


def type_for(scheme: Scheme) -> BlockType | None:
    """The type that holds ``scheme``. Larger groups fit too, by repeating their scales."""
    if scheme.group_size and scheme.group_size % 32 == 0 and not scheme.multipliers:
        scheme = replace(scheme, group_size=32)
    return next((kind for kind in KEPT if kind.scheme == scheme), None)


class Gguf(OwnFormat):
    name = "gguf"
    marks = row_tensors = tuple(map(mark_of, TYPES))
    writes = "file"
    default_head = "q8_0"

    def decode(self, tensors: Tensors, settings: Settings, in_features: int | None) -> QuantWeight:
        mark = next(iter(tensors))
        kind = TYPES[mark.removeprefix(mark_of(""))]
        rows = take(tensors, mark, (torch.uint8,), None, None)
        if rows.shape[1] % kind.size:
            raise CheckpointError(f"its rows are not whole blocks of {kind.name}")
        weight = kind.decode(rows)
        weight.check_values()
        return weight

    def remark(self, tensors: Tensors) -> str | None:
        """What ``report`` should say about a layer. No tensor is read for it."""
        kind = TYPES[next(iter(tensors)).removeprefix(mark_of(""))]
        return f"widened exactly from {kind.name}" if isinstance(kind, WidenedType) else None

    def family_refusal(self, model_type: object) -> str | None:
        known = ", ".join(ARCHITECTURES)
        return None if model_type in ARCHITECTURES else f"we write {known}, not {model_type!r}"

    def model_refusal(self, contents: Contents) -> str | None:
        for layer in contents.layers:
            if cause := self.layer_refusal(layer):
                remedy = "head='q8_0'" if layer.is_head else "such a scheme"
                return f"for '{layer.name}', {cause}. Quantize the float model with {remedy}"
        return None

    def layer_refusal(self, layer: LayerInfo) -> str | None:
        if (kind := type_for(layer.scheme)) is None:
            return f"no GGUF type holds {layer.scheme}; the schemes that fit are {_NAMES}"
        if layer.in_features % kind.width:
            others = "; q4_0, q5_1, iq4_nl and q8_0 need 32" * (kind.width > 32)
            return f"{kind.name} needs a multiple of {kind.width} inputs{others}"
        if kind.name == "NVFP4" and bool((layer.unpack().scales != 1).any()):
            return f"it has a scale for each row, and GGUF's NVFP4 has none; use one of {_NAMES}"
        return "it has act-order, and GGUF does not" if layer.act_order else None

    def default_scheme(self, calibrated: bool) -> str:
        return "q4_1" if calibrated else "q8_0"

    def encode(self, weight: QuantWeight) -> dict[str, Tensor]:
        kind = type_for(weight.scheme)
        assert kind is not None
        return {mark_of(kind.name): kind.encode(restate(weight, kind.scheme))}

    def budget_schemes(self, is_expert: bool) -> Sequence[str]:
        return (
            *("q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k"),
            *("iq4_nl", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0"),
        )

    def float_bytes(self, name: str, dimensions: int, dtype: torch.dtype) -> int:
        is_wide = dimensions == 1 or name.endswith(_WIDE_MATRICES)
        return 4 if is_wide else min(dtype.itemsize, 4)
