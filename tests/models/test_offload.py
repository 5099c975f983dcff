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


def assert_same_model(model, backend):
    resident = qbackends.apply(base(), "int4", backend=backend)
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
        model = qbackends.apply(Auto.from_pretrained(tmp_path / "ours", **placement), backend=backend)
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
    assert offloaded(model) == layers(model).keys() - {"lm_head"}
    assert_same_model(model, backend)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert not offloaded(model)
    assert_same_model(model, backend)


def test_a_map_inferred_from_the_quantized_sizes(tmp_path):
    model = qbackends.apply(base(), "int4", backend="cpu")
    device_map = accelerate.infer_auto_device_map(model, {"cpu": qbackends.report(model).nbytes // 2})
    assert set(device_map.values()) == {"cpu", "disk"}
    accelerate.dispatch_model(model, device_map, offload_dir=tmp_path)
    assert offloaded(model)
    assert_same_model(model, "cpu")
