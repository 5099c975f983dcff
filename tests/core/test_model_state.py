"""What a quantized model shares with other models, and with later releases."""

import io
import pickle
import sys

import pytest
import torch
import transformers

import qbackends
from helpers import Minimal, logits, tiny


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.filterwarnings("error::qbackends.QuantWarning")
def test_a_float_state_dict_is_rounded_as_apply_would(family):
    model, other = qbackends.apply(tiny(family), "int4"), tiny(family)
    for parameter in other.parameters():
        parameter.data.mul_(1.01)
    model.load_state_dict(other.state_dict())
    assert torch.equal(logits(model), logits(qbackends.apply(other, "int4")))


def test_a_float_model_with_the_same_config_is_not_relabelled():
    config = tiny().config
    first, second = (transformers.LlamaForCausalLM(config) for _ in range(2))
    qbackends.apply(first)
    assert first.config is first.model.config
    assert first.config.quantization_config["quant_method"] == "qbackends"
    assert not hasattr(second.config, "quantization_config")


def test_a_backend_with_wrong_rows_fails_its_trial():
    class Shifted(Minimal):
        def rows(self, index):
            return super().rows(index).roll(1, 1)

    with pytest.raises(qbackends.BackendError, match=r"rows\(\) does not"):
        qbackends.apply(tiny(tie_word_embeddings=True), backend=Shifted)


def test_a_call_during_a_move_keeps_its_column_order():
    codes = torch.randint(16, (8, 64), dtype=torch.uint8)
    plain = qbackends.QuantWeight.from_codes(qbackends.Scheme(4, 32), codes, torch.rand(8, 2))
    weight = qbackends.QuantWeight(plain.scheme, 64, **plain.tensors(), perm=torch.randperm(64))
    layer, x = qbackends.Linear(weight), torch.randn(2, 64)
    expected, results = layer(x), []

    def call_at_each_line(frame, event, argument):
        results.append(layer(x))
        return call_at_each_line

    sys.settrace(call_at_each_line)
    try:
        layer.to("cpu")
    finally:
        sys.settrace(None)
    assert results
    assert all(torch.equal(result, expected) for result in results)


def test_pickles_name_only_what_later_releases_keep():
    named = set()

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("qbackends"):
                named.add(f"{module}.{name}")
            return super().find_class(module, name)

    model = qbackends.apply(tiny(tie_word_embeddings=True), backend="reference")
    copy = Watching(io.BytesIO(pickle.dumps(model))).load()
    assert torch.equal(logits(copy), logits(model))
    assert named == {
        "qbackends.nn.derived._blank",
        "qbackends.nn.embedding._PlainEmbedding",
        "qbackends.nn.linear.Linear",
        "qbackends.selection._restore",
    }


def test_another_scheme_for_a_quantized_head_gets_a_warning():
    model = qbackends.apply(tiny(), "int4")
    with pytest.warns(qbackends.QuantWarning, match=r"stay as they are \(int8\)"):
        qbackends.apply(model, "int4", head="int4")
