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


def test_quantize_again_leaves_none_of_the_other_tokenizer(tiny, tmp_path):
    templates = ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"]
    files = {"a": ["tokenizer.json", *templates], "b": ["tokenizer.json"], "c": []}
    for source, names in files.items():
        tiny().save_pretrained(tmp_path / source)
        for name in names:
            (tmp_path / source / name).parent.mkdir(exist_ok=True)
            (tmp_path / source / name).write_text(source)
    out = tmp_path / "out"
    run("quantize", tmp_path / "a", out)
    assert all((out / name).exists() for name in templates)
    run("quantize", tmp_path / "b", out)
    assert not any((out / name).exists() for name in templates)
    with pytest.warns(qbackends.QuantWarning, match="has no tokenizer"):
        run("quantize", tmp_path / "c", out)
    assert (out / "tokenizer.json").read_text() == "b"


def test_an_adapter_beside_the_weights_is_never_passed_over(tiny, saved, tmp_path):
    peft = pytest.importorskip("peft")
    tuned = peft.get_peft_model(tiny(), peft.LoraConfig(target_modules=["q_proj"]))
    tiny().save_pretrained(tmp_path / "float")
    for command, path in (("quantize", tmp_path / "float"), ("convert", saved()[1].path)):
        tuned.save_pretrained(path)
        with pytest.warns(qbackends.QuantWarning, match="adapter, which is not applied"):
            qbackends.load(path)
        assert "PEFT adapter" in run("inspect", path)
        with pytest.raises(qbackends.CheckpointError, match="Merge it first"):
            run(command, path, tmp_path / "out")
        run(command, path / "model.safetensors", tmp_path / "out")


def test_the_options_of_quantize(tiny, tmp_path):
    tiny().save_pretrained(tmp_path / "in")
    words = ("quantize", tmp_path / "in", tmp_path / "out")
    run(*words, "--head", "Float")
    assert type(qbackends.load(tmp_path / "out").lm_head) is torch.nn.Linear
    with pytest.raises(qbackends.UsageError, match="pass --head float"):
        run(*words, "--head", "none")
    with pytest.raises(qbackends.UsageError, match="Add --calibration"):
        run(*words, "--device", "cuda")
