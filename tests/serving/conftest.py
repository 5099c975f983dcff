import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from helpers import tiny


@pytest.fixture
def tokenizer():
    """A token for each byte, so that a random model splits characters all the time."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.fixture
def byte_model():
    return lambda family="llama", **changes: tiny(family, vocab_size=256, **changes)


@pytest.fixture
def serial(tokenizer):
    """The greedy tokens of one request, with no server and no other thread."""

    def generate(model, prompt, count):
        ids = torch.tensor([tokenizer(prompt)["input_ids"]])
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count)
        return output[0, ids.shape[1] :].tolist()

    return generate
