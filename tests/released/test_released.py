"""What users saved and wrote with a release keeps working. make.py wrote v1/ at commit 091039d."""

import importlib
import itertools
import json
import pickle
import pkgutil
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import qbackends
import qbackends.nn
import surface
from helpers import install_plugin, layers, run_python, tiny

HERE = Path(__file__).parent
V1 = HERE / "v1"
EXPECTED = load_file(V1 / "expected.safetensors")
FOLDERS = sorted(V1.glob("folders/*"))
PICKLES = sorted(V1.glob("pickles/*.pt"))
SURFACE = json.loads((V1 / "surface.json").read_text())


@torch.no_grad()
def assert_logits(model, name):
    """Another processor or another torch may add in another order."""
    result = model(EXPECTED["input_ids"])
    torch.testing.assert_close(getattr(result, "logits", result), EXPECTED[name], rtol=0, atol=1e-4)


def test_nothing_has_been_lost():
    assert (len(FOLDERS), len(PICKLES)) == (10, 10)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: path.name)
@pytest.mark.filterwarnings("error::qbackends.QuantWarning")
def test_a_folder_opens_both_ways_and_is_saved_as_it_was(folder, tmp_path):
    model = qbackends.load(folder, backend="reference")
    assert_logits(model, folder.name)
    other = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_logits(qbackends.apply(other, backend="reference"), folder.name)
    qbackends.save(model, tmp_path, "qbackends")
    saved, released = (load_file(path / "model.safetensors") for path in (tmp_path, folder))
    torch.testing.assert_close(saved, released, rtol=0, atol=0)


@pytest.mark.parametrize("file", PICKLES, ids=lambda path: path.stem)
def test_a_pickled_model_runs_and_can_be_saved(file, tmp_path):
    model = torch.load(file, weights_only=False)
    assert_logits(model, file.stem)
    model.save_pretrained(tmp_path)
    assert_logits(qbackends.load(tmp_path, backend="reference"), file.stem)


def test_pickled_values():
    values = torch.load(V1 / "values.pt", weights_only=False)
    scheme = qbackends.Scheme.parse("int4-g32")
    assert values["scheme"] == scheme
    assert values["spec"] == qbackends.LayerSpec(scheme, 32, 64, torch.device("cpu"), torch.float32)
    assert torch.equal(values["weight"].dequantize(), EXPECTED["weight"])
    assert "6 in int4-g32 on reference" in str(values["report"])
    assert (values["evaluation"].tokens, len(values["evaluation"].layers)) == (10, 8)
    options = {"quantization_config": values["config"]}
    model = transformers.AutoModelForCausalLM.from_pretrained(V1 / "float", **options)
    assert_logits(model, "from-pretrained")


def named_in(file):
    """Our classes and functions that a pickle refers to."""
    named = set()

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("qbackends"):
                named.add(f"{module}.{name}")
            return super().find_class(module, name)

    module = SimpleNamespace(Unpickler=Watching, load=pickle.load, __name__="watching")
    torch.load(file, pickle_module=module, weights_only=False)
    return named


FROZEN = {
    "qbackends.evaluation.Evaluation",
    "qbackends.evaluation.LayerLoss",
    "qbackends.integrations.transformers.QuantConfig",
    "qbackends.integrations.transformers.Quantizer",
    "qbackends.interface.LayerSpec",
    "qbackends.nn.derived._blank",
    "qbackends.nn.embedding.Embedding",
    "qbackends.nn.embedding._PlainEmbedding",
    "qbackends.nn.experts.Experts",
    "qbackends.nn.experts._Batched",
    "qbackends.nn.joined.Joined",
    "qbackends.nn.linear.Linear",
    "qbackends.nn.scaled.Scaled",
    "qbackends.reporting.LayerReport",
    "qbackends.reporting.Report",
    "qbackends.scheme.Scheme",
    "qbackends.selection._restore",
    "qbackends.weight.QuantWeight",
}
"""The names that pickles refer to. Each must be importable in every later release."""
FROZEN_SINCE = {
    "qbackends.decode.attach.Decoding",
    "qbackends.decode.attach.Generate",
    "qbackends.decode.session.Holder",
    "qbackends.integrations.peft.Ties",
    "qbackends.model.count.num_parameters",
}
"""The names that later pickles refer to as well."""


def test_pickles_name_only_what_later_releases_keep(tmp_path):
    released = [*PICKLES, V1 / "values.pt"]
    assert set().union(*map(named_in, released)) == FROZEN
    today = [qbackends.load(folder) for folder in FOLDERS]
    options = {"quantization_config": qbackends.QuantConfig("int4")}
    today.append(transformers.AutoModelForCausalLM.from_pretrained(V1 / "float", **options))
    today.append(transformers.AutoModelForCausalLM.from_pretrained(V1 / "folders/tied"))
    torch.save([today, qbackends.report(today[0])], tmp_path / "today.pt")
    assert named_in(tmp_path / "today.pt") <= FROZEN | FROZEN_SINCE


