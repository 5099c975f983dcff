"""SmolLM2-135M-Instruct, where transformers' own work is most of the time."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import qbackends

from . import models

CALLERS = 8


@pytest.fixture(scope="module")
def contenders(tmp_path_factory):
    found = models.small_contenders(tmp_path_factory.mktemp("small"))
    half = models.small_llama(torch.bfloat16)
    for name, backend in (("qbackends int4, bf16", None), ("torch int4, bf16", "aten")):
        model = qbackends.apply(models.twin(half), "int4", backend=backend)
        found[name] = models.Transformers(model)
    return {**found, models.FREE: models.free(found["float32"].model)}


def test_prompt(race, contenders):
    seconds = race.run("a 256-token prompt", models.turns(contenders, 256, 1), rounds=3)
    models.show_speed(race, "prompt, tokens/s", seconds)


def test_decoding(race, contenders):
    turns = models.turns(contenders, 1, 24, fewer=["bitsandbytes"])
    models.show_speed(race, "decoding, tokens/s", race.run("decoding", turns, rounds=5))
    models.show_setup(race, contenders)
    race.against("decoding", "qbackends int4", models.FREE, 0.8)


def test_callers(race, contenders):
    (alone,) = models.turns({"": contenders["qbackends int4"]}, 8, 8).values()
    with ThreadPoolExecutor(CALLERS) as pool:

        def together():
            return sum(call.result() for call in [pool.submit(alone) for _ in range(CALLERS)])

        race.run("callers", {f"{CALLERS} callers together": together, "one": alone}, rounds=3)
    race.against("int4, tokens a second", f"{CALLERS} callers together", "one", 0.9)
