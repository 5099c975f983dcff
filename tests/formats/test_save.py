import errno
import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from torch import nn

import qbackends
from qbackends.checkpoints.containers import atomic, writing

REFERENCE = {"backend": "reference"}
FAMILIES = [
    "llama",
    "qwen2",
    "gemma",
    "glm",
    "neox",
    "falcon",
    "bert",
    "mixtral",
    "gpt_oss",
    "gpt2",
    "codegen",
    "t5",
    "marian",
]


def weights(model):
    return {n: m.dequantize() for n, m in model.named_modules() if isinstance(m, qbackends.Linear)}


def assert_same(one, other, logits):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)
    assert torch.equal(logits(one), logits(other))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("format", "head"), [("qbackends", "int8"), (None, None)])
def test_every_family_comes_back_the_same(saved, logits, family, format, head):
    model, folder = saved(format, family=family, head=head)
    assert_same(qbackends.load(folder.path, **REFERENCE), model, logits)


@pytest.mark.parametrize(
    ("format", "scheme", "family"),
    [
        *(("gptq", s, "qwen2") for s in ("int2-g32", "int3-g32", "int4-g48-sym", "int4", "int8")),
        *(("compressed-tensors", s, "qwen2") for s in ("int3-g32", "int4", "int4-row", "int8")),
        *(("bitsandbytes", s, "gpt2") for s in ("int8", "nf4", "fp4")),
        *((format, "int4-g32-sym", "mixtral") for format in ("gptq", "awq", "compressed-tensors")),
        ("awq", "int4-g32-sym", "neox"),
        ("gptq", "int4-g32", "gpt2"),
    ],
)
def test_shared_formats_are_exact(saved, logits, format, scheme, family):
    model, folder = saved(format, scheme, family)
    assert folder.config()["quantization_config"]["quant_method"] == format
    assert_same(qbackends.load(folder.path, **REFERENCE), model, logits)


def test_stored_names_are_the_familys_own(saved):
    pytest.importorskip("transformers", minversion="5.7")
    folder = saved(family="neox")[1]
    assert {"embed_out.weight", "lm_head.weight"} <= folder.tensors().keys()
    folder.change({"lm_head.weight": lambda weight: 2 * weight})
    with pytest.raises(qbackends.CheckpointError, match="surplus"):
        qbackends.load(folder.path)
    names = saved(family="mixtral")[1].tensors()
    assert "model.layers.1.block_sparse_moe.experts.2.w3.qweight" in names


@pytest.mark.parametrize(
    ("scheme", "head", "family", "expected"),
    [
        ("int4-g32", None, "llama", "gptq"),
        ("int4-g32", "int8", "llama", "compressed-tensors"),
        ("int4-g32", None, "t5", "compressed-tensors"),
        ("nf4", None, "llama", "bitsandbytes"),
        ("nf4", None, "falcon", "qbackends"),
        ("int4-g32", "int8", "gemma", "qbackends"),
    ],
)
def test_the_format_that_is_picked(tiny, tmp_path, scheme, head, family, expected):
    model = qbackends.apply(tiny(family), scheme, head=head, **REFERENCE)
    assert qbackends.save(model, tmp_path) == expected


@pytest.mark.parametrize(
    ("format", "family", "options", "remedy"),
    [
        ("gptq", "llama", {"head": "int8"}, "lm_head.*head=None"),
        ("compressed-tensors", "gemma", {"head": "int8"}, "tied.*head=None"),
        ("gptq", "llama", {"scheme": "nf4"}, "'int4'"),
        ("gptq", "llama", {"skip": "layers.0.mlp"}, "float.*compressed-tensors"),
        ("gptq", "bert", {}, r"skip=\['cls.predictions.transform.dense'\]"),
        ("gptq", "llama", {"scheme": lambda n, m: "int8" if "mlp" in n else "int4"}, "one scheme"),
        ("awq", "llama", {"scheme": "int3-g32"}, "'int4'"),
        ("awq", "gpt2", {}, "Conv1D"),
        ("compressed-tensors", "llama", {"scheme": "int4-g48"}, "whole groups"),
        ("compressed-tensors", "mixtral", {}, "symmetric"),
        ("bitsandbytes", "llama", {}, "'nf4'"),
        ("bitsandbytes", "mixtral", {"scheme": "nf4"}, "skip="),
    ],
)
def test_a_named_format_refuses_with_the_remedy(tiny, tmp_path, format, family, options, remedy):
    if family == "mixtral":
        pytest.importorskip("transformers", minversion="5.7")
    model = qbackends.apply(tiny(family), **{"scheme": "int4-g32", "head": None} | options)
    with pytest.raises(qbackends.CheckpointError, match=remedy):
        qbackends.save(model, tmp_path / "out", format)
    assert not list(tmp_path.iterdir())


def test_act_order_goes_only_where_it_is_run(saved, tmp_path, logits):
    model, _ = saved()
    mlp = model.model.layers[0].mlp
    shuffled = replace(mlp.up_proj.unpack(), perm=torch.randperm(64))
    mlp.up_proj = qbackends.Linear(shuffled, **REFERENCE)
    for format in ("awq", "compressed-tensors"):
        with pytest.raises(qbackends.CheckpointError, match="act-order"):
            qbackends.save(model, tmp_path, format)
    assert qbackends.save(model, tmp_path) == "gptq"
    loaded = qbackends.load(tmp_path, **REFERENCE)
    torch.testing.assert_close(weights(loaded), weights(model), rtol=0, atol=0)
    assert loaded.model.layers[0].mlp.gate_proj.perm is None


