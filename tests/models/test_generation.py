"""Each way of decoding, on each backend, against a float model that holds the same weights.

The twin scores the finished sequences in one pass, with no cache, padding or batch. Comparing
scores, not tokens, means that a near tie cannot fail a test, and a wrong score cannot hide.
"""

import copy
from dataclasses import dataclass

import pytest
import torch

from helpers import dequantized_twin, distance, logits, tiny, token_ids
from subjects import EVERY_BACKEND, quantize

NEW = 6
EXACT, ROUNDED = 1e-3, 0.06
"""Bounds on a step's relative error. ROUNDED is for inputs with 8 bits: int8 and bfloat16."""


@dataclass
class Pair:
    model: torch.nn.Module
    twin: torch.nn.Module
    bound: float

    def generate(self, ids, **options):
        return self.model.generate(
            ids,
            attention_mask=(ids != 0).long(),
            max_new_tokens=NEW,
            suppress_tokens=[0],
            return_dict_in_generate=True,
            output_logits=True,
            **options,
        )

    def expected(self, sequences):
        """The twin's logits for each new token: [sequence, NEW, vocabulary]."""
        rows = [row[row != 0][None, :-1] for row in sequences]
        return torch.cat([logits(self.twin, row)[:, -NEW:] for row in rows])

    def check(self, output):
        """The logits of every step, having compared each with the twin's."""
        steps, expected = torch.stack(output.logits, 1), self.expected(output.sequences)
        assert steps.shape == expected.shape
        assert max(map(distance, steps.flatten(0, 1), expected.flatten(0, 1))) < self.bound
        return steps

    def check_greedy(self, output):
        assert torch.equal(self.check(output)[..., 1:].argmax(-1) + 1, output.sequences[:, -NEW:])


@pytest.fixture(params=EVERY_BACKEND)
def pair(request, monkeypatch):
    original = tiny()
    model = quantize(copy.deepcopy(original), request.param, monkeypatch)
    rounds = model.lm_head.kernel.activation_bits == 8 or model.dtype == torch.bfloat16
    return Pair(model, dequantized_twin(original, model), ROUNDED if rounds else EXACT)


def test_a_padded_batch(pair):
    ids = token_ids(3, 9)
    ids[0, :8] = ids[2, :3] = 0
    pair.check_greedy(pair.generate(ids))


def test_beams(pair):
    options = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0}
    output = pair.generate(token_ids(), output_scores=True, **options)
    assert len(output.sequences.unique(dim=0)) == 6
    chances = pair.expected(output.sequences).log_softmax(-1)
    scores = chances.gather(2, output.sequences[:, -NEW:, None]).sum((1, 2))
    assert (output.sequences_scores - scores).abs().max() < pair.bound * NEW / 2


def test_sampling(pair):
    def sample():
        torch.manual_seed(3)
        return pair.generate(token_ids(1), do_sample=True, top_k=5, num_return_sequences=4)

    output = sample()
    steps, drawn = pair.check(output), output.sequences[:, -NEW:, None]
    ranks = (steps[..., 1:] > steps.gather(2, drawn)).sum(-1)
    assert 0 < ranks.max() < 5
    assert torch.equal(sample().sequences, output.sequences)


def test_a_static_cache(pair):
    for ids in (token_ids(2, 9), token_ids(1, 4)):
        pair.check_greedy(pair.generate(ids, cache_implementation="static"))


@pytest.mark.parametrize("agrees", [True, False], ids=["good drafts", "bad drafts"])
def test_assisted_decoding(pair, agrees):
    assistant = copy.deepcopy(pair.model)
    if not agrees:
        del assistant.model.layers[1]
        assistant.config.num_hidden_layers = 1
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    lengths = []
    pair.model.lm_head.register_forward_hook(lambda _, x, y: lengths.append(y.shape[1]))
    pair.check_greedy(pair.generate(token_ids(1), assistant_model=assistant))
    assert max(lengths) == 4
    assert (len(lengths) == 2) == agrees


@pytest.mark.parametrize(("bound", "factor"), [(EXACT, 1.02), (ROUNDED, 2.0)])
def test_the_comparison_sees_one_wrong_layer(bound, factor):
    pair = Pair(tiny(), tiny(), bound)
    pair.check(pair.generate(token_ids()))
    pair.model.model.layers[1].self_attn.k_proj.weight.data *= factor
    with pytest.raises(AssertionError):
        pair.check(pair.generate(token_ids()))
