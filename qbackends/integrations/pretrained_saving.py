"""What saving needs from a transformers model: its settings, its ties and its stored names."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterable
from typing import Any

from . import diffusers
from .pretrained import is_pretrained

_STALE = ("quantization_config", "compression_config", "wbits", "groupsize", "quantization_bit")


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


def model_settings(
    model: Any, quantization: dict[str, Any] | None, untied: bool = False
) -> dict[str, dict[str, Any]]:
    """The config, and the generation settings of a model that generates, by file name."""
    settings = {}
    values = diffusers.settings(model) if diffusers.is_model(model) else {}
    if is_pretrained(model):
        config = copy.deepcopy(model.config)
        for part in (config, config.get_text_config()):
            for key in (*_STALE, "_pre_quantization_dtype", "_is_quantized"):
                vars(part).pop(key, None)
            if untied:
                part.tie_word_embeddings = False
        values = json.loads(config.to_json_string())
        dtype = str(model.dtype).removeprefix("torch.")
        values |= {"architectures": [type(model).__name__], "dtype": dtype, "torch_dtype": dtype}
        _spell_for_old_readers(values)
        if model.can_generate() and model.generation_config is not None:
            settings["generation_config.json"] = json.loads(
                model.generation_config.to_json_string()
            )
    if quantization is not None:
        values["quantization_config"] = quantization
    return settings | {"config.json": values}


def _spell_for_old_readers(values: dict[str, Any]) -> None:
    """transformers 4 passes over ``rope_parameters`` in silence, and would use its defaults."""
    for value in values.values():
        if isinstance(value, dict) and "model_type" in value:
            _spell_for_old_readers(value)
    rope = values.get("rope_parameters")
    if not isinstance(rope, dict):
        return
    if (
        isinstance(local := rope.get("sliding_attention"), dict)
        and "gemma3" in values["model_type"]
    ):
        values["rope_local_base_freq"] = local["rope_theta"]
        values["rope_theta"] = rope["full_attention"]["rope_theta"]
        if rope["full_attention"]["rope_type"] != "default":
            values["rope_scaling"] = rope["full_attention"]
    if "rope_theta" not in rope:
        return
    is_neox = values["model_type"].startswith("gpt_neox")
    values.setdefault("rotary_emb_base" if is_neox else "rope_theta", rope["rope_theta"])
    if "partial_rotary_factor" in rope:
        key = "rotary_pct" if is_neox else "partial_rotary_factor"
        values.setdefault(key, rope["partial_rotary_factor"])
    if rope.get("rope_type", "default") != "default" or "mrope_section" in rope:
        values.setdefault("rope_scaling", rope)
