"""Tied weights behave as one shared parameter does in torch."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

import qbackends
from helpers import BACKENDS, dequantized_twin, distance, logits, needs_transformers_5, tiny

pytestmark = pytest.mark.filterwarnings("ignore::qbackends.QuantWarning")


def tied(family="llama", **options):
    """A quantized model with a tied table, and a float one with the same values."""
    original = tiny(family, tie_word_embeddings=True)
    model = qbackends.apply(copy.deepcopy(original), **{"backend": "reference"} | options)
    return model, dequantized_twin(original, model)


def new_table():
    return torch.randn(96, 64, generator=torch.Generator().manual_seed(5)) / 10


def rebind_head(model):
    model.lm_head.weight = nn.Parameter(new_table())


def rebind_embedding(model):
    model.get_input_embeddings().weight = nn.Parameter(new_table())


def write_to_head(model):
    model.lm_head.weight.data = new_table()


def write_to_embedding(model):
    model.get_input_embeddings().weight.data[3:9] = 0.25


def clone_head(model):
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.clone())
    model.lm_head.weight.data.mul_(2)


def replace_head(model):
    model.set_output_embeddings(nn.Linear(64, 96, bias=False))
    model.lm_head.weight.data = new_table()


def tie_again(model):
    rebind_head(model)
    model.tie_weights()
    write_to_embedding(model)


EDITS = [
    *(rebind_head, rebind_embedding, write_to_head, write_to_embedding),
    *(clone_head, replace_head, tie_again),
]


def is_tied(model):
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("copied", [False, True])
def test_an_edit_does_what_it_does_in_torch_and_is_saved(edit, copied, tmp_path):
    model, twin = tied()
    model = pickle.loads(pickle.dumps(model)) if copied else model
    edit(model), edit(twin)
    assert is_tied(model) == is_tied(twin)
    assert distance(logits(model), logits(twin)) < 0.03
    for side in ("get_input_embeddings", "get_output_embeddings"):
        assert distance(getattr(model, side)().weight, getattr(twin, side)().weight) < 0.01
    needs_transformers_5()
    for format in (None, "qbackends", "float"):
        qbackends.save(model, tmp_path / str(format), format)
        loaded = qbackends.load(tmp_path / str(format), backend="reference")
        assert distance(logits(loaded), logits(model)) < 1e-5
        assert loaded.config.tie_word_embeddings == is_tied(loaded) == is_tied(twin)
    model.save_pretrained(tmp_path / "theirs")
    loaded = qbackends.load(tmp_path / "theirs", backend="reference")
    assert distance(logits(loaded), logits(model)) < 1e-5
    expected = logits(model)
    assert distance(logits(qbackends.dequantize(model)), expected) < 1e-5
    assert is_tied(model) == is_tied(twin)


def test_the_other_side_keeps_its_exact_values_and_is_counted():
    model, _ = tied()
    table, size = model.model.embed_tokens.weight.clone(), qbackends.report(model).nbytes
    with pytest.warns(qbackends.QuantWarning, match="will not follow it"):
        rebind_head(model)
    assert torch.equal(model.model.embed_tokens.weight, table)
    assert qbackends.report(model).nbytes >= size + table.numel()

    model, _ = tied()
    model.model.embed_tokens.weight = new = nn.Parameter(new_table())
    assert model.model.embed_tokens.weight is new
    assert type(model.model.embed_tokens) is nn.Embedding
    assert torch.equal(model.lm_head.weight, table)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("family", "head"), [("llama", "int4"), ("gemma", "int8"), ("gpt2", "nf4")]
)
@pytest.mark.parametrize("size", [101, 80])
def test_resizing_keeps_the_old_logits_and_saves(family, head, backend, size, tmp_path):
    model, _ = tied(family, head=head, backend=backend)
    ids, kept = torch.arange(3, 17).view(2, 7), min(size, 96)
    before = logits(model, ids)
    model.resize_token_embeddings(size)
    assert is_tied(model)
    assert isinstance(model.lm_head, qbackends.Linear)
    assert torch.equal(logits(model, ids)[..., :kept], before[..., :kept])
    ids[0, 0] = size - 1
    assert logits(model, ids).shape == (2, 7, size)
    needs_transformers_5()
    qbackends.save(model, tmp_path)
    assert torch.equal(logits(qbackends.load(tmp_path, backend=backend), ids), logits(model, ids))


@pytest.mark.parametrize("name", ["BertForMaskedLM", "T5ForConditionalGeneration"])
def test_resizing_a_table_with_a_bias_or_several_embeddings(name, tmp_path):
    kind = getattr(transformers, name)
    sizes = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = qbackends.apply(kind(kind.config_class(**sizes)).eval(), backend="reference")
    ids = torch.arange(3, 10)[None]
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if "T5" in name else {})
    before = model(**inputs).logits
    model.resize_token_embeddings(pad_to_multiple_of=64)
    torch.testing.assert_close(model(**inputs).logits[..., :96], before)
    needs_transformers_5()
    qbackends.save(model, tmp_path)
    loaded = qbackends.load(tmp_path, backend="reference")
    assert torch.equal(loaded(**inputs).logits, model(**inputs).logits)


def test_linear_layers_that_share_a_weight(tmp_path):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32))
        model[1].weight = model[0].weight
        return model

    def values(model):
        return [float(layer.weight[0, 0].round()) for layer in model]

    qbackends.save(applied := qbackends.apply(build()), tmp_path)
    for model in (applied, copy.deepcopy(applied), qbackends.load(tmp_path, model=build())):
        model[1].weight.data.fill_(3)
        assert values(model) == [3, 3, 0]
        model[2].weight = model[0].weight
        model[0].weight = nn.Parameter(torch.ones(32, 32))
        model[2].weight.data.fill_(5)
        assert values(model) == [1, 5, 5]
        qbackends.dequantize(model)
        assert model[0].weight is not model[1].weight is model[2].weight
