"""Generation: the ways of decoding that give a kernel other shapes than greedy search does."""

import torch

from ..catalog import check
from ..subject import Subject
from ..tiny import models


@check("generation")
def test_padded_batch(subject: Subject) -> None:
    """Each row of a left-padded batch is what its prompt gives alone."""
    for tiny in models(subject):
        ids = tiny.ids(3, 7)
        ids[0, :5] = ids[2, :2] = 0
        with tiny.watched("a padded batch"):
            tiny.judge(ids, tiny.generate(ids))


@check("generation")
def test_beams(subject: Subject) -> None:
    """The score of each beam is the log-probability that the twin gives it."""
    for tiny in models(subject, turn=1):
        ids = tiny.ids(1, 5)
        with tiny.watched("beam search"):
            output = tiny.generate(
                ids, num_beams=3, num_return_sequences=3, length_penalty=0.0, output_scores=True
            )
            tokens, logits = tiny.forced(ids.expand(3, -1), output.sequences)
            scores = logits.log_softmax(-1).gather(-1, tokens.unsqueeze(-1)).sum((1, 2))
            tiny.close(output.sequences_scores, scores, "scores of the beams")


@check("generation")
def test_sampling(subject: Subject) -> None:
    """Sampled tokens come from the twin's distribution."""
    for tiny in models(subject, turn=2):
        ids = tiny.ids(2, 4)
        with tiny.watched("sampling"):
            torch.manual_seed(subject.seed)
            tiny.judge(ids, tiny.generate(ids, do_sample=True, top_k=20), greedy=False)


@check("generation")
def test_static_cache(subject: Subject) -> None:
    """A preallocated cache, which keeps the results of earlier calls."""
    for tiny in models(subject, turn=1):
        ids = tiny.ids(1, 5)
        with tiny.watched("a static cache"):
            tiny.judge(ids, tiny.generate(ids, cache_implementation="static", disable_compile=True))


@check("generation")
def test_assisted(subject: Subject) -> None:
    """Two models take turns, and the main one checks several drafted tokens in a call."""
    for tiny in models(subject):
        ids, assistant = tiny.ids(1, 5), tiny.quantized()
        assistant.generation_config.assistant_confidence_threshold = 0
        with tiny.watched("assisted decoding"):
            tiny.judge(ids, tiny.generate(ids, assistant_model=assistant))
