"""A GGUF file's metadata as a transformers config, and back."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....errors import CheckpointError, warn
from ....formats.gguf import ARCHITECTURES, Gguf
from ..base import COUNT_LIMIT
from .header import Metadata

ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
"""Settings that are stored as tensors."""

_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
_GPT2 = dict(zip(_SIZES, ("n_layer", "n_positions", "n_embd", "n_inner", "n_head"), strict=True))
_OPTIONAL = {
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
_TAKES = {
    "llama": ("expert_count", "expert_used_count"),
    "qwen3moe": ("expert_count", "expert_used_count", "expert_feed_forward_length"),
    "gemma2": ("attention.sliding_window", "attn_logit_softcapping", "final_logit_softcapping"),
    "gemma3": ("attention.sliding_window", "final_logit_softcapping"),
    "phi3": ("attention.sliding_window",),
}
_IDLE = (
    *("vocab_size", "expert_shared_feed_forward_length", "rope.scaling.finetuned"),
    *("rope.scaling.original_context_length", "rope.scaling.yarn_beta_fast"),
    "rope.scaling.yarn_beta_slow",
)
"""The settings that mean nothing where they have not been read."""
_NEUTRAL = {
    "attention.causal": True,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
_BETAS = ("beta_fast", "beta_slow")
_GEMMA_27B = {"gemma2": 46, "gemma3": 62}
"""The depths by which llama.cpp knows the models that scale their queries in another way."""


class _Own:
    """The settings that begin with the architecture's name."""

    def __init__(self, metadata: Metadata, architecture: str) -> None:
        self.metadata, self.architecture = metadata, architecture

    def count(self, key: str, default: Any = ...) -> Any:
        value = self.metadata.get(f"{self.architecture}.{key}", int, default)
        limit = COUNT_LIMIT if key.endswith("count") else 1 << 31
        if value is not None and not (default is not ... and value == 0) and not 0 < value <= limit:
            raise self.metadata.error(f"'{key}' is {value}, and it must be from 1 to {limit}")
        return value or default

    def real(self, key: str, default: Any = ...) -> Any:
        """As the shortest decimal that gives the same float32."""
        value = self.metadata.get(f"{self.architecture}.{key}", float, default)
        return value and float(str(np.float32(value)))


def to_config(
    metadata: Metadata, shapes: Mapping[str, tuple[int, ...]], rotary: Mapping[str, Tensor]
) -> dict[str, Any]:
    """``shapes`` are those of the file's tensors, and ``rotary`` holds its ``ROTARY_TENSORS``."""
    architecture = metadata.get("general.architecture", str)
    if architecture not in ARCHITECTURES.values():
        known = ", ".join(dict.fromkeys(ARCHITECTURES.values()))
        raise metadata.error(f"its architecture is {architecture[:80]!r}, and we read {known}")
    if "token_embd.weight" not in shapes:
        raise metadata.error("it lacks the tensor 'token_embd.weight'")
    own = _Own(metadata, architecture)
    config = {
        "model_type": next(kind for kind, name in ARCHITECTURES.items() if name == architecture),
        "vocab_size": shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
    }
    config |= {name: own.count(key) for key, name in _sizes(architecture).items()}
    for name, key in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
        token = metadata.get(f"tokenizer.ggml.{key}_token_id", int, -1)
        config[f"{name}_token_id"] = token if 0 <= token < config["vocab_size"] else None
    if architecture == "gpt2":
        config["layer_norm_epsilon"] = own.real("attention.layer_norm_epsilon")
    else:
        _like_llama(config, own, shapes, rotary)
    for key, value in metadata.values.items():
        name = key.removeprefix(f"{architecture}.")
        if (
            name != key
            and key not in metadata.used
            and name not in _IDLE
            and _NEUTRAL.get(name) != value
        ):
            raise metadata.error(f"it has the setting {key[:80]!r}, which we cannot apply")
    return config


def _sizes(architecture: str) -> dict[str, str]:
    return _GPT2 if architecture == "gpt2" else _SIZES


