"""The way back to plain torch modules, in memory and on disk."""

import copy
import io
import itertools
from pathlib import Path

import accelerate
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import qbackends
from helpers import BACKENDS, distance, interrupted, layers, logits, needs_transformers_5, tiny

RELEASED = Path(__file__).parents[1] / "released/v1"
FOLDERS = sorted(RELEASED.glob("folders/*"))
IDS = torch.arange(3, 15).view(2, 6)


def assert_plain(model, like):
    """It has the classes, tensors and ties of the float model ``like``, and nothing of ours."""

    def outline(model):
        owners = {id(p): name for name, p in model.named_parameters()}
        tensors = model.state_dict(keep_vars=True).items()
        return (
            {name: type(module) for name, module in model.named_modules()},
            {name: (t.shape, t.dtype, t.requires_grad, owners.get(id(t))) for name, t in tensors},
            {name for name, _ in model.named_buffers()},
        )

    assert outline(model) == outline(like)
    torch.save(model, file := io.BytesIO())
    assert b"cqbackends" not in file.getvalue()  # how a pickle names a module


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: path.name)
@pytest.mark.filterwarnings("error::qbackends.QuantWarning")
def test_every_module_class_comes_back(folder, tmp_path):
    needs_transformers_5()
    model = qbackends.load(folder, backend="reference")
    expected = logits(model, IDS)
    assert qbackends.save(model, tmp_path / "streamed", "float") == "float"
    assert torch.equal(logits(model, IDS), expected)
    assert qbackends.dequantize(model) is model
    model.save_pretrained(tmp_path / "theirs")
    assert distance(logits(model, IDS), expected) < 1e-5
    for name in ("streamed", "theirs"):
        assert "quantization" not in (tmp_path / name / "config.json").read_text()
        opened, found = type(model).from_pretrained(tmp_path / name, output_loading_info=True)
        assert not any(found.values())
        assert_plain(model, opened)
        assert torch.equal(logits(opened, IDS), logits(model, IDS))


def test_a_norm_inside_the_experts_is_saved_with_them(tmp_path):
    needs_transformers_5()
    model = tiny("mixtral")
    model.model.layers[0].mlp.experts.norm = nn.LayerNorm(64)
    with pytest.warns(qbackends.QuantWarning, match="experts.norm"):  # no Mixtral has one
        qbackends.save(qbackends.apply(model), tmp_path, "float")
    assert sum("experts.norm" in key for key in load_file(tmp_path / "model.safetensors")) == 2


