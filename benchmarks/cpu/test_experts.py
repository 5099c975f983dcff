"""One block of 64 experts, of which each token takes 8, against transformers' own in float32."""

import pytest
import torch
import transformers

import qbackends

from . import models

WIDTH, EXPERTS, CHOSEN = 1024, 64, 8


@pytest.fixture(scope="module")
def blocks():
    config = transformers.Qwen3MoeConfig(
        hidden_size=WIDTH,
        moe_intermediate_size=512,
        num_experts=EXPERTS,
        num_experts_per_tok=CHOSEN,
        num_hidden_layers=1,
        vocab_size=16,
    )
    model = transformers.Qwen3MoeForCausalLM(config).eval()
    found = {"qbackends int4": qbackends.apply(models.twin(model), "int4"), "float32": model}
    return {name: each.model.layers[0].mlp for name, each in found.items()}


@pytest.mark.parametrize(("tokens", "calls"), [(1, 32), (16, 4), (256, 1)])
def test_experts(race, blocks, tokens, calls):
    inputs = torch.randn(calls, 1, tokens, WIDTH)  # each is sent to other experts
    contenders = {
        name: lambda block=block: len([block(x) for x in inputs]) for name, block in blocks.items()
    }
    work = f"{tokens} token{'s' * (tokens > 1)}"
    seconds = race.run(f"experts, {work}, ms", contenders, rounds=5)
    race.show(work, {name: value * 1e3 for name, value in seconds.items()})
