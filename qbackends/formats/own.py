"""The formats that belong to the core: our own, float checkpoints and GGUF.

A plugin's format encodes single layers, which the core stores under the family's names in a
folder of safetensors. Each of these three instead decides how the whole model is stored.
"""

from __future__ import annotations

import re
from typing import Literal

import torch

from ..scheme import FEATURES, Scheme
from .base import WritableFormat
from .contents import Contents


class OwnFormat(WritableFormat):
    """``model_refusal`` is its only rule, and is asked about any model, quantized or not."""

    features = FEATURES
    writes: Literal["state_dict", "floats", "file"]
    """What ``save`` stores: our modules' state dict, dequantized weights, or a GGUF file."""
    default_head = "int8"
    """The scheme that the ``quantize`` command gives the head."""

    def family_refusal(self, model_type: object) -> str | None:
        """Why it can hold no model of this ``model_type``, or None."""
        return None

    def vllm_refusal(self, contents: Contents) -> str | None:
        return "it does not read this format"

    def alike(self, name: str, is_expert: bool) -> str:
        """Engines stack a block's experts, so those of one projection share a scheme."""
        return re.sub(r"\d+(?=\.[^.]+$)", "*", name) if is_expert else name

    def float_bytes(self, name: str, dimensions: int, dtype: torch.dtype) -> int:
        """The most bytes that each element of an unquantized tensor takes."""
        return dtype.itemsize

    def tie_bytes(self, scheme: Scheme) -> int:
        """The bytes that stand for an embedding whose table is stored with the head."""
        return 0
