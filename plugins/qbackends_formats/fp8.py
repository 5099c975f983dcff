"""transformers' own FP8 checkpoints, as DeepSeek and Qwen publish them, and fbgemm's."""

from __future__ import annotations

from qbackends import CheckpointError, QuantWeight
from qbackends.formats import Format, Settings, Shapes, Tensors, ending_in

from . import small_floats


class Fp8(Format):
    name = "fp8"
    aliases = ("fbgemm_fp8",)
    marks = ("weight_scale_inv", "weight_scale")
    shares = row_tensors = ("weight",)

    def check(self, settings: Settings) -> None:
        if (kind := settings.typed(str, "fmt")) not in (None, "e4m3"):
            raise CheckpointError(f"its FP8 type is {kind!r}, and we read 'e4m3'")
        if settings.get("activation_scheme", "activation_scale_ub"):
            settings.note_rounded_activations()

    def detect(self, stored: Shapes, settings: Settings) -> bool:
        weights = (stored.get(f"{prefix}weight") for prefix in ending_in(stored, *self.marks))
        return any(weight and weight.dtype == small_floats.E4M3 for weight in weights)

    def decode(self, tensors: Tensors, settings: Settings, in_features: int | None) -> QuantWeight:
        # In spite of its name, `weight_scale_inv` multiplies.
        name = "weight_scale" if "weight_scale" in tensors else "weight_scale_inv"
        if all(mark in tensors for mark in self.marks):
            raise CheckpointError("'weight_scale' is surplus beside 'weight_scale_inv'")
        return small_floats.fp8(tensors, name, settings.get("weight_block_size"))
