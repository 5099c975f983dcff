"""transformers' own conversions between the tensors that a family stores and those of its model."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ..errors import CheckpointError, describe


def transforms_of(model: Any, **options: Any) -> list[Any]:
    """The model's plain renamings, and its converters, which stack, join or split tensors."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    return list(get_model_conversion_mapping(model, **options))


def rename(transforms: Iterable[Any], key: str) -> str:
    """The stored name ``key`` after every plain renaming."""
    for transform in transforms:
        if not hasattr(transform, "operations"):
            key = transform.rename_source_key(key)[0]
    return key


def find_converter(transforms: Iterable[Any], key: str) -> tuple[Any, str, str, list[str]] | None:
    """The converter for the renamed ``key``, its target, the part ``key`` plays, and all parts."""
    for transform in transforms:
        if hasattr(transform, "operations"):
            target, part = transform.rename_source_key(key)
            if part is not None:
                return transform, target, part, transform.source_patterns
    return None


def convert(
    model: Any, converter: Any, target: str, parts: Mapping[str, list[Tensor]]
) -> dict[str, Tensor]:
    """The model's tensors, of which ``target`` is the first, from the stored ones by part."""
    converter = copy.deepcopy(converter)
    converter.collected_tensors.update(parts)
    result = converter.convert(target, model=model, config=model.config)
    return {name: got[0] if isinstance(got, list) else got for name, got in result.items()}


def reverter(model: Any) -> Callable[[dict[str, Tensor]], dict[str, Tensor]]:
    """A function that gives tensors the names and shapes that the family's checkpoints have.

    transformers 5 renames and fuses tensors as it loads them, and this undoes that.
    """
    if not hasattr(model, "all_tied_weights_keys"):
        return dict
    from transformers.core_model_loading import revert_weight_conversion

    found = transforms_of(model, add_legacy=False)
    conversions = [each for each in found if type(each).__name__ != "PrefixChange"]
    stand_in = SimpleNamespace(
        _weight_conversions=conversions, config=model.config, get_parameter=model.get_parameter
    )

    def revert(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        try:
            return dict(revert_weight_conversion(stand_in, tensors))
        except Exception as error:
            cause = f"this family does not store its weights as layers ({describe(error)})"
            raise CheckpointError(cause) from None

    return revert if conversions else dict
