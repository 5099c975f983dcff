"""What a call to a layer on the triton backend costs the host, which bounds eager decoding.

The launcher does nothing, so this needs no GPU. The rival is a whole call to an ``nn.Linear`` that
is too small for its arithmetic to count.
"""

from types import SimpleNamespace

import pytest
import torch

import qbackends
from subjects import interpret_triton

OURS, RIVAL = "qbackends.Linear", "nn.Linear"


@pytest.mark.parametrize("rows", [1, 16])
def test_a_call_costs_little_more_than_nn_linear(race, monkeypatch, rows):
    interpret_triton(monkeypatch)
    from qbackends_triton import launcher, product

    layer = qbackends.Linear.from_float(
        torch.nn.Linear(256, 64, False).half(), "int4", backend="triton"
    )
    launches = []
    compiled = SimpleNamespace(function=0, packed_metadata=(), src=SimpleNamespace(constants={}))
    compiled.run = lambda *arguments: launches.append(None)
    prepared = product.prepared(layer.kernel.key, torch.float16)
    idle = [(launcher.bind(compiled, int), launch) for _, launch in prepared.fused]
    monkeypatch.setattr(prepared, "fused", idle)

    def calls(module, x):
        return lambda: len([module(x) for _ in range(200)])

    work = f"the host's time for {rows} rows"
    contenders = {
        OURS: calls(layer, torch.randn(1, rows, 256).half()),
        RIVAL: calls(torch.nn.Linear(8, 8, False), torch.randn(1, 1, 8)),
    }
    seconds = race.run(work, contenders, rounds=200)
    assert len(launches) == 201 * 200
    race.show("µs a call", {name: 1e6 * value for name, value in seconds.items()})
    race.target(f"{work}, over {RIVAL}'s", 1 / race.ratio(OURS, RIVAL), most=1.5)
