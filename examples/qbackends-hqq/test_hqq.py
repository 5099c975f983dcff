"""The plugin against the hqq package: each opens what the other writes."""

import subprocess
import sys

import pytest
import torch
import transformers
from hqq.core.quantize import BaseQuantizeConfig, HQQLinear
from hqq.models.hf.base import AutoHQQHFModel
from safetensors.torch import load_file

import qbackends

IDS = torch.arange(9)[None]
NAME = "model.layers.0.mlp.down_proj"


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=96, mlp_bias=True)
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).eval()


def written_by_hqq(folder, dtype=torch.float32, **settings):
    model, config = llama(), BaseQuantizeConfig(**{"group_size": 32, **settings})
    AutoHQQHFModel.quantize_model(model, config, compute_dtype=dtype, device="cpu")
    AutoHQQHFModel.save_to_safetensors(model, str(folder))
    return model


@pytest.mark.parametrize(
    "settings",
    [
        *({"nbits": bits} for bits in (2, 3, 4, 5, 6, 8)),
        {"nbits": 4, "group_size": None},
        {"nbits": 4, "view_as_float": True},
    ],
    ids=str,
)
def test_its_files_give_its_logits(tmp_path, settings):
    theirs = written_by_hqq(tmp_path / "hqq", **settings)
    ours = qbackends.load(tmp_path / "hqq", backend="reference")
    assert ours.get_submodule(NAME).scheme.bits == settings["nbits"]
    torch.testing.assert_close(ours(IDS).logits, theirs(IDS).logits)


@pytest.mark.parametrize("settings", [{"nbits": 4, "axis": 0}, {"nbits": 1}], ids=str)
def test_what_it_cannot_read_is_refused_by_layer(tmp_path, settings):
    written_by_hqq(tmp_path / "hqq", **settings)
    with pytest.raises(qbackends.CheckpointError, match=r"hqq layer 'model\.layers.*along axis 1"):
        qbackends.load(tmp_path / "hqq")


def test_a_file_of_its_own_is_written_back_unchanged(tmp_path):
    written_by_hqq(tmp_path / "hqq", torch.float16, nbits=4)
    qbackends.save(qbackends.load(tmp_path / "hqq"), tmp_path / "again", "hqq")
    first, second = (load_file(tmp_path / f"{n}/model.safetensors") for n in ("hqq", "again"))
    assert first.keys() == second.keys()
    assert all(
        torch.equal(first[k], second[k]) for k in first if k.endswith((".W_q", ".scale", ".zero"))
    )


@pytest.mark.parametrize("scheme", ["int2-g32", "int3-g32", "int4-g32-sym", "int8"])
def test_hqq_opens_the_layers_that_we_write(tmp_path, scheme):
    model = qbackends.apply(llama(), scheme, head=None)
    qbackends.save(model, tmp_path, "hqq")
    stored = load_file(tmp_path / "model.safetensors")
    state = {k.removeprefix(f"{NAME}."): t for k, t in stored.items() if k.startswith(NAME)}
    layer = HQQLinear(
        None, None, compute_dtype=state["scale"].dtype, device="cpu", initialize=False
    )
    layer.load_state_dict(state)
    wanted = model.get_submodule(NAME).dequantize().to(layer.meta["scale"].dtype)
    assert torch.equal(layer.dequantize(), wanted)


def test_conformance(tmp_path):
    written_by_hqq(tmp_path / "hqq", torch.float16, nbits=4)
    command = ["qbackends", "conformance", "--format", "hqq", "--sample", tmp_path / "hqq"]
    done = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True)
    assert "format hqq passed (checks: 5 ran)" in done.stdout, done.stdout
