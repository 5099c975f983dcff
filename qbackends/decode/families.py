"""How each family of transformers models differs from Llama."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

_NORMS = {"before_attention": "input_layernorm", "before_mlp": "post_attention_layernorm"}


@dataclass(frozen=True)
class Family:
    """The names of a family's modules and settings. The defaults are Llama's."""

    body: str = "model"
    embedding: str = "embed_tokens"
    norm: str = "norm"
    norms: Mapping[str, str] = field(default_factory=_NORMS.copy)
    """The block's module for each norm of ``Block``."""
    norm_offset: float = 0
    attention: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    out: str = "o_proj"
    up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    activation: str = "act_fn"
    windows: str = "none"
    """Which blocks have ``config.sliding_window``: "none", "all" or "by layer type"."""
    rotary_by_layer_type: bool = False
    rotates_neighbours: bool = False
    interleaves_qkv: bool = False
    caps_attention: bool = False
    caps_logits: bool = False
    has_multipliers: bool = False
    """Granite's factors for the embedding, the residual branches and the logits."""
    restarts_at: str | None = None
    """The setting that gives the length at which ``generate`` throws the cache away."""


_HEAD_NORMS = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
_GEMMA2 = Family(
    norms={
        "before_attention": "input_layernorm",
        "after_attention": "post_attention_layernorm",
        "before_mlp": "pre_feedforward_layernorm",
        "after_mlp": "post_feedforward_layernorm",
    },
    norm_offset=1,
    windows="by layer type",
    caps_logits=True,
)
_GLM = Family(up=("gate_up_proj",), activation="activation_fn", rotates_neighbours=True)

FAMILIES = {
    "LlamaForCausalLM": Family(),
    "MistralForCausalLM": Family(windows="all"),
    "MinistralForCausalLM": Family(windows="by layer type"),
    "MixtralForCausalLM": Family(windows="all"),
    "SmolLM3ForCausalLM": Family(windows="by layer type"),
    "Qwen2ForCausalLM": Family(windows="by layer type"),
    "Qwen3ForCausalLM": Family(norms=_NORMS | _HEAD_NORMS, windows="by layer type"),
    "Qwen3MoeForCausalLM": Family(norms=_NORMS | _HEAD_NORMS, windows="all"),
    "GraniteForCausalLM": Family(has_multipliers=True),
    "GemmaForCausalLM": Family(norm_offset=1),
    "Gemma2ForCausalLM": replace(_GEMMA2, caps_attention=True),
    "Gemma3ForCausalLM": replace(
        _GEMMA2, norms={**_GEMMA2.norms, **_HEAD_NORMS}, rotary_by_layer_type=True
    ),
    "Phi3ForCausalLM": Family(
        qkv=("qkv_proj",),
        up=("gate_up_proj",),
        activation="activation_fn",
        windows="all",
        restarts_at="original_max_position_embeddings",
    ),
    "GlmForCausalLM": _GLM,
    "Glm4ForCausalLM": replace(
        _GLM,
        norms=_NORMS
        | {"after_attention": "post_self_attn_layernorm", "after_mlp": "post_mlp_layernorm"},
    ),
    "GPTNeoXForCausalLM": Family(
        body="gpt_neox",
        embedding="embed_in",
        norm="final_layer_norm",
        attention="attention",
        qkv=("query_key_value",),
        out="dense",
        up=("dense_h_to_4h",),
        down="dense_4h_to_h",
        activation="act",
        interleaves_qkv=True,
    ),
}


def family_of(kind: type) -> Family | None:
    """The family of exactly this class of transformers'. A subclass may compute anything."""
    return FAMILIES.get(kind.__name__) if kind.__module__.startswith("transformers.") else None