def test_a_tied_head_is_stored_once_and_stays_tied(saved):
    _, folder = saved("qbackends", family="gemma", head="int8")
    assert folder.tensors()["model.embed_tokens.weight"].numel() < 10
    loaded = qbackends.load(folder.path)
    assert loaded.model.embed_tokens.head is loaded.lm_head


def test_any_module_is_held(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(33, 7), nn.BatchNorm1d(7), nn.Linear(7, 1)).eval()

    model, fresh, x = qbackends.apply(build(), "int3"), build(), torch.randn(4, 33)
    assert qbackends.save(model, tmp_path) == "qbackends"
    assert torch.equal(qbackends.load(tmp_path, model=fresh)(x), model(x))
    assert type(fresh[0]) is nn.Linear


def test_settings_and_tokenizer_are_saved(tiny, tmp_path):
    from tokenizers import Tokenizer, models

    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    model = qbackends.apply(tiny(rope_parameters=rope), **REFERENCE)
    model.generation_config.update(do_sample=True, temperature=0.25)
    words = Tokenizer(models.WordLevel({"?": 0, "word": 1}, "?"))
    qbackends.save(
        model, tmp_path, tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    )
    loaded = qbackends.load(tmp_path)
    assert loaded.generation_config.temperature == 0.25
    assert loaded.config.rope_parameters == rope
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode("word") == [1]


def test_shards(saved, logits, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 20_000)
    model, folder = saved()
    assert len(list(folder.path.glob("model-*-of-*.safetensors"))) > 2
    assert_same(qbackends.load(folder.path, **REFERENCE), model, logits)


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture(params=["swap", "rename", "from inside"])
def occupied(request, saved, monkeypatch):
    model, folder = saved()
    (folder.path / "notes").mkdir()
    (folder.path / "notes" / "mine.pt").write_text("mine")
    if request.param == "rename":
        monkeypatch.setattr(atomic, "_swap", lambda stage, folder: False)
    if request.param == "from inside":
        monkeypatch.chdir(folder.path)
    return model, folder.path


def test_saving_again_replaces_the_checkpoint_and_nothing_else(occupied, logits):
    model, path = occupied
    (path / "gptq_model-4bit--1g.pt").write_text("older")
    qbackends.save(model, path, "qbackends")
    names = {"config.json", "generation_config.json", "model.safetensors", "notes/mine.pt"}
    assert {name.as_posix() for name in contents(path)} == names
    assert os.listdir(path.parent) == [path.name]
    assert_same(qbackends.load(path, **REFERENCE), model, logits)


def test_a_full_disk_leaves_what_was_there(occupied, monkeypatch):
    model, path = occupied
    before = contents(path.parent)

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(qbackends.CheckpointError, match=r"No space left.*unchanged"):
        qbackends.save(model, path, "qbackends")
    assert contents(path.parent) == before


_DIES = """
import resource, signal, sys, torch, qbackends
model = qbackends.apply(torch.nn.Sequential(torch.nn.Linear(512, 512)), backend="reference")
save = qbackends.save
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
try:
    save(model, sys.argv[1])
except qbackends.CheckpointError:
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    save(model, sys.argv[1])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file sizes")
def test_a_failed_write_and_then_a_kill_leave_what_was_there(saved):
    model, folder = saved()
    before = contents(folder.path)
    child = subprocess.run([sys.executable, "-c", _DIES, folder.path], check=False)
    assert child.returncode == -signal.SIGXFSZ
    assert contents(folder.path) == before
    qbackends.save(model, folder.path)
    assert os.listdir(folder.path.parent) == [folder.path.name]


def test_bad_arguments(saved, tmp_path):
    model, folder = saved()
    with pytest.raises(qbackends.UsageError, match="gptq, awq"):
        qbackends.save(model, tmp_path, "exl3")
    with pytest.raises(qbackends.CheckpointError, match="is a file"):
        qbackends.save(model, folder.file)


def test_a_new_tokenizer_replaces_all_of_the_old_one(occupied):
    from tokenizers import Tokenizer, models

    def tokenizer(**options):
        words = Tokenizer(models.WordLevel({"?": 0, "word": 1}, "?"))
        return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **options)

    model, path = occupied
    tokenizer(chat_template={"default": "old", "tool_use": "older"}).save_pretrained(path)
    (path / "added_tokens.json").write_text('{"<old>": 2}')
    kept = ("LICENSE", "tokenizer_notes.md", "vocabulary.csv", "preprocessor_config.json")
    for name in kept:
        (path / name).write_text("{}")
    qbackends.save(model, path)
    assert transformers.AutoTokenizer.from_pretrained(path).get_chat_template() == "old"
    qbackends.save(model, path, tokenizer=tokenizer())
    assert transformers.AutoTokenizer.from_pretrained(path).chat_template is None
    assert not (path / "added_tokens.json").exists()
    assert all((path / name).exists() for name in kept)


def test_the_float_original_is_never_replaced(tiny, tmp_path):
    path = tmp_path / "float"
    tiny().save_pretrained(path)
    before = contents(path)
    applied = qbackends.apply(type(tiny()).from_pretrained(path), **REFERENCE)
    for model in (qbackends.load(path, scheme="int8", **REFERENCE), applied):
        with pytest.raises(qbackends.UsageError, match="replace the float model"):
            qbackends.save(model, path / ".." / "float")
    assert contents(path) == before
    qbackends.save(qbackends.load(path), path)
    qbackends.save(applied, tmp_path / "out")
    qbackends.save(qbackends.load(tmp_path / "out"), tmp_path / "out")
