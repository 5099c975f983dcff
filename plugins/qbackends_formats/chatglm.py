"""ChatGLM's own files: signed ``weight`` bytes or nibbles, and one ``weight_scale`` a row."""

from __future__ import annotations

import torch

from qbackends import CheckpointError, QuantWeight, Scheme
from qbackends.formats import Format, Settings, Shapes, Tensors, take, take_scales
from qbackends.toolkit import FLOATS

from .groups import swap_nibbles, to_words


def decode(tensors: Tensors, settings: Settings, in_features: int | None = None) -> QuantWeight:
    """A layer's weight. Only ``in_features`` or ``quantization_bit`` tells 4 bits from 8."""
    stream = take(tensors, "weight", (torch.int8,), None, None).view(torch.uint8)
    scales = take_scales(tensors, "weight_scale", len(stream)).unsqueeze(1)
    length = stream.shape[1]
    bits = claimed = settings.typed(int, "quantization_bit")
    if in_features is not None:
        bits = {length: 8, 2 * length: 4}.get(in_features)
    if bits not in (4, 8):
        raise CheckpointError(f"rows of {length} bytes in 'weight' fit neither 4 nor 8 bits")
    if claimed not in (None, bits):
        settings.note(
            f"The settings say 'quantization_bit: {claimed}', but the tensors hold {bits} bits. "
            "They are read as the tensors say."
        )
    # Flipping the sign bit turns two's complement into a code with its zero in the middle.
    stream = stream ^ 0x80 if bits == 8 else swap_nibbles(stream) ^ 0x88
    return QuantWeight(Scheme(bits), length * 8 // bits, to_words(stream), scales)


class ChatGLM(Format):
    name = "chatglm"
    marks = ("weight_scale",)
    shares = ("weight",)
    decode = staticmethod(decode)

    def detect(self, stored: Shapes, settings: Settings) -> bool:
        """Other formats have a ``weight_scale`` too, so the config must agree."""
        agrees = settings.get("quantization_bit") or settings.model_type == "chatglm"
        return bool(agrees) and super().detect(stored, settings)

    def outputs(self, tensors: Tensors) -> int:
        return len(take(tensors, "weight_scale", FLOATS, None))
