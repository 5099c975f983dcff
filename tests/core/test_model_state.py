"""What a quantized model shares with other models, and with later releases."""

import copy
import json
import sys

import pytest
import torch
import transformers

import qbackends
from helpers import Minimal, dequantized_twin, distance, logits, needs_transformers_5, tiny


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


def test_another_scheme_for_a_quantized_head_gets_a_warning():
    model = qbackends.apply(tiny(), "int4")
    with pytest.warns(qbackends.QuantWarning, match=r"stay as they are \(int8\)"):
        qbackends.apply(model, "int4", head="int4")


def test_the_callers_config_stays_live_and_a_float_model_with_it_saves_as_float(tmp_path):
    model = tiny("mistral")
    config, other = model.config, transformers.MistralForCausalLM(model.config)
    twin = dequantized_twin(tiny("mistral"), qbackends.apply(model, backend="reference"))
    wide = logits(model)
    config.sliding_window = twin.config.sliding_window = 3
    assert distance(logits(model), logits(twin)) < 1e-5 < distance(logits(model), wide)
    model.config.note = "edited through the model"
    assert config.note == "edited through the model"
    assert model.config == config
    for name, each in (("float", other), ("quantized", model)):
        each.save_pretrained(tmp_path / name)
        saved = json.loads((tmp_path / name / "config.json").read_text())
        assert (saved["sliding_window"], "quantization_config" in saved) == (3, each is model)
    assert type(copy.deepcopy(model.config)) is type(config)
    assert type(type(model.config).from_pretrained(tmp_path / "float")) is type(config)
    assert qbackends.dequantize(model).config is config


def test_a_registered_config_is_still_found_by_its_class():
    class Config(transformers.LlamaConfig):
        model_type = "registered"

    class Model(transformers.LlamaForCausalLM):
        config_class = Config

    transformers.AutoConfig.register("registered", Config)
    transformers.AutoModelForCausalLM.register(Config, Model)
    model = qbackends.apply(
        Model(Config(**tiny().config.to_diff_dict() | {"model_type": "registered"}))
    )
    assert type(transformers.AutoModelForCausalLM.from_config(model.config)) is Model


def test_save_pretrained_keeps_the_state_dict_that_it_is_given(tmp_path):
    needs_transformers_5()
    model = qbackends.apply(tiny())
    state = model.state_dict() | {"model.norm.weight": torch.full((64,), 7.0)}
    model.save_pretrained(tmp_path, state_dict=state)
    assert qbackends.load(tmp_path).model.norm.weight.tolist() == [7] * 64


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_every_way_of_listing_agrees_and_changes_nothing(family):
    model = qbackends.apply(tiny(family, tie_word_embeddings=True))
    classes = [type(module) for module in model.modules()]
    owner = torch.nn.ModuleDict({"modules_to_save": torch.nn.ModuleDict({"default": model})})
    assert len(list(owner.named_modules())) == len(classes) + 2
    assert [type(module) for module in model.modules()] == classes
    for listing in ("named_parameters", "named_buffers"):
        own = {
            name
            for prefix, module in model.named_modules()
            for name, _ in getattr(module, listing)(prefix, recurse=False)
        }
        assert own == dict(getattr(model, listing)()).keys()


def test_replacing_the_stack_of_quantized_experts_is_refused():
    needs_transformers_5()
    experts = qbackends.apply(tiny("mixtral")).model.layers[0].mlp.experts
    new = torch.nn.Parameter(torch.zeros(8, 64, 128))
    with pytest.raises(qbackends.WeightError, match="dequantize on the experts"):
        experts.down_proj = new
    qbackends.dequantize(experts).down_proj = new
    assert not experts(torch.ones(1, 64), torch.tensor([[0, 1]]), torch.ones(1, 2)).any()