def _like_llama(
    config: dict[str, Any],
    own: _Own,
    shapes: Mapping[str, tuple[int, ...]],
    rotary: Mapping[str, Tensor],
) -> None:
    architecture, heads = own.architecture, config["num_attention_heads"]
    width = own.count("attention.key_length", max(1, config["hidden_size"] // heads))
    rotated = own.count("rope.dimension_count", width)
    if own.count("attention.value_length", width) != width or (
        rotated != width and architecture != "phi3"
    ):
        raise own.metadata.error("its keys, values and rotations have different widths")
    config |= {
        "head_dim": width,
        "num_key_value_heads": own.count("attention.head_count_kv", heads),
        "rms_norm_eps": own.real("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(config, own, rotated, rotary),
    }
    for key in _TAKES.get(architecture, ()):
        config[_OPTIONAL[key]] = (own.real if "cap" in key else own.count)(key, None)
    if architecture == "llama" and config["num_local_experts"]:
        config["model_type"] = "mixtral"
    elif architecture == "llama":
        del config["num_local_experts"], config["num_experts_per_tok"]
        config["attention_bias"] = "blk.0.attn_q.bias" in shapes
        config["mlp_bias"] = "blk.0.ffn_up.bias" in shapes
    elif architecture == "qwen3moe":
        config["norm_topk_prob"] = True
    elif architecture == "phi3":
        config["rope_parameters"]["partial_rotary_factor"] = rotated / width
        config["original_max_position_embeddings"] = own.count(
            "rope.scaling.original_context_length", config["max_position_embeddings"]
        )
    elif architecture in _GEMMA_27B:
        _gemma(config, own)


def _gemma(config: dict[str, Any], own: _Own) -> None:
    depth, is_third = config["num_hidden_layers"], own.architecture == "gemma3"
    is_large = depth == _GEMMA_27B[own.architecture]
    per_head = config["hidden_size"] // config["num_attention_heads"]
    config["query_pre_attn_scalar"] = per_head if is_large else config["head_dim"]
    period = own.count("attention.sliding_window_pattern", 6 if is_third else 2)
    if not config["sliding_window"]:
        config["sliding_window"], period = 4096, 1 if is_third else period
    kinds = ("full_attention", "sliding_attention")
    config["layer_types"] = [kinds[(index + 1) % period > 0] for index in range(depth)]
    rope = config["rope_parameters"]
    local = own.real("rope.freq_base_swa", 10000.0 if is_third else rope["rope_theta"])
    if is_third:
        sliding = {"rope_type": "default", "rope_theta": local}
        config["rope_parameters"] = dict(zip(kinds, (rope, sliding), strict=True))
    elif local != rope["rope_theta"]:
        raise own.metadata.error("its sliding layers have a rotary base of their own")


def _rope(
    config: dict[str, Any], own: _Own, width: int, tensors: Mapping[str, Tensor]
) -> dict[str, Any]:
    longest = config["max_position_embeddings"]
    rope = {"rope_type": "default", "rope_theta": own.real("rope.freq_base", 10000.0)}
    kind = own.metadata.get(f"{own.architecture}.rope.scaling.type", str, "linear")
    factor = own.real("rope.scaling.factor", own.real("rope.scale_linear", 1.0))
    original = own.count("rope.scaling.original_context_length", longest)
    is_scaled = kind != "none" and factor not in (0, 1)
    if not rope["rope_theta"] > 0 or (is_scaled and (tensors or kind not in ("linear", "yarn"))):
        raise own.metadata.error(f"we cannot apply its rotary settings, of the type {kind[:40]!r}")
    for name, values in tensors.items():
        if values.shape != (width // 2,) or not bool((values.isfinite() & (values > 0)).all()):
            raise own.metadata.error(f"'{name}' is not {width // 2} positive numbers")
    divisors, long, short = map(tensors.get, ROTARY_TENSORS)
    if is_scaled:
        rope |= {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            betas = {end: own.real(f"rope.scaling.yarn_{end}", None) for end in _BETAS}
            rope |= {end: beta for end, beta in betas.items() if beta}
            rope["original_max_position_embeddings"] = original
        return rope
    if divisors is not None and (found := _llama3(rope, divisors)):
        return found
    if divisors is not None:
        long = short = divisors  # LongRoPE takes any divisors
    if long is None or short is None:
        if tensors:
            raise own.metadata.error("it has only one of its long and short rotary factors")
        return rope
    return rope | {
        "rope_type": "longrope",
        "long_factor": long.tolist(),
        "short_factor": short.tolist(),
        "factor": longest / original,
        "attention_factor": own.real("rope.scaling.attn_factor", 1.0),
        "original_max_position_embeddings": original,
    }


def _frequencies(base: float, count: int) -> Tensor:
    return base ** -(torch.arange(count, dtype=torch.float64, device="cpu") / count)


def llama3_divisors(rope: Mapping[str, Any], count: int) -> Tensor:
    """What Llama 3's scaling divides each frequency by."""
    turns = _frequencies(rope["rope_theta"], count) / (2 * math.pi)
    turns *= rope["original_max_position_embeddings"]
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1) if high > low else (turns > low).double()
    divisors: Tensor = 1 / ((1 - kept) / rope["factor"] + kept)
    return divisors.float()


def _llama3(rope: dict[str, Any], divisors: Tensor) -> dict[str, Any] | None:
    """The usual settings that give these divisors, if any do."""
    for power in range(4, 21):
        found = rope | {
            "rope_type": "llama3",
            "factor": float(str(divisors.max().numpy())),
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 1 << power,
        }
        if torch.allclose(llama3_divisors(found, len(divisors)), divisors, rtol=1e-5):
            return found
    return None


def from_config(config: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The metadata and the rotary tensors for a transformers config. They may say less than it."""
    if cause := Gguf().family_refusal(config.model_type):
        raise CheckpointError(cause)
    architecture = ARCHITECTURES[config.model_type]
    own = {key: getattr(config, name) for key, name in _sizes(architecture).items()}
    tensors: dict[str, Tensor] = {}
    if architecture == "gpt2":
        own["feed_forward_length"] = config.n_inner or 4 * config.n_embd
        own["attention.layer_norm_epsilon"] = float(config.layer_norm_epsilon)
    else:
        width = getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads
        own |= dict.fromkeys(("attention.key_length", "attention.value_length"), width)
        own["attention.head_count_kv"] = config.num_key_value_heads
        own["attention.layer_norm_rms_epsilon"] = float(config.rms_norm_eps)
        for key in _TAKES.get(architecture, ()):
            if (value := getattr(config, _OPTIONAL[key], None)) is not None:
                own[key] = float(value) if "cap" in key else value
        tensors = _write_rope(config, width, own)
    if architecture == "phi3" and config.sliding_window:
        warn("llama.cpp ignores Phi-3's sliding window, so it differs on longer sequences.")
    metadata = {f"{architecture}.{key}": value for key, value in own.items()}
    return {"general.architecture": architecture} | metadata, tensors


def _write_rope(config: Any, width: int, own: dict[str, Any]) -> dict[str, Tensor]:
    rope = config.rope_parameters
    if "full_attention" in rope:
        own["rope.freq_base_swa"] = float(rope["sliding_attention"]["rope_theta"])
        rope = rope["full_attention"]
    kind, rotated = rope["rope_type"], int(width * rope.get("partial_rotary_factor", 1))
    own |= {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": rotated}
    longest, key = config.max_position_embeddings, "original_max_position_embeddings"
    original: Any = rope.get(key) or getattr(config, key, None)
    if kind != "llama3" and original:
        own["rope.scaling.original_context_length"] = original
    if kind in ("linear", "yarn"):
        own |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
        own |= {f"rope.scaling.yarn_{end}": float(rope[end]) for end in _BETAS if rope.get(end)}
    # llama.cpp looks for these tensors only in these architectures.
    if kind == "llama3" and ARCHITECTURES[config.model_type] == "llama":
        return {ROTARY_TENSORS[0]: llama3_divisors(rope, rotated // 2)}
    if kind == "longrope" and ARCHITECTURES[config.model_type] == "llama":
        return {ROTARY_TENSORS[0]: torch.tensor(rope["short_factor"], device="cpu").float()}
    if kind == "longrope" and config.model_type == "phi3":
        factor = max(1, rope.get("factor") or longest / original)
        usual = math.sqrt(1 + math.log(factor) / math.log(original))
        own["rope.scaling.attn_factor"] = float(rope.get("attention_factor") or usual)
        factors = (torch.tensor(rope[f"{end}_factor"], device="cpu") for end in ("long", "short"))
        return {name: t.float() for name, t in zip(ROTARY_TENSORS[1:], factors, strict=True)}
    return {}
