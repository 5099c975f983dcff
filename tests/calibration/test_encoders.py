"""Scoring models that do not continue text, and calibrating those of sentence-transformers."""

import copy
import json

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import qbackends
from qbackends import CalibrationError, UsageError, evaluate
from qbackends.calibration.data import batches, sources
from qbackends.cli import app

TEXTS = [" ".join(str(n * k) for k in range(1 + n % 7)) for n in range(150)]


def rounded(model, scheme="int4-g32", **options):
    return qbackends.apply(copy.deepcopy(model), scheme, backend="reference", **options)


def relative(ours, exact):
    return pytest.approx(float((ours - exact).norm() / exact.norm()), rel=1e-3)


def cosine(ours, exact):
    return pytest.approx(float(torch.cosine_similarity(ours, exact, dim=-1).mean()), abs=1e-5)


@pytest.fixture(scope="module")
def encoder_folder(tiny, tokenizer, tmp_path_factory):
    path = tmp_path_factory.mktemp("encoder")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        hf.BertModel(tiny("bert").config).save_pretrained(path)
    tokenizer.save_pretrained(path)
    (path / "chat_template.jinja").unlink()
    return path


@pytest.fixture(scope="module")
def embedder(encoder_folder):
    from sentence_transformers import SentenceTransformer

    prompt = {"prompts": {"query": "q: "}, "default_prompt_name": "query"}
    model = SentenceTransformer(str(encoder_folder), device="cpu", **prompt)
    model.max_seq_length = 32
    return model.eval()


@torch.no_grad()
def test_an_encoder_is_scored_by_its_hidden_states_without_padding(tiny, tokens):
    exact = tiny("bert").bert
    model, ids = rounded(exact), tokens(3, 20)
    mask = torch.arange(20) < torch.tensor([[20], [9], [14]])
    result = evaluate(model, {"input_ids": ids, "attention_mask": mask}, exact)
    ours, theirs = (m(ids, mask).last_hidden_state[mask] for m in (model, exact))
    assert (result.tokens, result.output) == (43, "last_hidden_state")
    assert (result.output_error, result.cosine) == (relative(ours, theirs), cosine(ours, theirs))
    assert result.perplexity is result.kl is None
    assert len(result.layers) == 3 * 6


@pytest.mark.parametrize("task", ["MaskedLM", "SequenceClassification", "QuestionAnswering"])
@torch.no_grad()
def test_a_head_is_scored_by_its_predictions(tiny, tokens, task):
    exact = getattr(hf, f"BertFor{task}")(tiny("bert").config).eval()
    model, ids = rounded(exact, "int2"), tokens(6, 20)
    result = evaluate(model, ids, exact)
    ours, theirs = (torch.cat(m(ids).to_tuple()) for m in (model, exact))
    p, q = (torch.distributions.Categorical(logits=logits) for logits in (theirs, ours))
    assert result.kl == pytest.approx(float(torch.distributions.kl_divergence(p, q).mean()), 1e-3)
    assert result.agreement == pytest.approx(float((p.mode == q.mode).float().mean()))
    assert (result.output_error, result.cosine) == (relative(ours, theirs), None)


def test_any_module_is_scored_and_loses_nothing_against_itself(tiny, tokens):
    plain, x = torch.nn.Sequential(torch.nn.Linear(64, 8)).requires_grad_(False), torch.randn(9, 64)
    assert evaluate(rounded(plain), x, plain).output_error == relative(rounded(plain)(x), plain(x))
    same = evaluate(tiny("t5"), tokens(2), tiny("t5"))
    assert (same.output, same.output_error, same.kl, same.agreement) == ("logits", 0, 0, 1)


def test_a_wrong_reference_is_refused(tiny, tokens):
    for model, reference in ((tiny("bert"), tiny("bert").bert), (tiny(), tiny("bert"))):
        with pytest.raises(UsageError, match="must be the float model"):
            evaluate(model, tokens(2), reference)
    with pytest.raises(UsageError, match=r"qbackends\.load"):
        evaluate(tiny("bert"), tokens(2), "a/folder")


