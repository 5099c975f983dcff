"""Real weights of four families."""

import pytest
import torch
import transformers

import qbackends
from helpers import SMOLLM, layers

TEXT = (
    "The river rises in the northern hills and runs for two hundred miles to the sea. Along its "
    "banks stand several market towns, the oldest of which was founded by traders in the ninth "
    "century. A railway has followed the valley since 1862, and most goods now travel by road."
)


def divergence(logits, expected):
    """Mean KL from ``expected``, in nats a token."""
    ours, theirs = logits.log_softmax(-1), expected.log_softmax(-1)
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


def open_model(name, kind=transformers.AutoModelForCausalLM):
    model = kind.from_pretrained(name).float()
    return model, transformers.AutoTokenizer.from_pretrained(name)


@pytest.mark.parametrize(
    ("name", "count"),
    [(SMOLLM, 211), ("EleutherAI/pythia-160m", 49), ("openai-community/gpt2", 49)],
)
@torch.no_grad()
def test_default_int8_stays_close_to_float(name, count):
    model, tokenizer = open_model(name)
    inputs = tokenizer(TEXT, return_tensors="pt")
    expected = model(**inputs).logits
    qbackends.apply(model, head=None)
    assert divergence(model(**inputs).logits, expected) < 0.01
    qbackends.apply(model, head="int8")
    assert len(layers(model)) == count
    assert {layer.backend for layer in layers(model).values()} == {"cpu"}
    # GPT-2's last hidden state has a few huge features, which magnify any rounding of its head.
    assert divergence(model(**inputs).logits, expected) < (0.08 if "gpt2" in name else 0.01)
    prompt = tokenizer("Monday, Tuesday, Wednesday, Thursday,", return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=2, do_sample=False)
    assert "Friday" in tokenizer.decode(answer[0])


@pytest.mark.parametrize("scheme", ["int8", "int4-g32"])
def test_t5_translates(scheme):
    model, tokenizer = open_model("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM)
    qbackends.apply(model, scheme)
    prompt = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=10)
    assert tokenizer.decode(answer[0], skip_special_tokens=True) == "Das Haus ist wunderbar."
    report = qbackends.report(model)
    assert report.nbytes < 0.27 * report.float_nbytes


@pytest.mark.slow
def test_a_hub_id():
    model = qbackends.load("openai-community/gpt2", scheme="int8")
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    ids = model.generate(**tokenizer("1, 2, 3, 4,", return_tensors="pt"), max_new_tokens=1)
    assert tokenizer.decode(ids[0, -1]) == " 5"
