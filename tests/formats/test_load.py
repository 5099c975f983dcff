import json
import re
from dataclasses import replace

import pytest
import torch
from torch import nn
from transformers import AutoModel

import qbackends
from qbackends import QuantWarning, Scheme
from qbackends.checkpoints import source
from qbackends.methods import rtn
from qbackends_formats import gptq

REFERENCE = {"backend": "reference"}


@pytest.mark.parametrize(
    "family", ["llama", "gemma", "neox", "gpt2", "mixtral", "gpt_oss", "t5", "bert", "marian"]
)
def test_streaming_equals_apply(tiny, logits, tmp_path, family, monkeypatch):
    monkeypatch.setattr(source, "_CHUNK", 1000)
    model = tiny(family)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(qbackends.load(tmp_path)), logits(model))
    state = torch.get_rng_state()
    loaded = qbackends.load(tmp_path, scheme="int4", **REFERENCE)
    assert torch.equal(torch.get_rng_state(), state)
    qbackends.apply(model, "int4", **REFERENCE)
    assert qbackends.report(loaded) == qbackends.report(model)
    assert torch.equal(logits(loaded), logits(model))


def test_parameters_that_ignore_the_meta_device_are_read(tiny, tmp_path):
    model = tiny("diffllama")  # it makes some with torch.normal
    model.save_pretrained(tmp_path)
    loaded = qbackends.load(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_infinity_in_a_config(tiny, tmp_path):
    tiny(upper_bounds=[1.0, float("inf")]).save_pretrained(tmp_path)
    assert qbackends.load(tmp_path).config.upper_bounds == [1.0, float("inf")]


@pytest.mark.parametrize(("family", "dtype"), [("t5", torch.float16), ("llama", torch.bfloat16)])
def test_dtypes_are_those_of_from_pretrained(tiny, tmp_path, family, dtype):
    model = tiny(family)
    model.save_pretrained(tmp_path)
    theirs = type(model).from_pretrained(tmp_path, dtype=dtype)
    ours = qbackends.load(tmp_path, dtype=dtype)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()))


def test_a_quantized_checkpoint_loads_as_stored_unless_asked(saved):
    _, folder = saved(family="gemma")
    loaded = qbackends.apply(qbackends.load(folder.path))
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert type(loaded.lm_head) is nn.Linear
    asked = qbackends.load(folder.path, head="int8")
    assert asked.model.embed_tokens.head is asked.lm_head
    with pytest.warns(QuantWarning, match="stay as they are stored"):
        other = qbackends.load(folder.path, scheme="int8")
    assert other.model.layers[0].mlp.up_proj.scheme == Scheme(4, 32, False)


@pytest.mark.parametrize("kept", ["lm_head.weight", "model.embed_tokens.weight"])
def test_either_name_of_a_tied_table_will_do(saved, logits, kept):
    model, folder = saved(family="gemma")
    folder.change({({"lm_head.weight", "model.embed_tokens.weight"} - {kept}).pop(): None})
    loaded = qbackends.load(folder.path, **REFERENCE)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert torch.equal(logits(loaded), logits(model))


def test_a_head_that_differs_from_its_embedding_is_untied(saved, logits):
    model, folder = saved(family="gemma")
    folder.change({"lm_head.weight": lambda weight: 2 * weight})
    assert torch.equal(logits(qbackends.load(folder.path, **REFERENCE)), 2 * logits(model))


def stored(name, weight):
    return {f"{name}.{suffix}": tensor for suffix, tensor in gptq.encode(weight).items()}


