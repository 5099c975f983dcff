"""A format is one file, and ``save`` asks it before anything is written."""

import ast
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import qbackends
from features import NEW
from helpers import Minimal
from qbackends import LayerSpec, samples
from qbackends.checkpoints.containers import atomic
from qbackends.formats import Format, WritableFormat, registry
from qbackends.registry import _add, discover

pytestmark = pytest.mark.filterwarnings("ignore:vLLM")
ROOT = Path(qbackends.__file__).parent
FILES = {format: type(format).__module__.rpartition(".")[2] for format in registry.every()}
# Where a format's name means something else, or is needed.
ALLOWED = {
    "methods/calls.py": {"gptq"},  # the method
    "registry.py": {"gguf"},  # a name that no plugin may take
    "scheme.py": {"fp8", "mxfp4"},  # the schemes
    "checkpoints/containers/": {"gguf"},  # the container, which holds only that format
    "checkpoints/save.py": {"gguf"},
    "checkpoints/saving_gguf.py": {"gguf"},
    "checkpoints/tokenizer.py": {"gguf"},
    "formats/ggml_blocks.py": {"gguf"},  # the library
    "checkpoints/remote_code.py": {"chatglm"},  # the model type
    "cli/diagnosis.py": {"bitsandbytes"},  # the library
    "integrations/pretrained_saving.py": {"awq"},  # a module of transformers
    "integrations/foreign_layers.py": {"bitsandbytes", "gptq"},  # libraries, and their values
}


def formats_named_in(file):
    """The formats that a file imports, compares with or quotes. Docstrings and help are free."""
    nodes = list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
    prose = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
    imported, words = set(), set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            imported |= {*(node.module or "").split("."), *(alias.name for alias in node.names)}
        elif isinstance(node, ast.Constant) and id(node) not in prose:
            words |= {node.value, *re.findall(r"format '([\w-]+)'", str(node.value))}
    # These two are also the package's name and a dtype.
    if file.name not in (
        "save.py",
        "stored_model.py",
        "checkpoint.py",
        "commands.py",
        "inspect.py",
    ):
        words -= {"qbackends", "float"}
    return {f.name for f, module in FILES.items() if module in imported or f.name in words}


def test_no_format_is_named_outside_its_own_file():
    strays = {}
    for file in ROOT.rglob("*.py"):
        path = file.relative_to(ROOT).as_posix()
        own = {f.name for f, name in FILES.items() if path == f"formats/{name}.py"}
        allowed = own.union(*(names for start, names in ALLOWED.items() if path.startswith(start)))
        if path != "formats/registry.py" and (found := formats_named_in(file) - allowed):
            strays[path] = found
    assert not strays
    assert formats_named_in(ROOT / "formats/registry.py") == {"qbackends", "float", "gguf"}


@pytest.fixture
def opened(monkeypatch):
    """The paths for which a save has opened a new container."""
    paths, replacing = [], atomic.replacing
    monkeypatch.setattr(atomic, "replacing", lambda path: paths.append(path) or replacing(path))
    return paths


def add_a_head(model):
    model.value_head = nn.Linear(64, 1)


def shuffle_the_last_layer(model):
    mlp = model.model.layers[-1].mlp
    mlp.down_proj = qbackends.Linear(replace(mlp.down_proj.unpack(), perm=torch.randperm(128)))


