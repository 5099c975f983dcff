import json
import math

import pytest
import torch
from typer.testing import CliRunner

import qbackends
from qbackends import UsageError, evaluate
from qbackends.cli import app

TEXT = " ".join(str(n * n) for n in range(60))


def quantize(model, scheme="int4-g32"):
    return qbackends.apply(model, scheme, backend="reference")


@torch.no_grad()
def test_the_measures_are_the_textbook_ones(tiny, tokens):
    ids, exact, model = tokens(3, 20), tiny(), quantize(tiny())
    result = evaluate(model, ids, exact)
    ours, theirs = model(ids, labels=ids), exact(ids, labels=ids)
    p, q = (torch.distributions.Categorical(logits=o.logits[:, :-1]) for o in (theirs, ours))
    assert result.tokens == 3 * 19
    assert result.perplexity == pytest.approx(math.exp(ours.loss), rel=1e-4)
    assert result.float_perplexity == pytest.approx(math.exp(theirs.loss), rel=1e-4)
    assert result.kl == pytest.approx(float(torch.distributions.kl_divergence(p, q).mean()), 1e-3)
    assert result.agreement == pytest.approx(float((p.mode == q.mode).float().mean()))


def test_a_model_loses_nothing_against_itself(tiny, tokens):
    result = evaluate(tiny(), tokens(2), tiny())
    assert (result.kl, result.agreement, result.layers) == (0, 1, ())


@pytest.mark.parametrize(
    ("family", "worst"),
    [
        ("llama", "model.layers.1.mlp.up_proj"),
        ("gpt2", "transformer.h.2.attn.c_proj"),
        ("mixtral", "model.layers.1.mlp.experts"),
    ],
)
def test_the_layer_that_loses_most_comes_first(tiny, tokens, family, worst):
    model = quantize(tiny(family), lambda name, _: "int2" if name.startswith(worst) else "int8")
    first, second, *_ = evaluate(model, tokens(2), tiny(family)).layers
    assert first.name == worst
    assert first.error > 10 * second.error > 0


def test_models_that_cannot_be_compared_are_refused(tiny, tokens):
    with pytest.raises(UsageError, match="causal"):
        evaluate(tiny("t5"), tokens(2))
    with pytest.raises(UsageError, match="vocabulary"):
        evaluate(tiny(), tokens(2), tiny(vocab_size=300))
    with pytest.raises(UsageError, match="continues no text"):
        evaluate(tiny(), tokens(2), tiny("t5"))
    with pytest.raises(UsageError, match="a Linear, gives no logits"):
        evaluate(tiny(), tokens(2), torch.nn.Linear(2, 2))


def test_the_reference_may_be_a_plain_module_around_the_float_model(tiny, tokens):
    class Wrapper(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner, self.device = inner, inner.device

        def forward(self, **inputs):
            return self.inner(**inputs)

    model, ids = quantize(tiny()), tokens(2)
    assert evaluate(model, ids, Wrapper(tiny())).kl == evaluate(model, ids, tiny()).kl > 0


@pytest.fixture
def run(tmp_path):
    (data := tmp_path / "data.txt").write_text(TEXT)
    return lambda *args: CliRunner().invoke(app, ["eval", "--data", str(data), *map(str, args)])


def test_the_command_scores_a_saved_model(run, folder, tiny, tokenizer, tmp_path):
    model = quantize(tiny())
    qbackends.save(model, tmp_path / "int4")
    tokenizer.save_pretrained(tmp_path / "int4")
    options = ["--backend", "reference", "--length", 64, "--samples", 0, "--layers", 3, "--json"]
    saved = json.loads(run(tmp_path / "int4", "--reference", folder, *options).stdout)
    direct = evaluate(model, TEXT, tiny(), tokenizer=tokenizer, length=64)
    assert saved["kl"] == pytest.approx(direct.kl, rel=1e-3)
    assert saved["tokens"] == len(TEXT) - math.ceil(len(TEXT) / 64)
    assert [layer["name"] for layer in saved["layers"]] == [x.name for x in direct.layers[:3]]
    assert json.loads(run(folder, "--scheme", "int4-g32", *options).stdout) == saved


def test_the_command_prints_a_table(run, folder):
    table = run(folder, "--scheme", "int4").stdout
    assert all(word in table for word in ("perplexity", "KL", "agreement", "model.layers."))
    assert "--scheme" in run(folder).stdout


def test_the_command_takes_the_options_of_generate(run, folder):
    backends = ["--backend", "triton", "--backend", "reference"]
    result = run(folder, "--scheme", "int4", "--head", "float", *backends, "--layers", 99, "--json")
    assert len(json.loads(result.stdout)["layers"]) == 3 * 7
    assert isinstance(run(folder, "--head", "int4").exception, UsageError)


def test_the_command_will_not_score_its_calibration_text(run, folder, tmp_path):
    result = run(folder, "--scheme", "int4", "--calibration", tmp_path / "data.txt")
    assert isinstance(result.exception, UsageError)
