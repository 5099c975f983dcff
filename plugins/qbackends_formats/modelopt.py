"""The FP8 and NVFP4 checkpoints of NVIDIA's Model Optimizer."""

from __future__ import annotations

import torch

from qbackends import CheckpointError, QuantWeight
from qbackends.formats import Format, Settings, Shapes, Tensors, ending_in

from . import small_floats


class ModelOpt(Format):
    name = "modelopt"
    aliases = ("modelopt_fp4",)
    marks = ("weight_scale", "weight_scale_2")
    shares = row_tensors = ("weight",)

    def check(self, settings: Settings) -> None:
        kind = settings.typed(str, "quant_algo")
        if kind is not None and ("awq" in kind or "int" in kind or "mx" in kind):
            raise CheckpointError(f"its 'quant_algo' is {kind.upper()}; we read FP8 and NVFP4")

    def detect(self, stored: Shapes, settings: Settings) -> bool:
        """Older ones have no label. Those in FP8 are read as transformers' are."""
        return bool(ending_in(stored, "weight_scale_2"))

    def decode(self, tensors: Tensors, settings: Settings, in_features: int | None) -> QuantWeight:
        is_fp4 = "weight" in tensors and tensors["weight"].dtype == torch.uint8
        if is_fp4 or "weight_scale_2" in tensors:
            factor = small_floats.one_scale(tensors, "weight_scale_2")
            return small_floats.nvfp4(tensors, "weight", "weight_scale", factor)
        if "weight_scale" in tensors and tensors["weight_scale"].ndim == 4:  # tiles: [n, 1, k, 1]
            tensors = {**tensors, "weight_scale": tensors["weight_scale"].squeeze((1, 3))}
        return small_floats.fp8(tensors, "weight_scale")
