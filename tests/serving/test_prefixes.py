"""A prompt that starts like an earlier one reuses its cache, and gets the same answer."""

import gc

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from api import chat, complete, said, served, user
from helpers import own_code
from qbackends.decode.chooser import Sampling
from qbackends.serve.prefixes import ENTRIES
from qbackends.serve.responder import Answer, Options, Responder
from qbackends_cpu.pages import Page


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def answer(responder, prompt):
    """The answer, and each token's log probability, which shows a difference of one bit."""
    found, odds = Answer(responder, prompt, Options(Sampling(seed=0), 3, logprobs=0)), []
    found.run(lambda text, logprob: odds.append(logprob and logprob.chosen.value))
    return found, odds


def test_a_next_turn_reads_only_what_is_new(chat_model, chatty, twin):
    (letter,) = chatty.encode("z")
    with served(model := chat_model(), chatty) as server:
        history = user("A long story. " * 110)
        first = chat(server.client, history, logit_bias={letter: 100})
        assert cached(first) == 0 < 1500 < first.usage.prompt_tokens
        chat(server.client, "Someone else's question")
        history += [{"role": "assistant", "content": said(first)}, *user("And then?")]
        second = chat(server.client, history)
        assert cached(second) == first.usage.total_tokens - 1
        assert said(second) == twin(model, history)
        again = chat(server.client, history)
        assert (cached(again), said(again)) == (again.usage.prompt_tokens - 1, said(second))


@pytest.mark.parametrize("changes", [{}, {"family": "mistral", "sliding_window": 20}])
def test_no_earlier_prompt_changes_a_bit_of_an_answer(changes, chat_model, chatty):
    model = chat_model(**changes)
    warm, cold = Responder(model, chatty, cache_bytes=2**20), Responder(model, chatty)
    story, reused = chatty.encode("Once upon a time. " * 20), []
    lengths = st.integers(1, 300) | st.sampled_from([127, 128, 129, 256])

    @example(300, [])
    @example(256, [1])
    @given(lengths, st.lists(st.integers(0, 3), max_size=3))
    def check(length, tail):
        (found, odds), (expected, right) = (answer(r, story[:length] + tail) for r in (warm, cold))
        assert (found.tokens, odds) == (expected.tokens, right)
        reused.append(found.cached)

    check()
    assert max(reused) > 200


def test_the_caches_stay_within_their_budget(chat_model, chatty):
    def held():
        gc.collect()
        return sum(found.bytes.nbytes for found in gc.get_objects() if type(found) is Page)

    model, before = chat_model(head_dim=24), held()
    small = Responder(model, chatty, cache_bytes=500_000)
    for first in range(12):
        answer(small, [first] * 200)
    assert 300_000 < held() - before == sum(e.nbytes for e in small.prefixes.entries) <= 500_000
    assert answer(small, [11] * 200)[0].cached == 199
    assert answer(small, [0] * 200)[0].cached == 0
    answer(small, [12] * 1500)  # this alone is over the budget, so it must push no other out
    assert answer(small, [0] * 200)[0].cached == 199
    large = Responder(model, chatty, cache_bytes=2**30)
    answer(large, [200] * 50)
    for first in range(ENTRIES + 2):
        answer(large, [first])
    assert len(large.prefixes.entries) == ENTRIES
    assert answer(large, [200] * 50)[0].cached == 49  # short answers push out their like


def test_a_models_own_code_reuses_nothing(chat_model, chatty):
    with served(own_code(chat_model()), chatty) as server:
        assert [cached(complete(server.client, "Once upon")) for _ in range(2)] == [0, 0]
