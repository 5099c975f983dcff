"""Tokens become text, and stop strings cut it, however it is split. Draws follow the settings."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from qbackends.decode.chooser import Chooser, Sampling
from qbackends.serve.text import Detokenizer, Stopper


def streamed(tokenizer, tokens, before=()):
    text = Detokenizer(tokenizer, before)
    return "".join(map(text.add, tokens)) + text.rest()


def test_any_bytes_give_the_text_of_decoding_them_at_once(tokenizer):
    pieces = st.integers(0, 255).map(lambda token: [token]) | st.text().map(tokenizer.encode)

    @given(st.lists(pieces))
    def check(found):
        tokens = [token for piece in found for token in piece]
        assert streamed(tokenizer, tokens) == tokenizer.decode(tokens)

    check()


def test_a_word_keeps_its_leading_space_unless_it_starts_a_message():
    words = ["▁a", "▁b", "c", "▁", "<0xC3>", "<0xA9>"]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "c"))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    assert streamed(tokenizer, [1, 2], before=[0]) == " bc"

    @given(st.lists(st.sampled_from([[0], [1], [2], [3], [4, 5]])))
    def check(found):
        tokens = [token for piece in found for token in piece]
        assert streamed(tokenizer, tokens) == tokenizer.decode(tokens)

    check()


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4)))
def test_the_text_ends_before_the_first_stop_string_to_be_completed(pieces, stops):
    whole, stopper = "".join(pieces), Stopper(stops)
    found = "".join(map(stopper.add, pieces)) + stopper.add("", is_last=True)
    for end in range(len(whole) + 1):
        if lengths := [len(stop) for stop in stops if whole[:end].endswith(stop)]:
            assert (found, stopper.has_stopped) == (whole[: end - max(lengths)], True)
            return
    assert (found, stopper.has_stopped) == (whole, False)


def test_draws_have_the_distribution_of_transformers_processors():
    scores = torch.randn(1, 30)
    chooser = Chooser(Sampling(temperature=0.7, top_k=10, top_p=0.9, min_p=0.1, seed=3), 0)
    processors = [
        transformers.TemperatureLogitsWarper(0.7),
        transformers.TopKLogitsWarper(10),
        transformers.TopPLogitsWarper(0.9),
        transformers.MinPLogitsWarper(0.1),
    ]
    expected = transformers.LogitsProcessorList(processors)(None, scores).softmax(1)[0].tolist()
    sequences = [np.zeros(length, dtype=np.int64) for length in range(4000)]
    tokens = [chooser.choose(scores[0].numpy().copy(), sequence) for sequence in sequences]
    counts = Counter(tokens)
    assert [counts[token] / 4000 for token in range(30)] == pytest.approx(expected, abs=0.025)
    assert all(expected[token] for token in counts)
    as_processor = [int(chooser(torch.tensor(s)[None], scores).argmax()) for s in sequences[:50]]
    assert as_processor == tokens[:50]