@pytest.mark.parametrize("up", ["same", "int8-g32", "shuffled", "float"])
@pytest.mark.parametrize("family", ["glm", "mixtral", "llama4"])
def test_halves_that_do_not_join_stay_apart(tiny, folder_of, logits, tmp_path, family, up):
    model, folder = tiny(family), folder_of(tmp_path / "in")
    model.save_pretrained(folder.path)
    mlp = getattr(model.model.layers[0], "feed_forward" if family == "llama4" else "mlp")
    if family == "llama4":
        prefix, names = "model.layers.0.feed_forward.experts", ("gate_proj", "up_proj")
        stack, changes = mlp.experts.gate_up_proj.data.mT, {f"{prefix}.gate_up_proj": None}
        changes |= {f"{prefix}.{index}.gate_up_proj.weight": stack[index] for index in (0, 2)}
        prefix, matrix = f"{prefix}.1", stack[1]
    elif family == "glm":
        prefix, names, matrix = (
            "model.layers.0.mlp",
            ("gate_proj", "up_proj"),
            mlp.gate_up_proj.weight,
        )
        changes = {f"{prefix}.gate_up_proj.weight": None}
    else:
        prefix, names = "model.layers.0.block_sparse_moe.experts.1", ("w1", "w3")
        matrix, changes = mlp.experts.gate_up_proj[1], {f"{prefix}.{n}.weight": None for n in names}
    for name, half, kind in zip(names, matrix.data.chunk(2), ("same", up), strict=True):
        if kind == "float":
            changes[f"{prefix}.{name}.weight"] = half.clone()
            continue
        weight = rtn.quantize(half, Scheme.parse(kind if "int" in kind else "int4-g32"))
        weight = replace(weight, perm=torch.randperm(64)) if kind == "shuffled" else weight
        half.copy_(weight.dequantize())
        changes |= stored(f"{prefix}.{name}", weight)
    folder.change(changes)
    loaded = qbackends.load(folder.path, **REFERENCE)
    count = sum(isinstance(module, qbackends.Linear) for module in loaded.modules())
    assert count == (1 if up in ("same", "float") else 2)
    torch.testing.assert_close(logits(loaded), logits(model))
    qbackends.save(loaded, tmp_path / "out")
    assert torch.equal(logits(qbackends.load(tmp_path / "out", **REFERENCE)), logits(loaded))


def test_a_quantized_router_is_dequantized_and_reported(saved):
    _, folder = saved(family="mixtral", num_local_experts=8)
    name = "model.layers.0.block_sparse_moe.gate"
    weight = rtn.quantize(folder.tensors()[f"{name}.weight"], Scheme.parse("int4-g32"))
    folder.change({f"{name}.weight": None} | stored(name, weight))
    loaded = qbackends.load(folder.path)
    assert torch.equal(loaded.model.layers[0].mlp.gate.weight, weight.dequantize())
    assert "dequantized" in str(qbackends.report(loaded))


def test_a_base_model_from_a_causal_checkpoint(saved):
    _, folder = saved()
    with pytest.raises(qbackends.CheckpointError, match=r"'lm_head\.weight' is surplus.*ignore="):
        qbackends.load(folder.path, model=AutoModel)
    base = qbackends.load(folder.path, model=AutoModel, ignore="lm_head")
    assert isinstance(base.layers[0].mlp.up_proj, qbackends.Linear)