def test_the_command_scores_an_encoder(encoder_folder, tmp_path):
    (data := tmp_path / "data.txt").write_text("\n".join(TEXTS))

    def run(*options):
        return CliRunner().invoke(app, ["eval", str(encoder_folder), "--data", str(data), *options])

    coarse, fine = (json.loads(run("--scheme", s, "--json").stdout) for s in ("int4", "int8"))
    assert coarse["output_error"] > 5 * fine["output_error"] > 0
    table = run("--scheme", "int4").stdout
    assert "cosine" in table
    assert "perplexity" not in table
    assert "Add --scheme" in str(run().exception)


def test_a_sentence_transformer_is_scored_on_what_encode_returns(embedder):
    model = rounded(embedder)
    ours, theirs = (m.encode(TEXTS[:40], convert_to_tensor=True) for m in (model, embedder))
    result = evaluate(model, TEXTS[:40], embedder, samples=None)
    assert result.output == "sentence_embedding"
    assert (result.output_error, result.cosine) == (relative(ours, theirs), cosine(ours, theirs))


def test_a_sentence_transformer_is_calibrated_on_texts(embedder, tmp_path, same_weights):
    model = rounded(embedder, calibration=TEXTS[::2])
    fitted, plain = (evaluate(m, TEXTS[1::2], embedder) for m in (model, rounded(embedder)))
    assert fitted.output_error < 0.7 * plain.output_error
    (file := tmp_path / "lines.txt").write_text("\n\n".join(TEXTS[::2]))
    assert same_weights(model, rounded(embedder, calibration=file))


@given(st.lists(st.text("ab é\n", max_size=90).filter(str.strip), min_size=1, max_size=5))
def test_no_text_is_lost_or_joined_to_another(embedder, texts):
    found = sources.samples(embedder, texts, None, None, None)
    parts = [embedder.tokenizer.decode(dict(s.items())["input_ids"][0]) for s in found]
    assert all(part.startswith("q: ") for part in parts)
    assert all(any(part[3:] in text for text in texts) for part in parts)
    assert "".join("".join(part[3:] for part in parts).split()) == "".join("".join(texts).split())
    assert sum(batch.tokens for batch in batches.join(found)) == sum(s.tokens for s in found)


def test_a_sentence_transformer_takes_token_ids_and_refuses_bad_data(embedder, tokens):
    assert evaluate(rounded(embedder), tokens(3, 20), embedder).tokens == 60
    with pytest.raises(CalibrationError, match="max_seq_length"):
        evaluate(embedder, TEXTS, embedder, length=64)
    with pytest.raises(CalibrationError, match="no room"):
        evaluate(embedder, TEXTS, embedder, length=3)
    with pytest.raises(CalibrationError, match="empty"):
        rounded(embedder, calibration=["", " "])
    with pytest.raises(CalibrationError, match="needs a causal language model"):
        rounded(embedder, calibration="self")


def test_a_cross_encoder_reads_pairs(encoder_folder):
    from sentence_transformers import CrossEncoder

    exact = CrossEncoder(str(encoder_folder), device="cpu", activation_fn=torch.nn.Identity())
    pairs = list(zip(TEXTS[:30], TEXTS[30:], strict=False))
    model = rounded(exact, calibration=pairs)
    result = evaluate(model, pairs, exact)
    ours, theirs = (m.predict(pairs, convert_to_tensor=True) for m in (model, exact))
    assert (result.output_error, result.cosine, result.kl) == (relative(ours, theirs), None, None)


def test_a_sentence_transformer_with_a_dense_module_reopens(embedder, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    dense = library.sentence_transformer.modules.Dense(64, 32)
    model = library.SentenceTransformer(modules=[*copy.deepcopy(embedder), dense], device="cpu")
    qbackends.apply(model, size="12 bits").save(str(tmp_path))
    reopened = library.SentenceTransformer(str(tmp_path), device="cpu")
    assert (reopened.encode(TEXTS[:4]) == model.encode(TEXTS[:4])).all()
    with pytest.warns(qbackends.QuantWarning, match="the model itself"):
        evaluate(model, TEXTS[:4], model)
