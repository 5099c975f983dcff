"""A 1.2B Llama shape with random weights, against float32 and llama.cpp."""

import pytest

from . import llamacpp, models


@pytest.fixture(scope="module")
def contenders(request, tmp_path_factory):
    model = models.large_llama(request.config.getoption("blocks"))
    return {
        **models.ours(model, "int4", "int8"),
        **llamacpp.contenders(model, tmp_path_factory.mktemp("large")),
        "float32": models.Transformers(model),
        models.FREE: models.free(model),
    }


def test_prompt(race, contenders):
    seconds = race.run("a 256-token prompt", models.turns(contenders, 256, 1), rounds=3, warm_up=0)
    models.show_speed(race, "prompt, tokens/s", seconds)
    race.against("prompt", "qbackends int4", "float32", 2.3)
    race.against("prompt", "qbackends int4", "llama.cpp Q4_0", 1.8, llamacpp.EXCUSE)
    race.against("prompt", "qbackends int8", "llama.cpp Q8_0", 1.3, llamacpp.EXCUSE)


def test_decoding(race, contenders):
    seconds = race.run("decoding", models.turns(contenders, 1, 24, fewer=["float32"]), rounds=15)
    models.show_speed(race, "decoding, tokens/s", seconds)
    models.show_setup(race, contenders)
    race.against("decoding", "qbackends int4", "float32", 6)
    race.against("decoding", "qbackends int4", "llama.cpp Q4_0", 1, llamacpp.EXCUSE)
    race.against("decoding", "qbackends int8", "llama.cpp Q8_0", 1, llamacpp.EXCUSE)
