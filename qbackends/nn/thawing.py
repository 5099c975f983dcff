"""Modules that turn back into float ones where PEFT wants to train them in full.

For ``modules_to_save`` and task heads, PEFT copies a module and trains the copy's parameters. A
quantized copy has none, so it would silently stay as it was.
"""

from __future__ import annotations

from typing import Any

from torch import nn


class Thawing(nn.Module):
    """A mix-in that watches the name under which it is listed.

    That is a module's only sign of where it stands, and every optimizer, save and load asks for it.
    """

    def _as_float(self) -> nn.Module:
        """A float module with the same values, whose weight is trainable."""
        raise NotImplementedError

    def named_modules(
        self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Any:
        if ".modules_to_save." in f".{prefix}":
            thawed = self._as_float()
            object.__setattr__(self, "__dict__", vars(thawed))
            object.__setattr__(self, "__class__", type(thawed))
        return nn.Module.named_modules(self, memo, prefix, remove_duplicate)
