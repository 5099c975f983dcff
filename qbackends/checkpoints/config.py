"""Turn stored settings into transformers' configs, repairing or refusing what was hand-edited."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..errors import CheckpointError, describe
from ..integrations.pretrained import NAME_KEY
from ..integrations.skeleton import need_transformers
from . import remote_code
from .containers.base import COUNT_LIMIT, Container
from .containers.jsonfile import unquoted

LABEL_LIMIT = 1_000_000

_COUNTS = ("layer", "layers", "experts", "blocks", "depth")
_TEXT = ("id2label", "label2id", NAME_KEY, "transformers_version")

# Each rule is a pattern for keys, the allowed range in words, and a test of that range.
_RULES: tuple[tuple[str, str, Callable[[float], bool]], ...] = (
    (
        r"(.*_)?(eps|epsilon)|partial_rotary_factor|rotary_pct",
        "0 or more",
        lambda value: 0 <= value < math.inf,
    ),
    (
        r"(.*_)?rope_theta|rotary_emb_base|rope_local_base_freq|(attn|final)_logit_softcapping"
        r"|query_pre_attn_scalar|logits_scaling|(original_)?max_position_embeddings"
        r"|relative_attention_(max_distance|num_buckets)"
        r"|rope_(parameters|scaling)\.(.*\.)?(rope_theta|factor|(low|high)_freq_factor)",
        "more than 0",
        lambda value: 0 < value < math.inf,
    ),
    (r".*(multiplier|scale|scaling)", "finite", math.isfinite),
    (r".*(dropout|pdrop)(_prob|_rate)?", "between 0 and 1", lambda value: 0 <= value <= 1),
)
_UNLIMITED = {("max_position_embeddings", -1), ("max_position_embeddings", 0)}
"""The settings of models that have no limit on their length, such as XLNet and Mamba."""


def make_config(values: dict[str, Any], file: Path) -> Any:
    """transformers' config object for the contents of ``file``. Remote code never runs."""
    classes = need_transformers().CONFIG_MAPPING
    try:
        values = remote_code.translate(values)
        model_type = values.get("model_type")
        if not isinstance(model_type, str) or model_type not in classes:
            raise CheckpointError(
                f"transformers has no model type {model_type!r}, and remote code is never run. "
                "Upgrade transformers, or load the model yourself and call qbackends.apply(model)"
            )
        return classes[model_type].from_dict(_tidy(values, classes[model_type]))
    except Exception as error:
        cause = error if isinstance(error, CheckpointError) else describe(error)
        raise CheckpointError(f"{file} does not describe a model: {cause}.") from error


def load_generation_config(model: Any, container: Container) -> None:
    """Give ``model`` the container's generation settings, if it has both."""
    name = "generation_config.json"
    if model.can_generate() and (stored := container.settings(name)) is not None:
        values, file = _tidy(stored, None), container.settings_file(name)
        try:
            model.generation_config = type(model.generation_config).from_dict(values)
        except Exception as error:
            raise CheckpointError(f"{file} is not usable: {describe(error)}.") from error


def _tidy(values: dict[str, Any], config_class: type | None) -> dict[str, Any]:
    """Repair what editing by hand leaves, such as "4" or 4.0 for 4, and keys in capitals.

    ``kind`` is the text of the config class's annotation for a key, where it has one.
    """
    fields = {}
    if config_class is not None and dataclasses.is_dataclass(config_class):
        fields = {field.name.lower(): field for field in dataclasses.fields(config_class)}
    result = {}
    for key, value in values.items():
        key = key.strip()
        field = fields.get(key.lower())
        if key.lower() != key and not any(key == known.name for known in fields.values()):
            key = field.name if field else key.lower() if key[0].isupper() else key
        kind = str(field.type) if field else ""
        if key in _TEXT:
            pass
        elif isinstance(value, dict):
            value = _tidy(value, getattr(config_class, "sub_configs", {}).get(key))
        elif isinstance(value, list):
            value = [unquoted(item) if "str" not in kind else item for item in value]
        elif "str" not in kind or "int" in kind or "float" in kind:
            value = unquoted(value)
        if isinstance(value, str) and key.endswith(("dtype", "_act", "_function", "rope_type")):
            value = value.strip().lower()
        kind = kind or (
            "int" if key.endswith(("_id", "_length", "_tokens", "top_k", "beams")) else ""
        )
        if type(value) is float and value.is_integer() and "int" in kind and "float" not in kind:
            value = int(value)
        if type(value) is int and "float" in kind and "int" not in kind:
            value = float(value)
        limit = LABEL_LIMIT if key == "num_labels" else COUNT_LIMIT
        if type(value) is int and value > limit and key.endswith((*_COUNTS, "num_labels")):
            raise CheckpointError(f"'{key}' is {value}, and the limit is {limit}")
        result[key] = value
    return result


def check_limits(settings: Mapping[str, Any], file: object, path: str = "") -> None:
    """Refuse settings that transformers accepts, but with which a model gives NaN or crashes."""

    def refuse(key: str, wanted: str) -> CheckpointError:
        return CheckpointError(
            f"{file}: '{path}{key}' is {settings[key]!r}, and it must be {wanted}. "
            "Restore it from the config that the model was published with."
        )

    for key, value in settings.items():
        if isinstance(value, Mapping):
            check_limits(value, file, f"{path}{key}.")
        elif type(value) in (int, float) and (key, value) not in _UNLIMITED:
            if math.isnan(value):
                raise refuse(key, "a number")
            for pattern, wanted, holds in _RULES:
                if re.fullmatch(rf"(.*\.)?({pattern})", f"{path}{key}") and not holds(value):
                    raise refuse(key, wanted)
    heads, groups = settings.get("num_attention_heads"), settings.get("num_key_value_heads")
    if type(heads) is type(groups) is int and heads > 0 and (groups < 1 or heads % groups):
        raise refuse("num_key_value_heads", f"a divisor of the {heads} attention heads")
    chosen = settings.get("num_experts_per_tok")
    count = settings.get("num_local_experts") or settings.get("num_experts")
    if type(chosen) is type(count) is int and count > 1 and not 0 < chosen <= count:
        raise refuse("num_experts_per_tok", f"between 1 and the {count} experts")
    if type(window := settings.get("sliding_window")) is int and window < 1:
        kinds = settings.get("layer_types")
        if settings.get("use_sliding_window", True) and (not kinds or "sliding_attention" in kinds):
            raise refuse("sliding_window", "more than 0, or null")