def test_the_pickles_cover_every_module_class():
    never_pickled = {"Offloaded", "Sharded", "_Meta"}  # kernels, and one rank's share of a layer
    held = {
        cls
        for file in PICKLES
        for module in torch.load(file, weights_only=False).modules()
        for cls in type(module).__mro__
    }
    for found in pkgutil.iter_modules(qbackends.nn.__path__, "qbackends.nn."):
        for name, cls in vars(importlib.import_module(found.name)).items():
            is_module = isinstance(cls, type) and issubclass(cls, torch.nn.Module)
            if is_module and cls.__module__ == found.name:
                assert cls in held or name in never_pickled, name


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict(assign):
    config = transformers.AutoConfig.from_pretrained(V1 / "float", tie_word_embeddings=True)
    model = qbackends.apply(transformers.LlamaForCausalLM(config).eval(), backend="reference")
    released = torch.load(V1 / "state_dict.pt")
    model.load_state_dict(released, assign=assign)
    assert_logits(model, "tied")
    torch.testing.assert_close(dict(model.state_dict()), dict(released), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["adapter", "head-adapter"])
def test_an_adapter(name):
    base = qbackends.load(V1 / "folders/mixed", backend="reference")
    assert_logits(peft.PeftModel.from_pretrained(base, V1 / name), name)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.filterwarnings("error::qbackends.QuantWarning")
def test_an_exported_program(backend):
    assert qbackends.Linear  # its import registers the operators
    assert_logits(torch.export.load(V1 / f"programs/{backend}.pt2").module(), f"program-{backend}")


def test_every_function_takes_the_arguments_that_it_took():
    today = surface.functions()
    for name, released in SURFACE["functions"].items():
        owner, _, member = name.partition(".")
        if name not in today:  # a method may now come from one of torch's base classes
            assert member, name
            assert hasattr(getattr(qbackends, owner), member), name
            continue
        positional = [p for p in released if p[1].startswith("POSITIONAL")]
        assert today[name][: len(positional)] == positional, name
        assert all(parameter in today[name] for parameter in released), name
        added = [p for p in today[name] if p not in released]
        assert all(default or kind.startswith("VAR") for _, kind, default in added), name


def test_every_command_takes_the_flags_that_it_took():
    today = surface.commands()
    for name, released in SURFACE["commands"].items():
        for flag, default in released.items():  # one that was required may now have a default
            assert flag in today[name], (name, flag)
            assert default in (None, today[name][flag]), (name, flag)
        assert all(today[name][flag] for flag in today[name].keys() - released.keys()), name


def test_a_program_with_its_plugin(tmp_path, monkeypatch):
    install_plugin(tmp_path, "released", (HERE / "v1_plugin.py").read_text())
    monkeypatch.chdir(tmp_path)
    result = run_python(HERE / "v1_program.py", V1 / "float", path=tmp_path)
    assert (result.returncode, result.stdout) == (0, "finished\n"), result.stderr[-3000:]


@pytest.fixture
def plugin(monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    return importlib.import_module("v1_plugin")


def test_the_plugin_is_offered_only_the_schemes_of_its_contract(plugin):
    """Any spelling that parses is tried, so schemes that are added later are tried too."""
    kinds = [f"int{bits}" for bits in range(1, 17)] + ["nf4", "fp4", "fp8", "mxfp4", "nvfp4"]
    words = [f"{kind}{rest}" for kind in kinds for rest in ("", "-g16", "-row", "-g32-sym")]
    words += [f"q{bits}_{rest}" for bits, rest in itertools.product(range(2, 9), "01k")]
    served = set()
    for word in (*words, "iq4_nl", "iq4_xs"):
        with suppress(qbackends.UsageError):
            qbackends.Scheme.parse(word)
            backends = [plugin.ReleasedLinear, "reference"]
            layer = qbackends.Linear.from_float(torch.nn.Linear(256, 8), word, backend=backends)
            if layer.backend == "released":
                served.add(word.partition("-")[0])
    assert served >= {"int2", "int3", "int4", "int8", "nf4", "fp4"}


def test_the_plugin_does_raise_at_a_scheme_outside_its_contract(plugin):
    model = qbackends.apply(tiny(), "int4", backend=plugin.ReleasedLinear)
    assert {layer.backend for layer in layers(model).values()} == {"released"}
    forged = qbackends.Scheme(4, 32)
    object.__setattr__(forged, "bits", 7)
    with pytest.raises(plugin.Breach):
        qbackends.apply(tiny(), forged, backend=plugin.ReleasedLinear)
