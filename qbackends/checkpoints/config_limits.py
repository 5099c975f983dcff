"""Refuse settings that transformers accepts, but with which a model can only give NaN or crash."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import CheckpointError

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


def check(settings: Mapping[str, Any], file: object, path: str = "") -> None:
    """Raise CheckpointError for the first setting, at any depth, that is out of its range."""

    def refuse(key: str, wanted: str) -> CheckpointError:
        return CheckpointError(
            f"{file}: '{path}{key}' is {settings[key]!r}, and it must be {wanted}. "
            "Restore it from the config that the model was published with."
        )

    for key, value in settings.items():
        if isinstance(value, Mapping):
            check(value, file, f"{path}{key}.")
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
