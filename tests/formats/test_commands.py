import json

import pytest
import torch
from typer.testing import CliRunner

import qbackends
from qbackends.cli import app


def run(*words, status=0):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


@pytest.mark.parametrize(
    ("family", "options", "format"),
    [
        ("gemma", [], "qbackends"),
        ("gemma", ["--format", "gptq"], "gptq"),
        ("bert", ["--format", "GPTQ"], "gptq"),
        ("llama", ["--format", "bitsandbytes", "--scheme", "nf4", "--skip", "mlp"], "bitsandbytes"),
    ],
)
def test_quantize_plans_for_the_format(tiny, tmp_path, family, options, format):
    tiny(family).bfloat16().save_pretrained(tmp_path / "in")
    (tmp_path / "in" / "tokenizer.json").write_text("{}")
    assert f"format {format}" in run("quantize", tmp_path / "in", tmp_path / "out", *options)
    assert (tmp_path / "out" / "tokenizer.json").is_file()
    assert qbackends.load(tmp_path / "out", dtype="auto").dtype == torch.bfloat16


def test_quantize_refuses_before_the_work(tiny, saved, tmp_path):
    tiny().save_pretrained(tmp_path / "in")
    with pytest.raises(qbackends.CheckpointError, match="cannot be used"):
        run("quantize", tmp_path / "in", tmp_path / "out", "--format", "awq", "--scheme", "int3")
    with pytest.raises(qbackends.UsageError, match="replace the float model"):
        run("quantize", tmp_path / "in", tmp_path / "in")
    with pytest.raises(qbackends.UsageError, match="already quantized"):
        run("quantize", saved()[1].path, tmp_path / "out")


def test_convert_is_exact_or_stops(saved, logits, tmp_path):
    model, folder = saved()
    for format in ("awq", "compressed-tensors", "qbackends", "gptq"):
        run("convert", folder.path, folder.path, "--format", format)
        assert folder.config()["quantization_config"]["quant_method"] == format
    assert torch.equal(logits(qbackends.load(folder.path, backend="reference")), logits(model))
    with pytest.raises(qbackends.CheckpointError, match="not int4-g32"):
        run("convert", folder.path, tmp_path / "out", "--format", "bitsandbytes")
    assert not (tmp_path / "out").exists()


def test_convert_keeps_mixed_float_dtypes(saved, logits, tmp_path):
    _, folder = saved()
    folder.change({"lm_head.weight": torch.Tensor.half, "model.norm.weight": lambda w: w + 1e-5})
    run("convert", folder.path, tmp_path / "out")
    assert torch.equal(
        logits(qbackends.load(tmp_path / "out")), logits(qbackends.load(folder.path))
    )


def test_inspect(saved):
    _, folder = saved()
    assert "No damage found." in run("inspect", folder.path)
    found = json.loads(run("inspect", folder.path, "--json"))
    assert (found["format"], found["quantized"]["int4-g32"]["count"]) == ("gptq", 14)
    folder.change({"model.norm.weight": None, "model.layers.0.mlp.up_proj.scales": lambda s: s / 0})
    folder.configure({"bits": 8})
    text = run("inspect", folder.path, status=1)
    for finding in ("'model.norm.weight' is missing", "scales' holds NaN or inf", "'bits: 8'"):
        assert finding in text
