"""A save loses nothing: not the float original, the checkpoint before it, or other files."""

import errno
import itertools
import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from typer.testing import CliRunner

import qbackends
from helpers import interrupted
from qbackends.checkpoints.containers import atomic
from qbackends.cli import app

REFERENCE = {"backend": "reference"}
pytestmark = pytest.mark.filterwarnings("ignore:vLLM")


def run(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def contents(folder):
    """Every file that is not in a hidden folder, which is where a save does its work."""
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {f.as_posix(): (folder / f).read_bytes() for f in files if f.parts[0][0] != "."}


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("route", ["load", "late apply", "config", "state dict", "dequantized"])
def test_the_float_original_is_kept_however_it_was_loaded(
    tiny, tmp_path, monkeypatch, family, route
):
    original = tiny(family)
    original.save_pretrained(tmp_path / "float")
    monkeypatch.chdir(tmp_path)
    options = (
        {"quantization_config": qbackends.QuantConfig("int2-g32")} if route == "config" else {}
    )
    if route in ("load", "dequantized"):
        model = qbackends.load("float", scheme="int4")
    elif route == "state dict":
        model = original
    else:
        model = type(original).from_pretrained("float", **options)
    monkeypatch.chdir(tmp_path / "float")
    model = qbackends.dequantize(model) if route == "dequantized" else qbackends.apply(model)
    before = contents(tmp_path)
    for format in (None, "float"):
        with pytest.raises(qbackends.UsageError, match="replace the float model"):
            qbackends.save(model, ".", format)
    assert contents(tmp_path) == before


def test_a_renamed_original_is_kept_and_other_float_checkpoints_are_not(tiny, tmp_path):
    tiny().save_pretrained(tmp_path / "float")
    model = qbackends.load(tmp_path / "float", scheme="int4")
    (tmp_path / "float").rename(tmp_path / "moved")
    (tmp_path / "moved/config.json").write_text("damaged")
    with pytest.raises(qbackends.UsageError, match="delete the float weights first"):
        qbackends.save(model, tmp_path / "moved")
    (tmp_path / "moved/model.safetensors").unlink()
    for format in ("float", "float", "qbackends"):  # its own values are no loss
        assert qbackends.save(model, tmp_path / "moved", format) == format
    torch.manual_seed(9)
    transformers.LlamaForCausalLM(tiny().config).save_pretrained(tmp_path / "unrelated")
    assert qbackends.save(model, tmp_path / "unrelated", "qbackends") == "qbackends"


def test_dequantizing_does_not_lift_the_guard_and_our_own_floats_are_replaced(tiny, tmp_path):
    tiny().save_pretrained(tmp_path / "float")
    qbackends.save(qbackends.load(tmp_path / "float", scheme="int4"), tmp_path / "small")
    model = qbackends.dequantize(qbackends.load(tmp_path / "small"))
    with pytest.raises(qbackends.UsageError, match="replace the float model"):
        qbackends.save(model, tmp_path / "float")
    for each in (model, qbackends.apply(tiny()), model.bfloat16()):
        qbackends.save(each, tmp_path / "export", "float")
    assert qbackends.load(tmp_path / "export", dtype="auto").dtype == torch.bfloat16
    with pytest.raises(qbackends.UsageError, match="replace the float model"):
        qbackends.save(qbackends.apply(model, "int3"), tmp_path / "export")


def delete_a_block(model):
    del model.model.layers[1]


def add_a_head(model):
    model.value_head = nn.Linear(64, 1)


def spoil_a_setting(model):
    model.config.rms_norm_eps = -1.0


def spoil_generation(model):
    model.generation_config.max_new_tokens = -1


def diverge(model):
    model.model.norm.weight.data[3] = torch.nan


@pytest.mark.parametrize(
    "edit", [delete_a_block, add_a_head, spoil_a_setting, spoil_generation, diverge]
)
@pytest.mark.parametrize("format", [None, "qbackends", "float"])
def test_a_save_that_would_not_open_replaces_nothing(saved, edit, format):
    model, folder = saved("qbackends", head="int8")
    before = contents(folder.path)
    edit(model)
    with pytest.raises(
        qbackends.CheckpointError, match=r"would not reopen.*is unchanged|holds NaN"
    ):
        qbackends.save(model, folder.path, format)
    assert contents(folder.path) == before


def test_a_config_that_is_not_a_models_is_kept(saved, tmp_path):
    model, _ = saved()
    (tmp_path / "config.json").write_text('{"learning_rate": 0.1}')
    with pytest.raises(qbackends.UsageError, match="move that file"):
        qbackends.save(model, tmp_path)
    (tmp_path / "config.json").rename(tmp_path / "mine.json")
    assert qbackends.save(model, tmp_path) == "gptq"


def test_the_remedies_for_a_model_that_differs_from_its_config(saved, tiny, logits, tmp_path):
    model, folder = saved("qbackends", head="int8")
    delete_a_block(model), delete_a_block(twin := tiny())
    with pytest.warns(qbackends.QuantWarning, match=r"num_hidden_layers.*model=\)"):
        qbackends.save(model, tmp_path / "new")
    opened = qbackends.load(tmp_path / "new", model=twin, **REFERENCE)
    assert torch.equal(logits(opened), logits(model))
    model.config.num_hidden_layers = 1
    qbackends.save(model, folder.path)
    assert torch.equal(logits(qbackends.load(folder.path, **REFERENCE)), logits(model))


@pytest.mark.parametrize("way", ["swap", "rename", "from inside"])
def test_ctrl_c_at_any_line_leaves_the_old_or_the_new(tmp_path, monkeypatch, way):
    def model(seed):
        torch.manual_seed(seed)
        return qbackends.apply(nn.Sequential(nn.Linear(8, 8)), **REFERENCE)

    class Tokenizer:
        def save_pretrained(self, folder):
            (folder / "tokenizer.json").write_text("new")

    qbackends.save(model(0), tmp_path / "old")
    for name in ("tokenizer.json", "vocab.txt", "notes.txt"):
        (tmp_path / "old" / name).write_text("old")
    new, old = model(1), contents(tmp_path / "old")
    if way == "rename":
        monkeypatch.setattr(atomic, "_swap", lambda stage, folder: False)
    outcomes = []
    for line in itertools.count():
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(line))
        monkeypatch.chdir(folder if way == "from inside" else tmp_path)

        def save(folder=folder):
            qbackends.save(new, folder, tokenizer=Tokenizer())

        stopped = interrupted(line, save, ["qbackends/checkpoints/containers/atomic"])
        outcomes.append(contents(folder))
        if not stopped:
            break
    assert outcomes[-1].keys() == old.keys() - {"vocab.txt"}
    assert all(outcome in (old, outcomes[-1]) for outcome in outcomes)
    assert outcomes.count(old) > 10 and outcomes.count(outcomes[-1]) > 2  # noqa: PT018


