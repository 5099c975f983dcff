"""An ordinary float checkpoint, which holds the dequantized weights in the model's dtype."""

from __future__ import annotations

from .base import Format
from .contents import Contents


class Floats(Format):
    name = "float"
    writes = "floats"

    def priority(self, contents: Contents) -> int:
        """It is chosen only for a model that was dequantized while it had an adapter."""
        return 5 if contents.has_our_modules and not contents.layers else 0

    def refusal(self, contents: Contents) -> str | None:
        return contents.float_obstacle

    def vllm_refusal(self, contents: Contents) -> str | None:
        return None


FORMAT = Floats()
