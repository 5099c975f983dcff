"""On the decoder, ``generate`` and its cache still do all that they do in transformers."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import qbackends
from decoding import CACHE, fed, generate, new_cache, quantized, steps
from helpers import distance, own_code, token_ids

MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
needs_recording = pytest.mark.skipif(
    not hasattr(transformers.DynamicCache, "activate_past_recording"),
    reason="this transformers cannot crop a sliding window",
)


@pytest.fixture(scope="module", params=["full", "sliding"])
def model(request):
    if request.param == "full":
        return quantized()
    return quantized("qwen2", use_sliding_window=True, **MIXED)


@pytest.fixture(scope="module")
def own(model):
    return own_code(model)


def padded():
    ids = token_ids(3, 9)
    ids[0, :5] = ids[2, :8] = 0
    return ids


class NoRepeats(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.scatter(1, input_ids, -torch.inf)


class StopAtOdd(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **_):
        return (input_ids[:, -1] % 2 == 1) & (input_ids.shape[1] > 11)


def overwrite_last(input_ids, scores):
    input_ids[:, -1] = 7
    return False


SETTINGS = {
    "greedy": {},
    "ends": {"eos_token_id": list(range(40, 70))},
    "least length": {"eos_token_id": list(range(10, 90)), "min_new_tokens": 4},
    "penalty": {"repetition_penalty": 1.7},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "processor": {"logits_processor": [NoRepeats()]},
    "n-grams": {"no_repeat_ngram_size": 1},
    "criterion": {"stopping_criteria": [StopAtOdd()]},
    "criterion and end": {"stopping_criteria": [StopAtOdd()], "eos_token_id": 95},
    "criterion that edits": {"stopping_criteria": [overwrite_last]},
    "tokenizer, as for stop strings": {"tokenizer": object()},
    "beams and a tokenizer": {"num_beams": 2, "tokenizer": object()},
    "chunks": {"prefill_chunk_size": 4},
    "one candidate": {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_padded_batch_gets_the_model_s_own_tokens(model, own, name):
    with steps(model) as seen:
        found = generate(model, padded(), 10, **SETTINGS[name])
    assert seen
    assert torch.equal(found, generate(own, padded(), 10, **SETTINGS[name]))


def test_a_padded_row_has_the_bits_that_it_has_alone(model):
    def logits(ids):
        return torch.stack(
            generate(model, ids, return_dict_in_generate=True, output_logits=True).logits
        )

    together = logits(padded())
    for row, ids in enumerate(padded()):
        assert torch.equal(together[:, row], logits(ids[ids != 0][None])[:, 0])


class Recorder:
    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append(tokens.tolist())

    def end(self):
        self.events.append("end")


def test_a_streamer_gets_the_same_calls(model, own):
    ours, theirs = Recorder(), Recorder()
    generate(model, padded(), streamer=ours, eos_token_id=list(range(40, 70)))
    generate(own, padded(), streamer=theirs, eos_token_id=list(range(40, 70)))
    assert ours.events == theirs.events


@needs_recording
@pytest.mark.parametrize("kind", ["prompt_lookup_num_tokens", "assistant_model"])
def test_drafts_are_checked_on_the_decoder_and_change_no_token(model, kind):
    ids = token_ids(1, 5).repeat(1, 3)
    draft = quantized(scheme="int4") if kind == "assistant_model" else 4
    with steps(model) as seen:
        found = generate(model, ids, 20, **{kind: draft})
    assert any(1 < len(run.x) < 15 for runs in seen for run in runs)
    assert torch.equal(found, generate(model, ids, 20))


def test_embeddings_as_the_prompt(model):
    ids = token_ids()
    with steps(model) as seen:
        x = model.get_input_embeddings()(ids)
        found = model.generate(inputs_embeds=x, max_new_tokens=5, do_sample=False)
    assert len(seen) == 5
    assert torch.equal(found, generate(model, ids, 5)[:, 7:])


DECLINED = {
    "output_hidden_states": {"output_hidden_states": True, "return_dict_in_generate": True},
    "StaticCache": {"cache_implementation": "static"},
    "not on the left": {"attention_mask": torch.tensor([[1, 1, 0, 1, 1, 1, 1]] * 2)},
}


@pytest.mark.parametrize("words", DECLINED)
def test_a_call_that_the_step_cannot_honour_runs_the_model_s_code_and_is_reported(words):
    model = quantized()
    generate(model, token_ids(), **DECLINED[words])  # transformers may leave idle hooks behind
    with steps(model) as seen:
        found = generate(model, token_ids(), **DECLINED[words])
    wanted = generate(own_code(model), token_ids(), **DECLINED[words])
    assert not seen
    assert words in qbackends.report(model).decoding
    if words == "output_hidden_states":
        assert torch.equal(found.hidden_states[-1][1], wanted.hidden_states[-1][1])
        found, wanted = found.sequences, wanted.sequences
    assert torch.equal(found, wanted)
    with steps(model) as seen:
        generate(model, token_ids())
    assert len(seen) == 6


def test_an_id_out_of_range_raises_as_it_always_did(model, own):
    for each in (model, own):
        with pytest.raises(IndexError):
            generate(each, torch.tensor([[3, 96]]))


def same_tensors(ours, theirs, real=slice(None)):
    for mine, other in zip(ours.layers, theirs.layers, strict=True):
        assert mine.get_seq_length() == other.get_seq_length()
        for name in ("keys", "values"):
            found, wanted = getattr(mine, name), getattr(other, name)
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            assert distance(found[real], wanted[real]) < 0.004
        assert type(mine) is type(other)


def test_a_returned_cache_reads_as_the_model_s_own(model, own):
    ours, theirs = (generate(m, padded(), return_dict_in_generate=True) for m in (model, own))
    assert type(ours) is type(theirs)
    assert ours.keys() == theirs.keys()
    assert type(ours[CACHE]) is transformers.DynamicCache
    same_tensors(ours[CACHE], theirs[CACHE], real=1)


def read(cache):
    assert cache.layers[1].keys.ndim == 4
    return cache


@pytest.mark.parametrize(
    "handle", [lambda c: c, read, copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_chat_goes_on_from_its_cache_with_the_same_bits(model, handle, dtype):
    model = copy.deepcopy(model).to(dtype)
    first = generate(model, padded(), return_dict_in_generate=True)
    ids = torch.cat([first.sequences, token_ids(3, 4)], dim=1)
    mask = (ids.cumsum(1) > 0).long()
    options = {"return_dict_in_generate": True, "output_logits": True, "attention_mask": mask}
    with steps(model) as seen:
        found = generate(model, ids, **{CACHE: handle(copy.deepcopy(first[CACHE]))}, **options)
    assert [len(run.x) for run in seen[0]] == [5, 5, 5]
    wanted = generate(model, ids, **options)
    assert torch.equal(torch.stack(found.logits), torch.stack(wanted.logits))
    again = generate(model, ids, **{CACHE: handle(first[CACHE])}, attention_mask=mask)
    assert torch.equal(again, wanted.sequences)


def test_a_cache_moves_between_the_decoder_and_the_model_s_own_code(model, own):
    ids, cache = token_ids(2, 30), new_cache(model)
    turns = zip([own, model, own, model, copy.deepcopy(model)], ids.split(6, dim=1), strict=True)
    found = torch.cat([fed(each, chunk, [5, 1], cache) for each, chunk in turns], dim=1)
    assert distance(found, fed(own, ids, [30])) < 0.004


def test_an_edit_to_the_cache_s_tensors_applies(model, own):
    results = []
    for each in (model, own):
        fed(each, token_ids(), [7], cache := new_cache(each))
        cache.layers[0].values.mul_(3)
        cache.layers[1].keys = cache.layers[1].keys.flip(0)
        results.append(fed(each, token_ids(2, 2), [2], cache))
    assert distance(*results) < 0.004


def test_a_criterion_may_edit_the_cache_but_not_its_length(model, own):
    def answer(each, edit, **options):
        def criterion(input_ids, scores):
            edit(cache)
            return False

        cache = new_cache(each)
        return generate(each, padded(), stopping_criteria=[criterion], **{CACHE: cache}, **options)

    def negate(cache):
        cache.layers[0].values.neg_()

    assert torch.equal(answer(model, negate), answer(own, negate))
    assert not torch.equal(answer(model, negate), answer(model, read))
    with pytest.raises(qbackends.UsageError, match=r"edited during generate.*output_scores=True"):
        answer(model, lambda cache: cache.layers[1].crop(-1))


def test_a_patch_of_a_cache_s_update_is_called(model):
    cache = new_cache(model)
    cache.update = mock.Mock(wraps=cache.update)
    generate(model, token_ids(), 3, **{CACHE: cache})
    assert cache.update.call_count == 3 * len(cache.layers)


def test_beams_in_and_out_of_inference_mode_share_freed_pages(model):
    with torch.inference_mode():
        wanted = generate(model, token_ids(1, 120), 30, num_beams=3)
    assert torch.equal(generate(model, token_ids(1, 120), 30, num_beams=3), wanted)


ACTIONS = st.one_of(
    st.tuples(st.just("feed"), st.integers(1, 9)),
    st.tuples(st.just("crop"), st.integers(-8, 0)),
    st.tuples(st.just("reorder_cache"), st.just(torch.tensor([1, 1]))),
    st.tuples(st.just("batch_select_indices"), st.just(torch.tensor([1, 0]))),
    st.tuples(st.sampled_from(["activate_past_recording", "reset"])),
)


@needs_recording
@given(st.lists(ACTIONS, max_size=6), st.booleans())
def test_any_use_of_a_cache_has_transformers_own_effect(model, own, actions, has_config):
    outcomes = []
    for each in (model, own):
        cache = new_cache(each) if has_config else transformers.DynamicCache()
        try:
            for name, *arguments in [("feed", 4), *actions]:
                if name == "feed":
                    fed(each, token_ids(2, *arguments), arguments, cache)
                else:
                    getattr(cache, name)(*arguments)
            outcomes.append((fed(each, token_ids(2, 1), [1], cache), cache))
        except (RuntimeError, AttributeError) as error:
            outcomes.append((type(error), None))
    (ours, our_cache), (theirs, their_cache) = outcomes
    if their_cache is None:
        assert ours is theirs
    else:
        assert distance(ours, theirs) < 0.004
        same_tensors(our_cache, their_cache)


def test_a_window_lets_go_of_old_pages():
    model = quantized("mistral", sliding_window=20)
    output = generate(model, token_ids(1, 600), 2, return_dict_in_generate=True)
    (past,) = output[CACHE].layers[0].view.pasts
    assert [page is not None for page in past.lists[0]] == [False] * 4 + [True]
