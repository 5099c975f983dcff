import pytest
import torch
import transformers

SIZES = {
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.08,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@pytest.fixture
def build():
    """A small float model of a family."""

    def make(model_type="llama", **changes):
        sizes = SIZES | ({} if model_type in ("gpt2", "gpt_neox") else {"num_key_value_heads": 2})
        config = transformers.AutoConfig.for_model(model_type, **sizes | changes)
        return transformers.AutoModelForCausalLM.from_config(config).eval()

    return make


@pytest.fixture
def logits():
    @torch.no_grad()
    def run(model):
        return model(torch.arange(3, 51).view(2, 24)).logits.float()

    return run


@pytest.fixture
def distance(logits):
    """How far one model's logits are from another's, relative to their size."""
    return lambda one, other: float((logits(one) - logits(other)).norm() / logits(other).norm())
