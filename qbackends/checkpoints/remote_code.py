"""Models that shipped with code of their own, restated as transformers' own classes."""

from __future__ import annotations

import re
from typing import Any

from ..errors import CheckpointError
from ..integrations.pretrained import NAME_KEY
from .containers.jsonfile import tidied

_GLM_NAMES = {
    r"^transformer\.embedding\.word_embeddings\.": "model.embed_tokens.",
    r"^transformer\.encoder\.final_layernorm\.": "model.norm.",
    r"^transformer\.encoder\.layers\.": "model.layers.",
    r"^transformer\.output_layer\.": "lm_head.",
    r"\.self_attention\.query_key_value\.": ".self_attn.qkv_proj.",
    r"\.self_attention\.dense\.": ".self_attn.o_proj.",
    r"\.dense_h_to_4h\.": ".gate_up_proj.",
    r"\.dense_4h_to_h\.": ".down_proj.",
}
_GLM_REQUIRES = {
    "rmsnorm": True,
    "post_layer_norm": True,
    "add_bias_linear": False,
    "apply_residual_connection_post_layernorm": False,
    "pre_seq_len": None,
    "vision_config": None,
}
_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")


def translate(config: dict[str, Any]) -> dict[str, Any]:
    """``config`` for a class in transformers, if it is MOSS's or ChatGLM's; else unchanged."""
    if config.get("model_type") == "moss":
        changes = {"model_type": "codegen", "architectures": ["CodeGenForCausalLM"]}
        return {key: value for key, value in config.items() if key != "auto_map"} | changes
    return _glm(tidied(config)) if config.get("model_type") == "chatglm" else config


def rename(model_type: str | None, key: str) -> str:
    """A stored tensor's name in the class that ``translate`` chose."""
    if model_type == "chatglm":
        for pattern, replacement in _GLM_NAMES.items():
            key = re.sub(pattern, replacement, key)
    return key


def _glm(old: dict[str, Any]) -> dict[str, Any]:
    unlike = [key for key, value in _GLM_REQUIRES.items() if old.get(key, value) != value]
    if not old.get("multi_query_attention"):
        unlike.append("multi_query_attention")
    ratio = old.get("rope_ratio", 1)
    if ratio != 1 and "chatglm2" in str(old.get(NAME_KEY)).lower():
        unlike.append("rope_ratio")  # there it divides the positions instead
    if unlike:
        raise CheckpointError(
            f"transformers' GLM class cannot run this ChatGLM, because of its '{unlike[0]}'. "
            "Models built like GLM-4-9B open; load others with their own code"
        )
    return {
        "model_type": "glm",
        "architectures": ["GlmForCausalLM"],
        "vocab_size": old["padded_vocab_size"],
        "hidden_size": old["hidden_size"],
        "intermediate_size": old["ffn_hidden_size"],
        "num_hidden_layers": old["num_layers"],
        "num_attention_heads": old["num_attention_heads"],
        "num_key_value_heads": old["multi_query_group_num"],
        "head_dim": old.get("kv_channels") or old["hidden_size"] // old["num_attention_heads"],
        "max_position_embeddings": old.get("seq_length", 2048),
        "rms_norm_eps": old.get("layernorm_epsilon", 1e-5),
        "attention_bias": old.get("add_qkv_bias", False),
        "rope_theta": 10000.0 * float(ratio),
        "partial_rotary_factor": 0.5,
        "tie_word_embeddings": False,
        "dtype": old.get("dtype") or old.get("torch_dtype"),
        **{key: old.get(key) for key in _TOKENS},
    }