@pytest.mark.parametrize("renames", range(6))
def test_ctrl_c_just_after_a_rename(saved, monkeypatch, renames):
    model, folder = saved()
    before, rename, count = contents(folder.path), os.rename, itertools.count()
    monkeypatch.chdir(folder.path)

    def interrupting(source, target):
        rename(source, target)
        if not str(source).endswith(".part") and next(count) == renames:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "rename", interrupting)
    with pytest.raises(KeyboardInterrupt):
        qbackends.save(model, ".", "qbackends")
    assert contents(folder.path) == before
    assert sorted(os.listdir()) == sorted(before)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_while_the_tokenizer_is_saved(saved):
    from tokenizers import Tokenizer, models

    class OnFullDisk:
        def save_pretrained(self, folder):
            Tokenizer(models.WordLevel({"?": 0}, "?")).save("/dev/full")

    model, folder = saved()
    before = contents(folder.path)
    with pytest.raises(qbackends.CheckpointError, match=rf"{os.strerror(errno.ENOSPC)}.*unchanged"):
        qbackends.save(model, folder.path, tokenizer=OnFullDisk())
    assert contents(folder.path) == before


def test_quantize_and_convert_carry_other_libraries_files(tiny, tmp_path):
    source, out = tmp_path / "in", tmp_path / "in/int8"
    tiny().save_pretrained(source)
    tiny().save_pretrained(source / "older/int4")
    (tmp_path / "elsewhere").mkdir()
    (source / "2_Dense").symlink_to(tmp_path / "elsewhere")
    (source / "loop").symlink_to(source)
    carried = [
        *("modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors", "README.md"),
        *("preprocessor_config.json", "model_head.pkl", "sparse_linear.pt", "my_tokenizer.py"),
        *("results.json", "projector.onnx", "model-head.bin"),
    ]
    left = [
        *("pytorch_model.bin", "tf_model.h5", "model.Q4.gguf", "onnx/model.onnx", "optimizer.pt"),
        *(".git/config", "checkpoint-5/trainer_state.json"),
    ]
    own = ["README.md", "results.json", "1_Pooling/notes.txt"]
    for folder, names in ((source, carried + left), (out, own)):
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(folder.name)
    with pytest.warns(qbackends.QuantWarning) as caught:
        run("quantize", source, out)
    said = " ".join(str(warning.message) for warning in caught)
    assert all(name in said for name in ("its own README.md, results.json", "onnx,", "older/int4"))
    run("convert", out, tmp_path / "float", "--format", "float")
    written = {"config.json", "generation_config.json", "model.safetensors"}
    for folder in (out, tmp_path / "float"):
        found = {name: text for name, text in contents(folder).items() if name not in written}
        assert found == dict.fromkeys(carried, b"in") | dict.fromkeys(own, b"int8")