@pytest.mark.parametrize("route", ["apply", "load", "config", "saved"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_transformers_own_method_and_quantizing_again(route, backend, tmp_path):
    if route != "apply":
        needs_transformers_5()
    original = tiny(tie_word_embeddings=True)
    original.save_pretrained(tmp_path / "float")
    Auto, options = transformers.AutoModelForCausalLM, {"backend": backend, "skip": "o_proj"}
    model = qbackends.apply(copy.deepcopy(original), "int4", **options)
    if route == "load":
        model = qbackends.load(tmp_path / "float", scheme="int4", **options)
    elif route == "config":
        config = qbackends.QuantConfig("int4", **options)
        model = Auto.from_pretrained(tmp_path / "float", quantization_config=config)
    elif route == "saved":
        model.save_pretrained(tmp_path / "ours")
        model = Auto.from_pretrained(tmp_path / "ours")
    values = {name: layer.dequantize() for name, layer in layers(model).items()}
    model.generate(IDS, max_new_tokens=2)  # so that it has a decoder
    assert model.dequantize() is model
    assert_plain(model, original)
    assert all(torch.equal(model.get_submodule(name).weight, w) for name, w in values.items())
    assert model.generate(IDS, max_new_tokens=2).shape == (2, 8)
    assert type(model.config) is type(original.config)
    assert model.half().dtype == torch.float16
    assert len(layers(qbackends.apply(model.float()))) == 15


@given(
    scheme=st.sampled_from(["int2-g16", "int3-g32-sym", "int4", "int8", "nf4"]),
    inputs=st.integers(1, 70),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    bias=st.booleans(),
)
def test_one_layer_keeps_its_identity_values_bias_and_hooks(scheme, inputs, dtype, bias):
    layer = qbackends.Linear.from_float(nn.Linear(inputs, 5, bias, dtype=dtype), scheme)
    values, old_bias, alias, calls = layer.dequantize().to(dtype), layer.bias, layer.weight, []
    handle = layer.register_forward_hook(lambda *_: calls.append(1))
    assert qbackends.dequantize(layer) is layer
    assert (type(layer), type(layer.weight)) == (nn.Linear, nn.Parameter)
    assert torch.equal(layer.weight, values)
    assert torch.equal(alias, values)
    assert layer.bias is old_bias
    layer(torch.ones(inputs, dtype=dtype))
    handle.remove()
    layer(torch.ones(inputs, dtype=dtype))
    assert calls == [1]


def test_a_part_of_a_model_takes_its_tied_embedding_along():
    model = qbackends.apply(tiny(tie_word_embeddings=True), backend="cpu")
    expected = model.generate(IDS, max_new_tokens=3)
    qbackends.dequantize(model.lm_head)
    qbackends.dequantize(model.model.layers[0].mlp.up_proj)
    assert len(layers(model)) == 13
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.generate(IDS, max_new_tokens=3), expected)


def test_a_part_leaves_the_label_of_the_whole(tmp_path):
    needs_transformers_5()
    model = qbackends.apply(tiny(), backend="reference")
    qbackends.dequantize(model.model)
    model.save_pretrained(tmp_path)
    assert layers(type(model).from_pretrained(tmp_path)).keys() == {"lm_head"}


def test_head_none_makes_a_quantized_head_float_and_trainable():
    model = qbackends.apply(qbackends.apply(tiny(tie_word_embeddings=True)), head=None)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.requires_grad
    assert len(layers(qbackends.apply(model))) == 14


def test_a_frozen_model_stays_frozen_and_inference_mode_does_not_stick():
    frozen = qbackends.dequantize(qbackends.apply(tiny().requires_grad_(False)))
    assert not any(parameter.requires_grad for parameter in frozen.parameters())
    model = qbackends.apply(tiny())
    with torch.inference_mode():
        qbackends.dequantize(model)
    model(IDS, labels=IDS).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_device_map_is_kept_and_offloading_is_refused():
    model = qbackends.apply(tiny(), backend="reference")
    expected = logits(model)
    accelerate.hooks.attach_align_device_hook(model, execution_device="cpu")
    assert distance(logits(qbackends.dequantize(model)), expected) < 1e-5
    offloaded = accelerate.cpu_offload(qbackends.apply(tiny()), torch.device("cpu"))
    with pytest.raises(qbackends.UsageError, match=r"is offloaded.*qbackends\.load"):
        qbackends.dequantize(offloaded)
    assert len(layers(offloaded)) == 15


@pytest.mark.parametrize("name", ["tied", "experts", "activation-scales"])
def test_a_second_call_finishes_from_every_line(name):
    needs_transformers_5()
    quantized = qbackends.load(RELEASED / "folders" / name, backend="reference")
    whole, expected = qbackends.dequantize(copy.deepcopy(quantized)), logits(quantized, IDS)
    names = ("model/dequantize", "model/mark", "integrations/pretrained", "nn/to_float")
    files = tuple(f"qbackends/{name}" for name in names)
    for line in itertools.count():
        model = copy.deepcopy(quantized)
        if not interrupted(line, lambda model=model: qbackends.dequantize(model), files):
            break
        assert distance(logits(model, IDS), expected) < 1e-5, line
        assert_plain(qbackends.dequantize(model), whole)
        assert not hasattr(model.config, "quantization_config"), line
        assert torch.equal(logits(model, IDS), logits(whole, IDS)), line
    assert line > 50
