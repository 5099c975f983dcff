"""transformers' own conversions, from the tensors that a family stores to those of its model."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Converter:
    """One conversion of ``model`` that stacks, joins or splits stored tensors."""

    model: Any
    transform: Any

    @property
    def parts(self) -> tuple[str, ...]:
        """The patterns of the stored tensors that it needs."""
        return tuple(self.transform.source_patterns)

    def run(self, target: str, parts: Mapping[str, list[Tensor]]) -> dict[str, Tensor]:
        """The model's tensors, of which ``target`` is the first, from the stored ones by part."""
        transform = copy.deepcopy(self.transform)
        transform.collected_tensors.update(parts)
        result = transform.convert(target, model=self.model, config=self.model.config)
        return {name: got[0] if isinstance(got, list) else got for name, got in result.items()}


class Conversions:
    """The renamings and converters of a transformers model. With None, there are none."""

    def __init__(self, model: Any) -> None:
        self._model, self._transforms = model, []
        if model is not None:
            from transformers.conversion_mapping import get_model_conversion_mapping

            self._transforms = get_model_conversion_mapping(model)

    def rename(self, key: str) -> str:
        """The stored name ``key`` after every plain renaming."""
        for transform in self._transforms:
            if not hasattr(transform, "operations"):
                key = transform.rename_source_key(key)[0]
        return key

    def converter(self, key: str) -> tuple[Converter, str, str] | None:
        """The converter that takes the renamed ``key``, its target, and the part ``key`` plays."""
        for transform in self._transforms:
            if hasattr(transform, "operations"):
                target, part = transform.rename_source_key(key)
                if part is not None:
                    return Converter(self._model, transform), target, part
        return None
