"""A code book is kept for each device, and whatever mode first asks for it must not spoil it."""

from contextlib import nullcontext

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode

from qbackends import constants

CPU, VALUES = torch.device("cpu"), (0.5, -2.0)


@pytest.fixture(autouse=True)
def _nothing_kept(monkeypatch):
    monkeypatch.setattr(constants, "_tables", {})


@pytest.mark.parametrize(
    "mode", [nullcontext, torch.inference_mode, FakeTensorMode, lambda: torch.device("meta")]
)
def test_a_table_outlives_the_mode_of_its_first_use(mode):
    with mode():
        constants.table(VALUES, CPU)
    x = torch.ones(2, requires_grad=True)
    (x * constants.table(VALUES, CPU)).sum().backward()
    assert x.grad.tolist() == list(VALUES)
    assert constants.table(VALUES, CPU) is constants.table(VALUES, CPU)


def test_a_tracer_gets_a_table_of_its_own():
    def scaled(x):
        return (x * constants.table(VALUES, x.device)).sum()

    assert torch.func.grad(scaled)(torch.ones(2)).tolist() == list(VALUES)
    assert torch.compile(scaled, backend="eager", fullgraph=True)(torch.ones(2)) == -1.5
    assert not constants._tables
    scaled(torch.ones(2))
    with FakeTensorMode():
        assert isinstance(scaled(torch.ones(2)), FakeTensor)


def test_a_cuda_graph_fills_a_table_of_its_own(monkeypatch):
    """No card is needed: the fills are made on the CPU."""
    full, filled = torch.full, []

    def fill(size, value, **_):
        filled.append(value)
        return full(size, value)

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(torch, "full", fill)
    assert constants.table(VALUES, torch.device("cuda", 0)).tolist() == filled == list(VALUES)
    assert not constants._tables