@pytest.mark.parametrize(
    ("family", "scheme", "edit", "refuser", "cause", "chosen"),
    [
        ("llama", "nf4", None, "gptq", "integer grids", "bitsandbytes"),
        ("llama", "nf4-g48", None, "bitsandbytes", "across rows", "qbackends"),
        ("falcon", "nf4", None, "bitsandbytes", "FalconLinear", "qbackends"),
        ("llama", "int4", shuffle_the_last_layer, "awq", "act-order.*'gptq'", "gptq"),
        ("llama", "int4", add_a_head, "gptq", "would not reopen.*value_head", "qbackends"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*do not fit together")
def test_a_refusal_or_a_pass_over_writes_nothing(
    tiny, tmp_path, opened, family, scheme, edit, refuser, cause, chosen
):
    model = qbackends.apply(tiny(family), scheme, head=None, backend="reference")
    if edit:
        edit(model)
    folder = tmp_path / "parent" / "out"
    with pytest.raises(qbackends.CheckpointError, match=cause):
        qbackends.save(model, folder, refuser)
    assert not opened
    assert not folder.parent.exists()
    assert qbackends.save(model, folder) == chosen
    assert opened == [folder]


def test_a_head_that_was_untied_by_hand_is_no_obstacle(tiny, logits, tmp_path):
    model = tiny("marian")
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach() * 2)
    qbackends.apply(model, "int4-g32", head=None, backend="reference")
    qbackends.save(model, tmp_path, "compressed-tensors")
    assert torch.equal(logits(qbackends.load(tmp_path, backend="reference")), logits(model))


class Knowing(Minimal):
    name = "knowing"
    features = NEW.features


@pytest.mark.parametrize("format", [None, *(format.name for format in registry.writables())])
def test_no_format_is_asked_about_a_feature_that_it_lacks(
    tiny, tmp_path, opened, monkeypatch, format
):
    model = qbackends.apply(tiny(), "int4-g32", head=None, backend="reference")
    weight = samples.random_weight(LayerSpec(NEW, 64, 128, torch.device("cpu"), torch.float32))
    model.model.layers[1].mlp.up_proj = qbackends.Linear(weight, backend=Knowing)
    for each in registry.writables():
        monkeypatch.setattr(type(each), "model_refusal", lambda *_: pytest.fail("it was asked"))
    with pytest.raises(qbackends.CheckpointError, match="float-offsets") as refusal:
        qbackends.save(model, tmp_path, format)
    assert "holds any model" not in str(refusal.value)
    assert not opened


def test_a_format_that_lists_a_feature_is_asked(monkeypatch):
    assert registry.unsupported(registry.FALLBACK, [NEW])
    monkeypatch.setattr(type(registry.FALLBACK), "features", NEW.features)
    assert registry.unsupported(registry.FALLBACK, [NEW]) is None


class Careless(WritableFormat):
    """It accepts every scheme, and reads each as int8."""

    name, marks = "careless", ("codes", "steps")

    def encode(self, weight):
        return {"codes": weight.codes(), "steps": weight.scales[:, :1]}

    def decode(self, tensors, settings, in_features):
        assert settings.label == self.name
        return qbackends.QuantWeight.from_codes(
            qbackends.Scheme(8), tensors["codes"], tensors["steps"]
        )


def test_a_plugins_format_that_would_change_a_weight_replaces_nothing(
    tiny, logits, tmp_path, monkeypatch
):
    monkeypatch.setitem(discover().formats, "careless", Careless())
    model = qbackends.apply(tiny(), "int8", head=None)
    qbackends.save(model, tmp_path, "careless")
    with pytest.raises(
        qbackends.CheckpointError, match=r"'careless' accepted 'model.*another weight"
    ):
        qbackends.save(qbackends.apply(tiny(), "int4", head=None), tmp_path, "careless")
    assert torch.equal(logits(qbackends.load(tmp_path)), logits(model))


def test_a_plugins_fault_does_not_stop_other_checkpoints(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(discover().formats, "careless", broken := Careless())
    broken.detect = lambda *_: 1 / 0
    tiny().save_pretrained(tmp_path)
    with pytest.warns(qbackends.QuantWarning, match="'careless' is passed over.*ZeroDivisionError"):
        qbackends.load(tmp_path)


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        *(({"name": format.name}, "already has the name") for format in registry.every()[:4]),
        ({"aliases": ("sparseml",)}, "already has the name"),
        ({"marks": "codes"}, "must be tuples"),
        ({"marks": ()}, "only quantized layers"),
        ({"marks": ("weight",)}, "only quantized layers"),
        ({"priority": 1}, "must be a method"),
    ],
)
def test_a_format_that_is_declared_wrongly_is_not_registered(members, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        _add(dict(discover().formats), type("Wrong", (Careless,), members), Format)
