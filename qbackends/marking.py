"""Tell a transformers model that it is quantized, so that it never saves its weights as floats."""

from __future__ import annotations

import re
import sys
from copy import copy
from typing import Any

from torch import nn

from .nn import state
from .nn.linear import Linear

METHOD = "qbackends"
_LEFT_BY_OTHERS = (
    *("hf_quantizer", "is_quantized", "quantization_method"),
    *("is_loaded_in_8bit", "is_loaded_in_4bit", "is_8bit_serializable", "is_4bit_serializable"),
)


def mark(model: nn.Module) -> None:
    """Make ``save_pretrained`` write our format, for each quantized transformers model inside."""
    if (modeling := sys.modules.get("transformers.modeling_utils")) is None:
        return
    outer: list[str] = []
    for name, module in model.named_modules():
        if isinstance(module, modeling.PreTrainedModel) and any(
            isinstance(child, Linear) for child in module.modules()
        ):
            # Conversions back to a family's stored layout would cut and join packed tensors.
            module._weight_conversions = []
            _drop_dead_ties(module)
            if not name.startswith(tuple(outer)):
                outer.append(f"{name}." if name else "")
                _own_config(model, module)
                module.config.quantization_config = {
                    "quant_method": METHOD,
                    "version": state.VERSION,
                }
                theirs = getattr(vars(module).get("hf_quantizer"), "quantization_config", None)
                if getattr(theirs, "quant_method", None) != METHOD:
                    for attribute in _LEFT_BY_OTHERS:
                        vars(module).pop(attribute, None)


def _own_config(root: nn.Module, model: Any) -> None:
    """Give ``model`` a config of its own, since a float model may have been built from the same."""
    shared = model.config
    if getattr(shared, "quantization_config", None) is None:
        own = copy(shared)
        for module in root.modules():
            if vars(module).get("config") is shared:
                vars(module)["config"] = own


def _drop_dead_ties(model: Any) -> None:
    """``tie_weights`` raises at a pattern that matches no parameter, as for a quantized table."""
    try:
        model.get_expanded_tied_weights_keys()
    except ValueError:
        names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
        model._tied_weights_keys = {
            target: source
            for target, source in model._tied_weights_keys.items()
            if all(any(re.match(side, name) for name in names) for side in (target, source))
        }
    except AttributeError:  # transformers 4 ties without patterns
        pass
