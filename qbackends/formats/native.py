"""Our own format: a model's ``state_dict``, under the names that its modules have in memory.

It holds any model. ``nn.state`` defines a layer's entries, since they are also its state dict.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import CheckpointError, WeightError
from ..nn import state
from ..scheme import Scheme
from ..weight import QuantWeight
from .base import Settings, Shaped, Shapes, Tensors, ending_in, take, take_scales
from .contents import Contents
from .own import OwnFormat


class Native(OwnFormat):
    name = "qbackends"
    writes = "state_dict"
    marks = ("packed",)
    shares = tuple(key for key in state.KEYS if key != "packed")
    has_activation_scales = True

    def is_header(self, stored: Shaped) -> bool:
        """Whether a tensor only stands in the place of a matrix that is stored elsewhere."""
        return stored.dtype == torch.int32 and len(stored.shape) == 1

    def detect(self, stored: Shapes, settings: Settings) -> bool:
        has_header = any(map(self.is_header, stored.values()))
        if settings.label == self.name:
            # Our modules may hold floats alone, after `dequantize` on a model that has an adapter.
            return has_header or bool(ending_in(stored, "act.scales"))
        return has_header and super().detect(stored, settings)

    def check(self, settings: Settings) -> None:
        version = settings.typed(int, "version")
        if version not in (None, *state.VERSIONS):
            raise CheckpointError(
                f"it is in version {version} of our format, and this qbackends reads up to "
                f"version {state.VERSIONS[-1]}. Upgrade qbackends"
            )

    def outputs(self, tensors: Tensors) -> int:
        return len(take(tensors, "packed", (torch.int32,), None, None))

    def decode(self, tensors: Tensors, settings: Settings, in_features: int | None) -> QuantWeight:
        take_scales(tensors, "scales", None, None)
        try:
            return state.read(tensors)
        except WeightError as error:
            cause = str(error).partition(": ")[2] or str(error)
            lost = "'zeros' is missing: " * ("zero points" in cause and "zeros" not in tensors)
            raise CheckpointError(lost + cause) from None

    def encode(self, weight: QuantWeight) -> dict[str, Tensor]:
        return state.entries(weight)

    def budget_schemes(self, is_expert: bool) -> Sequence[str]:
        # IQ4_XS would lose less still, but it decodes at half the speed.
        return (*super().budget_schemes(is_expert), "q4_k", "q5_k")

    def tie_bytes(self, scheme: Scheme) -> int:
        return int(state.header(scheme, 1, False).nbytes)

    def priority(self, contents: Contents) -> int:
        return 1

    def describe(self, contents: Contents) -> dict[str, Any] | None:
        version = state.version_for([*contents.schemes, *contents.tables])
        label = {"quant_method": self.name, "version": version}
        return label if contents.has_our_modules else None
