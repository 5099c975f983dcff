"""Tiny models of each family that GGUF holds, with tokenizers that are trained on the spot."""

import json
from functools import cache
from pathlib import Path

import torch
import transformers
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from helpers import tiny

VOCABULARY = 448
TEXT = "Hello, it's the 12345 THING'S f(a).\n\n  Naïve 🦙 in<|im_end|> the end"
TEMPLATE = "{% for m in messages %}{{ m.content + '<|im_end|>' }}{% endfor %}"
SIZES = {"hidden_size": 256, "intermediate_size": 256, "max_position_embeddings": 256}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
_LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 8}
FAMILIES = {
    "llama": ("llama", {}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama 3, tied": ("llama", {"rope_parameters": _LLAMA3, "tie_word_embeddings": True}),
    "llama with odd scaling": ("llama", {"rope_parameters": _LLAMA3 | {"high_freq_factor": 3.0}}),
    "llama, linear": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    ),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", {"num_local_experts": 3}),
    "qwen2, yarn": (
        "qwen2",
        {
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0}
            | {"original_max_position_embeddings": 64}
        },
    ),
    "qwen3": ("qwen3", {"head_dim": 128}),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
        | {"norm_topk_prob": True},
    ),
    "gemma2": ("gemma2", _GEMMA),
    "gemma3": ("gemma3_text", _GEMMA | {"num_hidden_layers": 6}),
    "phi3": ("phi3", {"original_max_position_embeddings": 256}),
    "phi3, longrope": (
        "phi3",
        {
            "original_max_position_embeddings": 128,
            "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4}
            | {"short_factor": [1.5] * 32, "long_factor": [1.5] * 32},
        },
    ),
    "gpt2": ("gpt2", {}),
}


def float_model(name="llama", **changes):
    family, settings = FAMILIES[name]
    model = tiny(
        family, **SIZES | {"vocab_size": VOCABULARY, "initializer_range": 0.04} | settings | changes
    )
    for key, parameter in model.named_parameters():
        if parameter.ndim == 1:
            is_offset = "bias" in key or family.startswith("gemma")
            torch.nn.init.normal_(parameter, 0 if is_offset else 1, 0.1)
    return model


@cache
def tokenizer(kind="bytes"):
    """``kind`` is "bytes", as GPT-2's; "digits", as SmolLM's; "pieces", as Llama 2's; or "odd"."""
    corpus = [Path(__file__).read_text(encoding="utf-8"), "12345 123 45 " * 50]
    special = ["<unk>", "<s>", "<|im_end|>"]
    backend = Tokenizer(models.BPE())
    if kind == "pieces":
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        trainer = trainers.BpeTrainer(vocab_size=180, special_tokens=special, show_progress=False)
        backend.train_from_iterator(" ".join(corpus).split(), trainer)
        settings = json.loads(backend.to_str())
        vocabulary = settings["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
        settings["model"]["byte_fallback"] = True
        backend = Tokenizer.from_str(json.dumps(settings))
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    else:
        first = {
            "digits": [pre_tokenizers.Digits(True)],
            "odd": [pre_tokenizers.Split("e", "isolated")],
        }
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.pre_tokenizer, backend.decoder = to_bytes, decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=440,
            special_tokens=special,
            initial_alphabet=to_bytes.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(corpus, trainer)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*first.get(kind, []), to_bytes])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="<|im_end|>",
        unk_token="<unk>",
        chat_template=TEMPLATE,
    )
