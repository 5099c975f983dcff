"""A model's rotary frequencies, as ``Run.rotary`` holds them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class Rotary:
    """Reads a transformers rotary module without changing it.

    With dynamic or LongRoPE scaling the frequencies depend on the length. The module then keeps
    those of earlier calls, but here each call gets what a new module would give it.
    """

    def __init__(self, module: Any, by_layer_type: bool) -> None:
        self.module = module
        self.layer_types = list(module.rope_type) if by_layer_type else [None]
        self.kinds = list(module.rope_type.values()) if by_layer_type else [module.rope_type]
        self.width = 2 * len(self._field(self.layer_types[0], "inv_freq"))
        self.depends_on_length = any(map(_depends_on_length, self.kinds))

    def at(self, length: int) -> Tensor:
        """The tables for a call whose last position is ``length - 1``."""
        tables = torch.empty(len(self.kinds), self.width // 2 + 1, dtype=torch.float32)
        for table, layer_type, kind in zip(tables, self.layer_types, self.kinds, strict=True):
            table[:-1] = self._frequencies(layer_type, kind, length)
            table[-1] = self._field(layer_type, "attention_scaling")
        return tables

    def _frequencies(self, layer_type: str | None, kind: str, length: int) -> Any:
        if not _depends_on_length(kind):
            return self._field(layer_type, "inv_freq")
        from transformers import ROPE_INIT_FUNCTIONS

        config, original = self.module.config, self._field(layer_type, "original_inv_freq")
        limit = self.module.original_max_seq_len
        if kind == "longrope":
            settings = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
            limit = settings["original_max_position_embeddings"]
        if length <= limit:
            return original
        compute: Any = ROPE_INIT_FUNCTIONS[kind]
        found = compute(config, original.device, seq_len=length, layer_type=layer_type)[0]
        return found.to(original.dtype) if kind == "longrope" else found

    def _field(self, layer_type: str | None, name: str) -> Any:
        return getattr(self.module, f"{layer_type}_{name}" if layer_type else name)


def _depends_on_length(kind: str) -> bool:
    return "dynamic" in kind or kind == "longrope"
