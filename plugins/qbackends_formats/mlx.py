"""MLX's affine weights: codes in our own bit order, with a float scale and offset for a group."""

from __future__ import annotations

import re

import torch

from qbackends import CheckpointError, QuantWeight, Scheme
from qbackends.formats import Format, Settings, Shapes, Tensors, ending_in, take, take_scales

_STACK = re.compile(r"(.*)\.switch_mlp\.((?:gate|up|down)_proj\.(?:weight|scales|biases))")


class Mlx(Format):
    name = "mlx"
    marks = ("biases",)
    shares = row_tensors = ("weight", "scales")

    def stacks(self, stored: Shapes) -> dict[str, tuple[str, str]]:
        found = filter(None, map(_STACK.fullmatch, stored))
        return {match[0]: (f"{match[1]}.experts", match[2]) for match in found}

    def check(self, settings: Settings) -> None:
        if (mode := settings.typed(str, "mode")) not in (None, "affine"):
            raise CheckpointError(f"it is in MLX's mode {mode!r}, and we read 'affine'")

    def detect(self, stored: Shapes, settings: Settings) -> bool:
        weights = (
            stored.get(f"{prefix}weight") for prefix in ending_in(stored, "scales", "biases")
        )
        return any(weight and weight.dtype == torch.uint32 for weight in weights)

    def decode(self, tensors: Tensors, settings: Settings, in_features: int | None) -> QuantWeight:
        """The shapes give the bits and groups, so the settings for single layers are not needed."""
        packed = take(tensors, "weight", (torch.uint32,), None, None).view(torch.int32)
        scales = take_scales(tensors, "scales", len(packed), None)
        offsets = take_scales(tensors, "biases", *scales.shape)
        own = settings.get(settings.layer)
        claimed = (Settings(own) if isinstance(own, dict) else settings).typed(int, "bits") or 4
        width = in_features or packed.shape[1] * 32 // max(claimed, 1)
        bits, spare = divmod(packed.shape[1] * 32, width)
        if spare or bits not in (2, 3, 4, 5, 6, 8) or width % scales.shape[1]:
            raise CheckpointError(f"'weight' and 'scales' do not fit {width} inputs")
        scheme = Scheme(bits, width // scales.shape[1], False, offsets=True)
        return QuantWeight(scheme, width, packed, scales, offsets=offsets)
