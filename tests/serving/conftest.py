import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import qbackends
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


TURNS = """\
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


@pytest.fixture
def chatty(tokenizer):
    """The same tokenizer with a chat template, whose control tokens are 256 and 257."""
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.eos_token, tokenizer.chat_template = "<|im_end|>", TURNS
    return tokenizer


@pytest.fixture
def chat_model():
    """A model in int8 for that tokenizer, with room for a few more tokens."""

    def make(family="llama", **changes):
        return qbackends.apply(tiny(family, **{"vocab_size": 264} | changes))

    return make


@pytest.fixture
def twin(chatty):
    """The text of plain greedy ``generate`` for a prompt or for messages, with no server."""

    def generate(model, given, count=8, **options):
        if isinstance(given, str):
            ids = torch.tensor([chatty.encode(given)])
        else:
            ids = chatty.apply_chat_template(given, add_generation_prompt=True, return_tensors="pt")
            ids = ids["input_ids"]
        options |= {"max_new_tokens": count, "eos_token_id": chatty.eos_token_id}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return chatty.decode(output[0, ids.shape[1] :], skip_special_tokens=True)

    return generate


@pytest.fixture
def dictate(chatty):
    """Makes a model say a text at each call, and then end its turn."""

    def attach(model):
        script = []

        def force(module, inputs, logits):
            logits[..., script.pop(0) if script else chatty.eos_token_id] = 1e4

        def say(text):
            script[:] = chatty.encode(text)

        model.get_output_embeddings().register_forward_hook(force)
        return say

    return attach
