"""A tiny config for any family: its default config, with every size cut down."""

import copy
import re

VOCABULARY = 128
WIDTH = 64
DEPTH = 2

# The first pattern that matches a whole key gives the largest value that the key may have.
_SIZES = {
    r".*vocab(_size)?(_per_layer_input|_base)?|codebook_size": VOCABULARY,
    r"(.*_)?(num_key_value_heads|num_kv_heads|num_query_groups)": 2,
    r"(.*_)?(heads|n_head)": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(.*_)?(head_dim|head_size|d_head|headdim)|d_kv|dim_head|kv_channels": 16,
    r".*_rank|.*_lowrank|(.*_)?state_size|mamba_d_state|hidden_size_per_layer_input": 16,
    r".*(moe|expert).*_size": 32,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|feed_forward_size|mlp_dim)(_mlp)?": 96,
    r"d_ff|dff|dim_ff|d_inner|n_inner": 96,
    r"(.*_)?(hidden_size|hidden_dim|embed_dim|embedding_(dim|size)|d_model)(_global)?": WIDTH,
    r"n_embd|emb_dim|lru_width|word_embed_proj_dim|(.*_)?(output|out)_(dim|size)": WIDTH,
    r"projector_input_dim|adapter_in(_dim|put_size)|.*_channels?|prompt_mid_dim": WIDTH,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|moe_top_k|top_k_experts": 2,
    r"(.*_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"n_groups?|topk_group|num_expert_group|mamba_n_groups|first_k_dense_replace": 1,
    r"(mamba_)?chunk_size|num_filters|attention_window": 8,
    r"(.*_)?(max_.*position_embeddings|max_seq_len|n_positions|n_ctx|context_length)": 128,
}
_DEPTH = re.compile(r"(.*_)?(layers|n_layer|num_blocks|depth|num_layers_per_stack)")
_TOKEN = re.compile(r".*_token_(id|index)")

# What a family's sizes must be to fit each other, where the rules above do not find it.
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32}
_HEADS = {"head_dim": 16, "num_key_value_heads": 2}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
_ZAMBA = {
    "num_hidden_layers": 3,
    "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    "attention_hidden_size": 2 * WIDTH,
    "attention_head_dim": 32,
}
_ASSISTANT = {"text_config": {"num_kv_shared_layers": 0}}
_FITTED = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "blt": {"num_hidden_layers": DEPTH},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {
        "num_hidden_layers": 6,
        "layer_types": [
            "sliding_attention",
            "mlp",
            "full_attention",
            "mlp",
            "sliding_attention",
            "mlp",
        ],
    },
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "gemma3n_text": {"num_kv_shared_layers": 1},
    "gemma4_assistant": _ASSISTANT,
    "gemma4_unified_assistant": _ASSISTANT,
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "encoder-decoder": {"decoder": {"is_decoder": True, "add_cross_attention": True}},
    "gpt_neo": {
        "attention_types": [[["global", "local"], 1]],
        "attention_layers": ["global", "local"],
        "num_layers": 2,
    },
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"num_hidden_layers": 4, "num_layers_per_stack": 1, "H_cycles": 1},
    "hunyuan_v1_dense": _HEADS,
    "hunyuan_v1_moe": _HEADS,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"],
        "index_layers": [1],
        "kv_source_layers": [0, 1, 1],
        "mlp_only_layers": [0],
        "index_num_heads": 2,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"head_dim": 32},
    "ministral": _HEADS,
    "mllama": {"cross_attention_layers": [1], "num_hidden_layers": 3},
    "musicgen": {"num_codebooks": 2},
    "musicgen_melody": {"num_codebooks": 2},
    "nemotron": _HEADS,
    "qwen4_exp": _INDEXER,
    "qwen4_exp_text": _INDEXER,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {
        "axial_pos_embds_dim": [32, 32],
        "axial_pos_shape": [8, 16],
        "attn_layers": ["local", "lsh"],
        "num_hidden_layers": 2,
    },
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"n_mamba_heads": 4, "mamba_headdim": 32, "hybrid_layer_ids": [1, 2]},
}
# Keys that a default config cannot be made without.
_REQUIRED = {
    "encoder-decoder": {"encoder": {"model_type": "bert"}, "decoder": {"model_type": "bert"}},
    "gemma4_assistant": {
        "text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    },
}


def tiny_config(family, config_class):
    """``config_class`` is the one that the family's model class names."""
    required = copy.deepcopy(_REQUIRED.get(family, {}))
    values = _shrunk(config_class(**required).to_dict())
    return config_class(**_merged(values, copy.deepcopy(_FITTED.get(family, {}))))


def _merged(values, changes):
    for key, value in changes.items():
        is_part = isinstance(value, dict) and isinstance(values.get(key), dict) and value
        values[key] = _merged(values[key], value) if is_part else value
    return values


def _shrunk(values):
    depth = values.get("num_hidden_layers") or values.get("num_layers")
    per_layer = [k for k, v in values.items() if isinstance(v, list | tuple) and len(v) == depth]
    kept = _one_of_each_kind([values[key] for key in per_layer])
    result = {}
    for key, value in values.items():
        if key in per_layer:
            value = [value[index] for index in kept]
        elif key == "per_layer_config" and value:
            value = {kept.index(int(i)): _shrunk(v) for i, v in value.items() if int(i) in kept}
        elif isinstance(value, dict) and key not in ("id2label", "label2id", "rope_parameters"):
            value = _shrunk(value)
        elif _TOKEN.fullmatch(key):
            value = _token(key, value)
        elif type(value) is int and _DEPTH.fullmatch(key):
            value = len(kept) if kept and value == depth else min(value, DEPTH)
        elif type(value) is int:
            value = min([value, *(n for p, n in _SIZES.items() if re.fullmatch(p, key))][:2])
        result[key] = value
    if values.get("num_key_value_heads", 0) == values.get("num_attention_heads"):
        result["num_key_value_heads"] = result["num_attention_heads"]
    if "qk_head_dim" in result:
        result["qk_head_dim"] = result["qk_nope_head_dim"] + result["qk_rope_head_dim"]
    if values.get("head_dim") and values["head_dim"] == values.get("qk_rope_head_dim"):
        result["head_dim"] = result["qk_rope_head_dim"]
    return result


def _one_of_each_kind(columns):
    """The first layer of each kind, and the last layer."""
    kinds = [repr(kind) for kind in zip(*columns, strict=True)]
    first = sorted({kinds.index(kind) for kind in kinds})[:4]
    return sorted({*first, len(kinds) - 1}) if kinds else []


def _token(key, value):
    """Special tokens move to the ends of the vocabulary, and prompts come from its middle."""
    value = value[0] if isinstance(value, list) and value else value
    if type(value) is not int or value < 4:
        return value
    usual = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return usual.get(key, VOCABULARY - 1 - sum(key.encode()) % 23)