def test_a_bare_state_dict_without_g_idx(saved, logits, tmp_path):
    model, folder = saved()
    state = {key: value for key, value in folder.tensors().items() if "g_idx" not in key}
    state["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.zeros(8)
    state["model.layers.0.mlp.up_proj.bias"] = torch.zeros(128)
    torch.save(state, tmp_path / "llama-4bit.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(qbackends.CheckpointError, match="config="):
        qbackends.load(tmp_path / "llama-4bit.pt")
    for config in (model.config, folder.path):
        loaded = qbackends.load(tmp_path / "llama-4bit.pt", config=config, **REFERENCE)
        assert torch.equal(logits(loaded), logits(model))


def test_moss_opens_as_codegen_whatever_its_wbits(saved, logits):
    model, folder = saved(scheme="int8-g32", family="codegen")
    mask = {"transformer.h.0.attn.causal_mask": torch.ones(1, 1, 64, 64, dtype=torch.bool)}
    torch.save(folder.tensors() | mask, folder.path / "pytorch_model.bin")
    folder.file.unlink()
    folder.configure(
        model_type="moss",
        architectures=["MossForCausalLM"],
        auto_map={"AutoConfig": "configuration_moss.MossConfig"},
        quantization_config=None,
        wbits=4,
        groupsize=32,
    )
    with pytest.warns(QuantWarning, match="wbits: 4.*8 bits"):
        loaded = qbackends.load(folder.path, **REFERENCE)
    assert type(loaded).__name__ == "CodeGenForCausalLM"
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize("bits", [4, 8])
def test_chatglm_opens_as_glm(tiny, folder_of, logits, tmp_path, bits):
    rope = {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5}
    model = tiny("glm", rope_parameters=rope, rms_norm_eps=1e-6)
    tensors = {
        "transformer.embedding.word_embeddings.weight": model.model.embed_tokens.weight,
        "transformer.encoder.final_layernorm.weight": model.model.norm.weight,
        "transformer.output_layer.weight": model.lm_head.weight,
        "transformer.rotary_pos_emb.inv_freq": torch.zeros(4),
    }
    for index, block in enumerate(model.model.layers):
        prefix, attention = f"transformer.encoder.layers.{index}", block.self_attn
        qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
        tensors[f"{prefix}.self_attention.query_key_value.bias"] = torch.cat([p.bias for p in qkv])
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{prefix}.{norm}.weight"] = getattr(block, norm).weight
        for name, parts in {
            "self_attention.query_key_value": qkv,
            "self_attention.dense": [attention.o_proj],
            "mlp.dense_h_to_4h": [block.mlp.gate_up_proj],
            "mlp.dense_4h_to_h": [block.mlp.down_proj],
        }.items():
            matrix = torch.cat([part.weight.data for part in parts])
            scale = matrix.abs().amax(1) / (2 ** (bits - 1) - 1)
            codes = (matrix / scale[:, None]).round().to(torch.int8)
            values = (codes * scale[:, None]).split([part.out_features for part in parts])
            for part, value in zip(parts, values, strict=True):
                part.weight.data = value
            codes = codes if bits == 8 else codes[:, ::2] << 4 | codes[:, 1::2] & 15
            tensors |= {f"{prefix}.{name}.weight": codes, f"{prefix}.{name}.weight_scale": scale}
    folder_of(tmp_path).write(tensors)
    config = {
        "model_type": "chatglm", "architectures": ["ChatGLMModel"], "quantization_bit": bits,
        "padded_vocab_size": 96, "hidden_size": 64, "ffn_hidden_size": 128, "num_layers": 2,
        "num_attention_heads": 4, "multi_query_attention": True, "multi_query_group_num": 2,
        "kv_channels": 16, "layernorm_epsilon": 1e-6, "add_qkv_bias": True, "rope_ratio": 500,
    }  # fmt: skip
    (tmp_path / "config.json").write_text(json.dumps(config))
    loaded = qbackends.load(tmp_path, **REFERENCE)
    assert type(loaded) is type(model)
    assert loaded.model.layers[1].self_attn.k_proj.scheme == Scheme(bits)
    torch.testing.assert_close(logits(loaded), logits(model))


STYLES = {
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "quoted": lambda text: re.sub(r": ([-\d.e]+|true|false)(?=,?\n)", r': "\1"', text).encode(),
    "whole floats": lambda text: re.sub(r": (\d+)(?=,?\n)", r": \1.0", text).encode(),
    "upper-case values": lambda text: re.sub(r': "\w+"', lambda m: m[0].upper(), text).encode(),
    "upper-case keys": lambda text: re.sub(r'"\w+":', lambda m: m[0].upper(), text).encode(),
}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("format", ["gptq", "compressed-tensors"])
@pytest.mark.filterwarnings("error::qbackends.QuantWarning")
def test_settings_as_people_save_them(saved, logits, format, style):
    model, folder = saved(format, "int4-g32-sym" if format == "gptq" else "int4-g32")
    for file in folder.path.glob("*.json"):
        file.write_bytes(STYLES[style](file.read_text()))
    loaded = qbackends.load(folder.path, **REFERENCE)
    assert torch.equal(logits(loaded), logits(model))
    assert repr(loaded.generation_config.eos_token_id) == "2"


@pytest.mark.parametrize("options", [{"dtype": torch.int8}, {"dtype": "x"}, {"device": "gpu"}])
def test_bad_arguments(options):
    with pytest.raises(qbackends.UsageError):
        qbackends.load(".", **options)


@pytest.mark.parametrize("scheme", [lambda name: "int4", lambda name, layer, more: "int4"])
def test_a_scheme_function_takes_two_arguments(tiny, scheme):
    with pytest.raises(qbackends.UsageError, match="lambda name, layer"):
        qbackends.apply(tiny(), scheme)
