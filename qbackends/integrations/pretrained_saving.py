"""The private names of transformers that are needed to save a model as its family stores it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ..errors import CheckpointError, describe

Revert = Callable[[dict[str, Tensor]], dict[str, Tensor]]


def declared_ties(model: Any) -> dict[str, str]:
    """The tensors that the model's class ties when it is loaded, and what it ties them to."""
    if hasattr(model, "get_expanded_tied_weights_keys"):
        try:
            return dict(model.get_expanded_tied_weights_keys(all_submodels=True))
        except ValueError:  # its patterns look for parameters, and a quantized weight is not one
            return dict(model.all_tied_weights_keys)
    if model.config.tie_word_embeddings:  # transformers 4
        names = {module: name for name, module in model.named_modules()}
        head, table = model.get_output_embeddings(), model.get_input_embeddings()
        if head in names and table in names:
            return {f"{names[head]}.weight": f"{names[table]}.weight"}
    return {}


def reverter(model: Any) -> Revert:
    """A function that gives tensors the names and shapes that the family's checkpoints have.

    transformers 5 renames and fuses tensors as it loads them, and this undoes that.
    """
    if not hasattr(model, "all_tied_weights_keys"):
        return dict
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import revert_weight_conversion

    found = get_model_conversion_mapping(model, add_legacy=False)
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


def fp32_modules(model: Any) -> Iterable[str]:
    """The patterns of the modules that the model's class keeps in float32."""
    return getattr(model, "_keep_in_fp32_modules", None) or ()


def scaled_activation(model: Any) -> tuple[str, str] | None:
    """The activation on which transformers expects scales, if any, and the layer before it."""
    from transformers.integrations.awq import AWQ_SCALES_MAPPINGS

    names = AWQ_SCALES_MAPPINGS.get(model.config.model_type)
    return (names["act"], names["layer_before_act"]) if names else None


def can_rebuild(model: Any) -> bool:
    """Whether ``load`` can build this class: it is transformers' own, in version 5.1 or later."""
    return type(model).__module__.startswith("transformers.") and hasattr(model, "_get_dtype_plan")


def as_read(settings: dict[str, Any]) -> Any:
    """Settings as a reader gets them. transformers writes inf as {"__float__": "Infinity"}."""
    return json.loads(
        json.dumps(settings), object_hook=lambda t: float(t["__float__"]) if "__float__" in t else t
    )
