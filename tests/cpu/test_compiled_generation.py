"""What ``qbackends generate --compile`` asks of transformers."""

import pytest
import torch

import qbackends
from helpers import tiny, token_ids
from qbackends.cli.generate import compiled_request


@pytest.mark.slow
def test_it_compiles_once_beforehand_and_gives_the_same_tokens():
    torch.compiler.reset()
    model = qbackends.apply(tiny(num_hidden_layers=1), "int4")
    plain = {"input_ids": token_ids(1), "max_new_tokens": 8, "do_sample": False}
    compiled = compiled_request(model, plain)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(model.generate(**compiled), model.generate(**plain))
