"""SmolLM2-135M-Instruct in every scheme and library that runs it on a CPU."""

import time

import pytest
import torch

import qbackends
from qbackends.cli.generate import compiled_request

from . import models


@pytest.fixture(scope="module")
def contenders(tmp_path_factory):
    found = models.small_contenders(tmp_path_factory.mktemp("small"))
    found |= models.without_decoder(found["float32"].model, "int4")
    half = models.smollm("135M", torch.bfloat16)
    for name, backend in (("qbackends int4, bf16", None), ("torch int4, bf16", "aten")):
        model = qbackends.apply(models.twin(half), "int4", backend=backend)
        found[name] = models.Transformers(model)
    return found


def test_speed(race, contenders):
    assert list(models.chat(race, "", contenders, 1, 128, 16, rounds=3))
    race.show("weights, MB", {name: c.weight_bytes() / 1e6 for name, c in contenders.items()})


def test_compiled(race, contenders, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model = contenders["qbackends int4"].model
    plain = models.request(torch.tensor([[1000]]), 48)
    start = time.perf_counter()
    compiled = compiled_request(model, plain)
    race.note(f"Compiling took {time.perf_counter() - start:.0f} s, with an empty cache.")

    def turn(model, request):
        return lambda: model.generate(**request).shape[1] - 1

    turns = {"default": turn(model, plain), "compiled": turn(model, compiled)}
    turns["no decoder"] = turn(contenders["qbackends int4, no decoder"].model, plain)
    models.show_speed(race, "decoding, tokens/s", race.run("compiled", turns, rounds=5))
