import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 264
_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 3}
_DECODER = {**_COMMON, "intermediate_size": 96, "num_attention_heads": 4, "initializer_range": 0.08}
_GROUPED = {**_DECODER, "num_key_value_heads": 2}
_SEQ2SEQ = {"vocab_size": VOCABULARY, "d_model": 64, "d_kv": 16, "d_ff": 96, "num_heads": 4}
_FAMILIES = {
    "llama": ("LlamaForCausalLM", _GROUPED),
    "tied": ("LlamaForCausalLM", {**_GROUPED, "tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", {**_COMMON, "n_head": 4, "bos_token_id": 1, "eos_token_id": 1}),
    "neox": ("GPTNeoXForCausalLM", _DECODER),
    "opt": ("OPTForCausalLM", {**_COMMON, "ffn_dim": 96, "num_attention_heads": 4}),
    "gemma2": ("Gemma2ForCausalLM", {**_GROUPED, "head_dim": 16}),
    "mixtral": ("MixtralForCausalLM", {**_GROUPED, "num_local_experts": 4}),
    "mamba": ("MambaForCausalLM", {**_COMMON, "state_size": 4}),
    "bert": ("BertForMaskedLM", _DECODER),
    "albert": ("AlbertForMaskedLM", {**_DECODER, "embedding_size": 32}),
    "t5": ("T5ForConditionalGeneration", {**_SEQ2SEQ, "num_layers": 2}),
}


@pytest.fixture(scope="session")
def tiny():
    """Builds a small random model of some family, the same one each time."""

    def build(family="llama", **changes):
        name, settings = _FAMILIES[family]
        cls = getattr(hf, name)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return cls(cls.config_class(**settings | changes)).eval()

    return build


@pytest.fixture(scope="session")
def tokens():
    """Token ids with a skewed distribution, as text has. None of them is a special token."""

    def draw(rows=16, length=48, seed=0):
        chance = torch.rand(rows, length, generator=torch.Generator().manual_seed(seed))
        return 4 + (chance**4 * 250).long()

    return draw


@pytest.fixture(scope="session")
def tokenizer():
    """A real tokenizer with a token for each byte, and a chat template."""
    symbols = ["<pad>", "<s>", "</s>", "<turn>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        additional_special_tokens=["<turn>"],
        chat_template="{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}{% endfor %}",
    )


@pytest.fixture(scope="session")
def folder(tiny, tokenizer, tmp_path_factory):
    """A float checkpoint with its tokenizer."""
    path = tmp_path_factory.mktemp("float")
    tiny().save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture(scope="session")
def same_weights():
    def compare(first, second):
        a, b = first.state_dict(), second.state_dict()
        return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)

    return compare
