"""A fused projection, such as qkv, whose parts were quantized separately and cannot be merged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import state, to_float


class Joined(nn.ModuleList):
    """Linear layers that read one input, with their outputs side by side."""

    weight = state.ENTRY

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        super().__init__(layers)
        self.in_features = layers[0].in_features
        self.out_features = sum(layer.out_features for layer in layers)

    def forward(self, input: Tensor) -> Tensor:
        return torch.cat([layer(input) for layer in self], dim=-1)

    def _as_float(self) -> nn.Module:
        """The one float layer that the model's class has here."""
        parts: list[Any] = list(self)
        bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
        weights = {"weight": torch.cat([part.weight for part in parts]), "bias": bias}
        return to_float.rebuilt(self, nn.Linear, to_float.parameters(weights), set(self._modules))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # A float model expects a matrix here, so it raises instead of keeping a random one.
        destination[prefix + "weight"] = torch.tensor([len(self)], dtype=torch.int32)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        others = {k: v for k, v in state_dict.items() if k != prefix + "weight" or v.ndim != 1}
        super()._load_from_state_dict(others, prefix, *rest)
