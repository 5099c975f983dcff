"""SmolLM2-135M-Instruct, where transformers' own work is most of the time."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import qbackends
from qbackends.cli.generate import compiled_request

from . import models

CALLERS = 8


@pytest.fixture(scope="module")
def int4():
    return models.Transformers(qbackends.apply(models.small_llama(), "int4"))


@pytest.fixture(scope="module")
def contenders(tmp_path_factory):
    found = models.small_contenders(tmp_path_factory.mktemp("small"))
    found |= models.unfused(found["float32"].model, "int4")
    half = models.small_llama(torch.bfloat16)
    for name, backend in (("qbackends int4, bf16", None), ("torch int4, bf16", "aten")):
        model = qbackends.apply(models.twin(half), "int4", backend=backend)
        found[name] = models.Transformers(model)
    return {**found, models.FREE: models.free(found["float32"].model)}


def test_prompt(race, contenders):
    seconds = race.run("a 256-token prompt", models.turns(contenders, 256, 1), rounds=3, warm_up=0)
    models.show_speed(race, "prompt, tokens/s", seconds)


def test_decoding(race, contenders):
    turns = models.turns(contenders, 1, 24, fewer=["bitsandbytes", "float32"])
    models.show_speed(race, "decoding, tokens/s", race.run("decoding", turns, rounds=5))
    models.show_setup(race, contenders)
    race.against("decoding", "qbackends int4", models.FREE, 0.8)


def test_callers(race, int4):
    """Each turn has new threads, since the OpenMP pools of idle ones would slow the main thread."""
    (generate,) = models.turns({"": int4}, 1, 24).values()

    def threads(count):
        with ThreadPoolExecutor(count) as pool:
            return sum(call.result() for call in [pool.submit(generate) for _ in range(CALLERS)])

    together = f"{CALLERS} threads together"
    callers = {
        together: lambda: threads(CALLERS),
        "one thread": lambda: threads(1),
        "the main thread": lambda: sum(generate() for _ in range(CALLERS)),
    }
    models.show_speed(race, "tokens/s in all", race.run("callers", callers, rounds=7, warm_up=0))
    race.against("int4", together, "one thread", 0.9)
    race.against("int4", together, "the main thread", 0.9)


def test_compiled(race, int4, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    plain = models.request(torch.tensor([[1000]]), 48)
    start = time.perf_counter()
    compiled = compiled_request(int4.model, plain)
    race.note(f"Compiling took {time.perf_counter() - start:.0f} s, with an empty cache.")

    (unfused,) = models.unfused(models.small_llama(), "int4").values()

    def turn(contender, request):
        return lambda: contender.model.generate(**request).shape[1] - 1

    turns = {"compiled": turn(int4, compiled), "default": turn(int4, plain)}
    seconds = race.run("compiled", turns | {"not fused": turn(unfused, plain)}, rounds=5)
    models.show_speed(race, "decoding, tokens/s", seconds)
