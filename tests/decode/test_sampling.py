"""Our sampler has the distribution of transformers' processors."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import qbackends
from decoding import generate, quantized, steps
from helpers import token_ids
from qbackends.decode.sampling import Sampler

PROCESSORS = st.tuples(
    st.none() | st.floats(0.5, 2).map(transformers.RepetitionPenaltyLogitsProcessor),
    st.none() | st.floats(0.05, 3).map(transformers.TemperatureLogitsWarper),
    st.none() | st.integers(1, 600).map(transformers.TopKLogitsWarper),
    st.none() | st.floats(0, 0.999).map(transformers.TopPLogitsWarper),
    st.none() | st.floats(0, 1).map(transformers.MinPLogitsWarper),
).map(lambda found: [processor for processor in found if processor is not None])


@given(PROCESSORS, st.integers(0, 999), st.sampled_from([0.3, 3, 20]))
def test_the_probabilities_are_transformers_own(processors, seed, spread):
    generator = torch.Generator().manual_seed(seed)
    scores = spread * torch.randn(1, 500, generator=generator)
    sequence = torch.randint(500, (1, 40), generator=generator)
    wanted = transformers.LogitsProcessorList(processors)(sequence, scores.clone()).softmax(-1)
    ids, weights = Sampler(processors, True).weights(scores[0].numpy(), sequence[0].numpy())
    found = np.zeros(500)
    found[slice(None) if ids is None else ids] = weights / weights.sum()
    assert np.abs(found - wanted[0].numpy()).sum() < 1e-4


def test_top_p_keeps_as_many_of_equal_tokens():
    scores, processor = torch.zeros(1, 10), transformers.TopPLogitsWarper(0.35)
    ids, _ = Sampler([processor], True).weights(scores[0].numpy(), np.array([0]))
    assert len(ids) == processor(None, scores).isfinite().sum() == 4


def test_drawn_tokens_follow_the_model_s_distribution():
    model, ids = quantized(), token_ids(1)
    options = {"do_sample": True, "temperature": 0.5, "top_k": 30, "top_p": 0.9, "min_p": 0.05}
    output = generate(model, ids, 1, return_dict_in_generate=True, output_scores=True, **options)
    expected = 2000 * output.scores[0][0].softmax(-1)
    torch.manual_seed(0)
    counts = generate(model, ids, 1, num_return_sequences=2000, **options)[:, -1].bincount(
        minlength=96
    )
    assert not counts[expected == 0].any()
    chi_squared = ((counts - expected) ** 2 / expected)[expected > 0]
    assert chi_squared.mean() < 2


def test_a_seed_repeats_a_sample():
    model, found = quantized(), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        with steps(model) as seen:
            found.append(generate(model, token_ids(), 20, do_sample=True, top_p=0.9).tolist())
        assert len(seen) == 20
    assert found[0] == found[1] != found[2]
    assert qbackends.report(model).decoding == "the cpu decoder"


def test_nan_is_not_sampled_from():
    model = quantized()
    generate(model, token_ids())
    model.model.norm.weight.data[3] = torch.nan
    with pytest.raises(RuntimeError, match="NaN"):
        generate(model, token_ids(), do_sample=True)


@pytest.mark.parametrize("top_k", [0, 50])
def test_a_temperature_that_overflows_the_scores_is_named(top_k):
    with pytest.raises(RuntimeError, match="temperature"):
        generate(quantized(), token_ids(), do_sample=True, temperature=1e-40, top_k=top_k)
