import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import qbackends
from helpers import Minimal, breakable, install_plugin, layers, logits, tiny
from qbackends import Linear

PLUGIN = """
    import qbackends

    class Kernel(qbackends.QuantLinear):
        name, priority = {name!r}, {priority}

        def matmul(self, x):
            return (x.float() @ self.unpack().dequantize().T).to(x.dtype)

    @qbackends.hookimpl
    def qbackends_quant_linears():
        yield Kernel
"""


class Declines(Minimal):
    name = "declines"

    @classmethod
    def decline(cls, spec):
        return "it needs 4 bits" if spec.scheme.bits != 4 else None


class SlightlyOff(Minimal):
    def matmul(self, x):
        return super().matmul(x) * 1.001


class DiesOnOneRow(Minimal):
    def matmul(self, x):
        if len(x) == 1:
            raise OSError("cannot find -lcuda")
        return super().matmul(x)


class WrongDtype(Minimal):
    def matmul(self, x):
        return super().matmul(x).double()


class LosesTheWeight(Minimal):
    def matmul(self, x):
        return x @ Minimal.unpack(self).dequantize().T

    def unpack(self):
        return super().unpack().select(torch.arange(self.spec.out_features).flip(0))


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        (Declines, "declined: it needs 4 bits"),
        (SlightlyOff, "values are wrong"),
        (DiesOnOneRow, "OSError: cannot find -lcuda"),
        (WrongDtype, "torch.float64"),
        (LosesTheWeight, "does not give back the weight"),
    ],
)
def test_a_bad_backend_is_refused_with_its_reason(backend, reason):
    model = nn.Sequential(nn.Linear(64, 24))
    with pytest.raises(qbackends.BackendError, match=f"(?s)layer '0'.*{reason}"):
        qbackends.apply(model, backend=backend)
    assert type(model[0]) is nn.Linear
    qbackends.apply(model, backend=[backend, "reference"])
    assert model[0].backend == "reference"
    assert reason in str(qbackends.report(model))


def test_each_spec_is_tried_once_and_before_any_swap():
    model, tried = tiny(), []

    class Counting(Minimal):
        @classmethod
        def decline(cls, spec):
            tried.append((spec, len(layers(model))))

    qbackends.apply(model, backend=Counting)
    assert len(tried) == len({layer.spec for layer in layers(model).values()})
    assert {swapped for _, swapped in tried} == {0}


def test_only_a_declined_head_is_placed_automatically():
    model = qbackends.apply(tiny(), "int4", backend=Declines)
    assert {name for name, layer in layers(model).items() if layer.backend != "declines"} == {
        "lm_head"
    }
    assert "placed automatically" in str(qbackends.report(model))


def test_a_failure_at_run_time_is_answered_and_warns_once():
    backend = breakable()
    model = qbackends.apply(tiny(), backend=[backend, "reference"])
    expected = logits(qbackends.apply(tiny(), backend="reference"))
    backend.error = RuntimeError("launch failed")
    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(4) as pool:
        warnings.simplefilter("always")
        results = list(pool.map(lambda _: logits(model), range(8)))
    assert all(torch.equal(result, expected) for result in results)
    assert ["launch failed" in str(warning.message) for warning in caught] == [True]
    assert {layer.backend for layer in layers(model).values()} == {"reference"}
    assert "failed at run time" in str(qbackends.report(model))


def test_a_named_backend_raises_rather_than_fall_back():
    layer = Linear.from_float(nn.Linear(8, 8), backend=(backend := breakable()))
    backend.error = RuntimeError("launch failed")
    with pytest.raises(qbackends.BackendError, match="launch failed"):
        layer(torch.ones(8))
    backend.error = None
    assert layer(torch.ones(8)).isfinite().all()


@pytest.mark.parametrize("error", [MemoryError(), torch.OutOfMemoryError("full")])
def test_running_out_of_memory_demotes_nothing(error):
    layer = Linear.from_float(nn.Linear(8, 8), backend=[backend := breakable(), "reference"])
    backend.error = error
    with pytest.raises(type(error)):
        layer(torch.ones(8))
    assert layer.backend == "breakable"


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ("cuda", "'cuda'.*installed backends are: .*reference"),
        ([], "empty"),
        (3, "not a subclass"),
        ("cpu:speed=11", "no setting 'speed'.*isa"),
    ],
)
def test_an_unknown_backend_is_named(backend, message):
    with pytest.raises(ValueError, match=message):
        qbackends.apply(nn.Sequential(nn.Linear(8, 8)), backend=backend)


def test_a_setting_survives_pickling_and_touches_no_other_layer():
    layer = Linear.from_float(nn.Linear(8, 8), backend="cpu:isa=portable")
    assert (layer.backend, pickle.loads(pickle.dumps(layer)).kernel.isa) == ("cpu", "portable")
    assert Linear.from_float(nn.Linear(8, 8), backend="cpu").kernel.isa == "auto"


def test_plugins_are_found_by_entry_point_and_broken_ones_do_no_harm(tmp_path, monkeypatch):
    install_plugin(tmp_path, "fastest", PLUGIN.format(name="fastest", priority=1000))
    install_plugin(tmp_path, "a_tie", PLUGIN.format(name="a_tie", priority=0))
    install_plugin(tmp_path, "a_thief", PLUGIN.format(name="reference", priority=2000))
    install_plugin(tmp_path, "crashes", "raise ImportError('no libfoo')")
    install_plugin(tmp_path, "exits", "raise SystemExit(1)")
    monkeypatch.syspath_prepend(tmp_path)
    assert Linear.from_float(nn.Linear(8, 8)).backend == "fastest"
    found = qbackends.registry.discover()
    assert set(found.failures) == {"a_thief", "crashes", "exits"}
    assert list(found.backends).index("reference") < list(found.backends).index("a_tie")
    with pytest.raises(qbackends.BackendError, match="no libfoo"):
        Linear.from_float(nn.Linear(8, 8), backend="crashes")


def test_a_pickle_outlives_its_plugin():
    layer = Linear.from_float(nn.Linear(8, 8), backend=breakable())
    with pytest.warns(qbackends.QuantWarning, match="automatically"):
        assert torch.equal(pickle.loads(pickle.dumps(layer)).dequantize(), layer.dequantize())


def test_a_clone_that_is_not_installed_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr(qbackends.registry, "entry_points", lambda group: [])
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(qbackends.BackendError, match="pip install"):
        Linear.from_float(nn.Linear(8, 8))
