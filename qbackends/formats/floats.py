"""An ordinary float checkpoint, which holds the dequantized weights in the model's dtype."""

from __future__ import annotations

from collections.abc import Sequence

from .contents import Contents
from .own import OwnFormat


class Floats(OwnFormat):
    name = "float"
    writes = "floats"

    def priority(self, contents: Contents) -> int:
        """It is chosen only for a model that was dequantized while it had an adapter."""
        return 5 if contents.has_our_modules and not (contents.layers or contents.tables) else 0

    def describe(self, contents: Contents) -> None:
        return None

    def budget_schemes(self, is_expert: bool) -> Sequence[str]:
        return ()

    def model_refusal(self, contents: Contents) -> str | None:
        return contents.float_obstacle

    def vllm_refusal(self, contents: Contents) -> str | None:
        return None
