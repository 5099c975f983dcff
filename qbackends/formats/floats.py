"""An ordinary float checkpoint, which holds the dequantized weights in the model's dtype."""

from __future__ import annotations

from collections.abc import Sequence

from ..scheme import FEATURES
from .base import Format
from .contents import Contents


class Floats(Format):
    name = "float"
    writes = "floats"
    features = FEATURES

    def priority(self, contents: Contents) -> int:
        """It is chosen only for a model that was dequantized while it had an adapter."""
        return 5 if contents.has_our_modules and not (contents.layers or contents.tables) else 0

    def budget_schemes(self, is_expert: bool) -> Sequence[str]:
        return ()

    def refusal(self, contents: Contents) -> str | None:
        return contents.float_obstacle

    def vllm_refusal(self, contents: Contents) -> str | None:
        return None


FORMAT = Floats()
