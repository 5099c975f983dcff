"""GGUF's names for tensors beside transformers', and how their values differ."""

from __future__ import annotations

import re

import torch
from torch import Tensor

_LLAMA = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.*.gate_proj",
    "ffn_up_exps": "mlp.experts.*.up_proj",
    "ffn_down_exps": "mlp.experts.*.down_proj",
}
_GEMMA = _LLAMA | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_NAMES = {
    "gemma2": _GEMMA,
    "gemma3": _GEMMA,
    "phi3": _LLAMA | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "gpt2": {
        "token_embd": "transformer.wte",
        "position_embd": "transformer.wpe",
        "output_norm": "transformer.ln_f",
        "output": "lm_head",
        "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    },
}
_THEIRS = re.compile(r"(?:blk\.(\d{1,6})\.)?(\w+)\.(weight|bias)")


class Names:
    """The tensors of one architecture. A ``*`` in one of transformers' names is any expert."""

    def __init__(self, architecture: str, head_width: int) -> None:
        self.architecture, self.head_width = architecture, head_width
        self.modules = _NAMES.get(architecture, _LLAMA)
        self.blocks = "transformer.h" if architecture == "gpt2" else "model.layers"

    def in_transformers(self, name: str) -> str | None:
        if (match := _THEIRS.fullmatch(name)) is None or match[2] not in self.modules:
            return None
        block = f"{self.blocks}.{match[1]}." if match[1] else ""
        return f"{block}{self.modules[match[2]]}.{match[3]}"

    def in_gguf(self, name: str) -> str | None:
        pattern = rf"(?:{re.escape(self.blocks)}\.(\d+)\.)?(.*)\.(weight|bias)"
        if (match := re.fullmatch(pattern, name)) is None:
            return None
        found = next((key for key, module in self.modules.items() if module == match[2]), None)
        return found and f"{f'blk.{match[1]}.' if match[1] else ''}{found}.{match[3]}"

    def row_order(self, name: str, rows: int) -> Tensor | None:
        """The stored row that is each of transformers', if the two orders differ.

        Llama's queries and keys have the two halves of each head interleaved.
        """
        if self.architecture != "llama" or not re.search(r"\.attn_[qk]\.", name):
            return None
        if rows % (width := self.head_width) or width % 2:
            return None  # it is refused for its shape
        return torch.arange(rows, device="cpu").view(-1, width // 2, 2).mT.flatten()

    def shift(self, name: str) -> int:
        """What has been added to a tensor. Gemma's norms multiply by 1 + their weight."""
        return int(self.architecture.startswith("gemma") and name.endswith("norm.weight"))

    def is_transposed(self, name: str) -> bool:
        """Whether transformers holds this matrix as [in, out]."""
        is_matrix = name.startswith("blk.") and name.endswith(".weight") and "norm" not in name
        return self.architecture == "gpt2" and is_matrix
