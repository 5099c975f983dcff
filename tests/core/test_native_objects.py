"""A kernel may own modules and native objects, and the core leaves them as they were tried."""

import copy
import pickle
import threading
from multiprocessing.reduction import ForkingPickler
from typing import ClassVar

import pytest
import torch
from torch import nn

import qbackends
from qbackends import registry

pytestmark = pytest.mark.filterwarnings("error::qbackends.QuantWarning")


class Wrapper(qbackends.QuantLinear):
    name = "wrapper"

    def __init__(self, weight, spec):
        super().__init__(weight, spec)
        self.inner = nn.utils.skip_init(nn.Linear, spec.in_features, spec.out_features, False)
        self.inner.weight.data = weight.dequantize()
        self.gain = nn.Parameter(torch.ones(()))
        self.gain.remark = "an attribute that a copy would lose"
        self.session = threading.Lock()  # like a session, it cannot be copied or pickled

    def matmul(self, x):
        assert next(self.inner.parameters()) is self.inner.weight
        assert self.gain.remark
        return (self.inner(x.float()) * self.gain).to(x.dtype)

    def native_bytes(self):
        return 1000


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setitem(registry.discover().backends, "wrapper", Wrapper)
    return qbackends.apply(nn.Sequential(nn.Linear(64, 8, bias=False)), backend="wrapper")


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.half().float().share_memory().requires_grad_(),
        lambda model: torch.compile(model, backend="eager", fullgraph=True),
    ],
    ids=["as it is", "deepcopy", "pickle", "moves", "compile"],
)
def test_it_runs_after_every_change(model, change):
    x = torch.randn(3, 64)
    y = change(model)(x)
    assert torch.equal(y, x @ model[0].dequantize().T)
    assert not y.requires_grad


def test_optimizers_and_state_dicts_do_not_see_inside_it(model):
    assert not list(model.parameters())
    assert model.state_dict().keys() == {"0.weight", "0.packed", "0.scales"}
    assert not model.load_state_dict(model.state_dict()).missing_keys


def test_the_report_counts_all_of_its_memory(model):
    report = qbackends.report(model)
    packed, scales, inner, gain, native = 64 * 8, 4 * 8, 4 * 64 * 8, 4, 1000
    assert report.nbytes == report.layers[0].nbytes == packed + scales + inner + gain + native
    assert report.float_nbytes == 4 * 64 * 8


class Handled(qbackends.QuantLinear):
    """It holds an integer that stands for memory elsewhere, and frees that when it goes."""

    name = "handled"
    table: ClassVar = {}

    def __init__(self, weight, spec):
        super().__init__(weight, spec)
        self.handle = id(self)
        self.table[self.handle] = weight.dequantize()

    def matmul(self, x):
        return x @ self.table[self.handle].T

    def __del__(self):
        del self.table[self.handle]


def test_a_handle_is_never_copied_for_a_compiled_call_or_a_worker(monkeypatch):
    monkeypatch.setitem(registry.discover().backends, "handled", Handled)
    layer, x = qbackends.Linear.from_float(nn.Linear(64, 8), backend="handled"), torch.randn(3, 64)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    assert torch.equal(compiled(x), layer(x))
    sent = pickle.loads(ForkingPickler.dumps(layer))
    assert sent.kernel.handle != layer.kernel.handle
    assert torch.equal(sent(x), layer(x))
