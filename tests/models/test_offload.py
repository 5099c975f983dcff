import accelerate
import pytest
import torch
import transformers

import qbackends
from helpers import BACKENDS, layers, logits, tiny, token_ids

DEVICE_MAP = {
    "model.embed_tokens": "cpu",
    "model.rotary_emb": "cpu",
    "model.layers.0": "cpu",
    "model.layers.1": "disk",
    "model.norm": "disk",
    "lm_head": "cpu",
}
Auto = transformers.AutoModelForCausalLM


def base():
    return tiny(tie_word_embeddings=True, attention_bias=True)


def offloaded(model):
    return {name for name, layer in layers(model).items() if not list(layer.buffers())}


def assert_same_model(model, backend, skip=()):
    resident = qbackends.apply(base(), "int4", backend=backend, skip=skip)
    for _ in range(2):
        assert torch.equal(logits(model), logits(resident))
    options = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(*(m.generate(token_ids(), **options) for m in (model, resident)))
    assert {layer.backend for layer in layers(model).values()} == {backend}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("route", ["apply, dispatch", "place, apply", "config", "saved"])
def test_a_device_map_with_a_disk(route, backend, tmp_path):
    placement = {"device_map": DEVICE_MAP, "offload_folder": tmp_path / "offload"}
    base().save_pretrained(tmp_path / "float")
    model = qbackends.apply(base(), "int4", backend=backend)
    config = qbackends.QuantConfig("int4", backend=backend)
    if route == "apply, dispatch":
        accelerate.dispatch_model(model, DEVICE_MAP, offload_dir=tmp_path / "offload")
    elif route == "place, apply":
        model = Auto.from_pretrained(tmp_path / "float", **placement)
        qbackends.apply(model, "int4", backend=backend)
    elif route == "config":
        model = Auto.from_pretrained(tmp_path / "float", quantization_config=config, **placement)
    else:
        model.save_pretrained(tmp_path / "ours")
        model = qbackends.apply(
            Auto.from_pretrained(tmp_path / "ours", **placement), backend=backend
        )
    assert offloaded(model) == {name for name in layers(model) if "layers.1" in name}
    assert "offloaded" in str(qbackends.report(model))
    assert_same_model(model, backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("apply_first", [True, False])
def test_cpu_offload_and_coming_back(backend, apply_first):
    model = base()
    if apply_first:
        qbackends.apply(model, "int4", backend=backend)
    accelerate.cpu_offload(model, torch.device("cpu"))
    qbackends.apply(model, "int4", backend=None if apply_first else backend)
    # A tied table stays resident. Offloading a float model has already untied it.
    assert offloaded(model) == layers(model).keys() - ({"lm_head"} if apply_first else set())
    skip = () if apply_first else "embed_tokens"
    assert_same_model(model, backend, skip)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert not offloaded(model)
    assert_same_model(model, backend, skip)


def test_a_map_inferred_from_the_quantized_sizes(tmp_path):
    model = qbackends.apply(base(), "int4", backend="cpu")
    device_map = accelerate.infer_auto_device_map(
        model, {"cpu": qbackends.report(model).nbytes // 2}
    )
    assert set(device_map.values()) == {"cpu", "disk"}
    accelerate.dispatch_model(model, device_map, offload_dir=tmp_path)
    assert offloaded(model)
    assert_same_model(model, "cpu")


@pytest.mark.parametrize("quantized", [False, True])
def test_auto_spills_to_disk_by_quantized_size(quantized, tmp_path):
    model = tiny(num_hidden_layers=6)
    float_size = qbackends.report(model).nbytes
    options = {} if quantized else {"quantization_config": qbackends.QuantConfig("int4")}
    (qbackends.apply(model, "int4") if quantized else model).save_pretrained(tmp_path / "model")
    expected = logits(qbackends.apply(model, "int4"))
    options |= {"device_map": "auto", "offload_folder": tmp_path / "offload"}
    for room, spills in [(float_size // 2, False), (float_size // 8, True)]:
        loaded = Auto.from_pretrained(tmp_path / "model", max_memory={"cpu": room}, **options)
        assert bool(offloaded(loaded)) == spills
        assert torch.equal(logits(loaded), expected)
