"""How far each quantized SmolLM2 lies from float32, through its own kernels."""

import math

import pytest
import torch
import transformers

from . import models

WINDOWS, LENGTH = 16, 512


@pytest.fixture
def windows(request):
    path = request.config.getoption("text")
    if not path.is_file():
        pytest.skip(f"{path} does not exist: pass WikiText-2's raw test split as --text")
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.SMALL)
    text = path.read_text(encoding="utf-8")[: 10 * WINDOWS * LENGTH]
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    return ids[: WINDOWS * LENGTH].view(WINDOWS, 1, LENGTH)


def test_quality(race, windows, tmp_path):
    contenders = models.small_contenders(tmp_path)
    reference = contenders.pop("float32")
    kl = dict.fromkeys([*contenders, "float32"], 0.0)
    surprise = dict(kl)

    @torch.no_grad()
    def score():
        for ids in windows:
            exact = reference.logits(ids)[:-1].log_softmax(1)
            chances = exact.exp()
            surprise["float32"] -= exact.gather(1, ids[0, 1:, None]).mean().item() / WINDOWS
            for name, contender in contenders.items():
                scores = contender.logits(ids)[:-1].log_softmax(1)
                surprise[name] -= scores.gather(1, ids[0, 1:, None]).mean().item() / WINDOWS
                kl[name] -= scores.sub_(exact).mul_(chances).sum(1).mean().item() / WINDOWS

    race.benchmark.pedantic(score, rounds=1)
    race.record["title"] = "quality"
    race.show("KL, nats a token", kl)
    race.show("perplexity", {name: math.exp(value) for name, value in surprise.items()})
    race.target("KL of qbackends int8", kl["qbackends int8"], most=0.005)