@pytest.mark.parametrize("format", [None, "qbackends"])
def test_a_sentence_transformer_keeps_its_pipeline(tmp_path, format):
    from sentence_transformers import SentenceTransformer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A cat sleeps.", "Stocks fell."]
    run("quantize", name, tmp_path, *(["--format", format] if format else []))
    assert qbackends.QuantConfig  # its import lets transformers open our format
    ours, theirs = (
        SentenceTransformer(str(path), device="cpu").encode(texts, convert_to_tensor=True)
        for path in (tmp_path, name)
    )
    torch.testing.assert_close(ours.norm(dim=1), torch.ones(2))
    assert (ours * theirs).sum(1).min() > 0.995


def test_a_plain_encoder_runs_when_its_forward_is_called_directly(tiny, tmp_path):
    """sentence-transformers does that, which skips the hook in which transformers would unpack."""
    model = qbackends.apply(transformers.BertModel(tiny("bert").config).eval(), **REFERENCE)
    assert qbackends.save(model, tmp_path) == "compressed-tensors"
    opened, ids = transformers.AutoModel.from_pretrained(tmp_path), torch.arange(3, 9)[None]
    torch.testing.assert_close(opened.forward(ids)[0], model(ids)[0])


@pytest.mark.parametrize("format", ["gptq", "qbackends"])
def test_sizes_are_those_on_disk_and_a_table_is_not_widened(tiny, logits, tmp_path, format):
    def size(folder):
        return f"{(tmp_path / folder / 'model.safetensors').stat().st_size / 1024:.1f} KiB"

    tiny(tie_word_embeddings=True).bfloat16().save_pretrained(tmp_path / "in")
    options = ("--format", format, "--head", "float", "--scheme", "int4")
    text = run("quantize", tmp_path / "in", tmp_path / "out", *options)
    assert f"{size('in')} -> {size('out')}" in text
    model = qbackends.load(tmp_path / "in", scheme="int4", head=None, **REFERENCE)
    qbackends.save(model, tmp_path / "saved", format)
    stored = load_file(tmp_path / "saved/model.safetensors")
    assert stored["model.embed_tokens.weight"].dtype == torch.bfloat16
    assert size("saved") == size("out")
    assert json.loads((tmp_path / "saved/config.json").read_text())["dtype"] == "float32"
    assert torch.equal(
        logits(qbackends.load(tmp_path / "saved", dtype="auto", **REFERENCE)), logits(model)
    )
