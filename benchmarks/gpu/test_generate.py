"""Decoding speed through transformers' own ``generate``, at the 7B shape, with models in turns.

The rate is counted from the second new token. The first is the prompt's work; and for the second,
a graph is recorded anew whenever the cache has moved. The whole call's time is kept too.
"""

import os
import time
import traceback
from importlib.util import find_spec
from statistics import median

import pytest
import torch

import qbackends

from . import contenders, models
from .machine import BACKEND, REHEARSAL, card, release, wait

pytestmark = pytest.mark.filterwarnings("error::qbackends.QuantWarning")
TOKENS, ROUNDS = (8, 1) if REHEARSAL else (128, 3)


class Clock:
    """A streamer, which is handed the prompt and then each token, on the host."""

    def __init__(self):
        self.times = []

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        assert len(self.times) == 1 + TOKENS


def bitsandbytes(model):
    for name, layer in list(model.model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            model.model.set_submodule(name, contenders.linear4bit(layer.weight.detach()))
    return model


def call(model, mode):
    """Decoding tokens a second, and the seconds of the whole call."""
    clock, ids = Clock(), models.prompt(128)
    wait()
    began = time.perf_counter()
    with models.replays() as seen:
        models.generate(model, ids, TOKENS, mode == "graphs", streamer=clock)
    seconds = time.perf_counter() - began
    if mode == "graphs" and not REHEARSAL:
        assert len(seen) >= TOKENS - 3, "the steps did not run as CUDA graphs"
    return (TOKENS - 2) / (clock.times[-1] - clock.times[2]), seconds


@pytest.fixture(scope="module")
def warm(pytestconfig):
    """By mode, the models that have run once, and the errors of those that could not."""
    # The float model is made last, so that only one is ever held.
    builders = {"bitsandbytes": bitsandbytes} if find_spec("bitsandbytes") else {}
    builders |= {"int4": lambda model: qbackends.apply(model, "int4"), "fp16": lambda model: model}
    found = {mode: ({}, {}) for mode in ("eager", "graphs")}
    for name, build in builders.items():
        model = None
        for mode in ("eager",) if name == "bitsandbytes" else found:
            ready, errors = found[mode]
            try:
                model = model or build(models.llama(models.DEPTH))
                release()
                call(model, mode)
                ready[name] = model
            except Exception as error:
                traceback.print_exc()
                errors[name] = f"{type(error).__name__}: {error}"
    if gate := pytestconfig.getoption("gate", None):
        (gate / "ready").touch()
        parent = os.getppid()
        while not (gate / "go").exists() and os.getppid() == parent:
            time.sleep(0.2)
    return found


@pytest.mark.parametrize("mode", ["graphs", "eager"])
def test_decoding(benchmark, warm, mode):
    ready, errors = warm[mode]
    calls = {name: [] for name in ready}

    def turns():
        for name, model in ready.items():
            calls[name].append(call(model, mode))

    info = {"mode": mode, "card": card(), "rates": {}, "seconds": {}, "calls": calls}
    benchmark.extra_info.update(info)
    benchmark.pedantic(turns, rounds=ROUNDS)
    for name, figures in calls.items():
        info["rates"][name], info["seconds"][name] = map(median, zip(*figures, strict=True))
    assert not errors, "\n".join(f"{name}: {error}" for name, error in errors.items())
    assert models.backends(ready["int4"]) == {BACKEND}
