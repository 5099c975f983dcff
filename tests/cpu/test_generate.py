"""``qbackends generate``: a weights file as the model, and what --compile asks of transformers."""

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from typer.testing import CliRunner

import qbackends
from helpers import tiny, token_ids
from qbackends.cli import app
from qbackends.cli.generate import compiled_request


def test_a_weights_file_finds_the_tokenizer_beside_it(tmp_path):
    tiny().save_pretrained(tmp_path)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(96)}, unk_token="w0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    answers = [
        CliRunner().invoke(app, ["generate", str(path), "w5", "--max-new-tokens", "4"])
        for path in (tmp_path, tmp_path / "model.safetensors")
    ]
    assert [answer.exception for answer in answers] == [None, None]
    assert answers[0].stdout.split()[:4] == answers[1].stdout.split()[:4] != []


@pytest.mark.slow
def test_it_compiles_once_beforehand_and_gives_the_same_tokens():
    torch.compiler.reset()
    model = qbackends.apply(tiny(num_hidden_layers=1), "int4")
    plain = {"input_ids": token_ids(1), "max_new_tokens": 8, "do_sample": False}
    compiled = compiled_request(model, plain)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(model.generate(**compiled), model.generate(**plain))
