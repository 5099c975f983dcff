"""transformers' usual logits processors and its draw, for one row at a time, in numpy.

They keep the same tokens with the same probabilities. But each works only on what the ones before
it have left, where transformers' pass over, or sort, the whole vocabulary every time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, isfinite
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import InputError
from .guard import Declined, is_original

Scores = NDArray[np.float32]
Ids = NDArray[np.int64]
Edit = Callable[[Scores, Ids], None]
"""Changes the scores of the whole vocabulary in place, given the sequence so far."""
Filter = Callable[[Scores], Ids | None]
"""Gives the indices of the scores that stay, or None for all."""


def penalize(penalty: float, skipped: int, scores: Scores, sequence: Ids) -> None:
    seen = sequence[skipped:]
    seen = seen[seen < len(scores)]
    found = scores[seen]
    scores[seen] = np.where(found < 0, found * penalty, found / penalty)


def _forbid(tokens: Ids, until: int, scores: Scores, sequence: Ids) -> None:
    if len(sequence) < until:
        scores[tokens[tokens < len(scores)]] = -inf


def apply_temperature(temperature: float, scores: Scores, sequence: Ids) -> None:
    scores /= temperature


def apply_top_k(count: int, scores: Scores) -> Ids | None:
    if count >= len(scores):
        return None
    return np.flatnonzero(scores >= np.partition(scores, -count)[-count])


def apply_min_p(share: float, scores: Scores) -> Ids:
    return np.flatnonzero(np.exp(scores - scores.max()) >= share)


def apply_top_p(mass: float, scores: Scores) -> Ids:
    weights = scores - scores.max()
    total = float(np.exp(weights, out=weights).sum())
    # All the weights under this add up to less than can be spared, so they need no sorting.
    large = np.flatnonzero(weights >= min((1 - mass) * total / len(weights), 1))
    candidates = weights[large]
    ascending = np.sort(candidates)
    sums = ascending.cumsum(dtype=np.float64)
    cut = min(int(sums.searchsorted(sums[-1] - mass * total, "right")), len(large) - 1)
    stays = candidates >= ascending[cut]
    # Of equal weights, a sort in ascending order removes the first.
    tied = np.flatnonzero(candidates == ascending[cut])
    stays[tied[: cut - ascending.searchsorted(ascending[cut])]] = False
    return large.compress(stays)


class Sampler:
    """Chooses the tokens of one call of ``generate``, or declines its processors."""

    def __init__(self, processors: Sequence[Any], do_sample: bool) -> None:
        self.edits: list[Edit] = []
        self.filters: list[Filter] = []
        for processor in processors:
            kind = type(processor)
            is_known = kind.__module__.startswith("transformers.") and is_original(kind.__call__)
            if is_known and not self.filters and (edit := _edit(processor)):
                self.edits.append(edit)
            elif is_known and do_sample and (found := _filter(processor)):
                self.filters.append(found)
            else:
                raise Declined(f"it has the logits processor {kind.__name__}")
        self.do_sample = do_sample

    def draws(self, rows: int) -> list[float]:
        """One random number for each row, from torch's generator, so that its seed applies."""
        return torch.rand(rows, dtype=torch.float64).tolist() if self.do_sample else [0.0] * rows

    def weights(self, scores: Scores, sequence: Ids) -> tuple[Ids | None, Scores]:
        """The tokens that may be drawn (None for all), and their unnormalized probabilities."""
        for edit in self.edits:
            edit(scores, sequence)
        if not isfinite(scores.max()):
            raise InputError(
                "Cannot sample: the scores hold NaN or inf, or every token is ruled out. Look for "
                "such values in the weights and inputs, or for a temperature that is nearly 0."
            )
        ids = None
        for keep in self.filters:
            if (kept := keep(scores)) is not None:
                ids, scores = kept if ids is None else ids[kept], scores[kept]
        return ids, np.exp(scores - scores.max())

    def choose(self, scores: Scores, sequence: Ids, draw: float) -> int:
        """The next token. ``scores`` is overwritten."""
        if not self.do_sample:
            for edit in self.edits:
                edit(scores, sequence)
            return int(scores.argmax())
        with np.errstate(all="ignore"):
            ids, weights = self.weights(scores, sequence)
        totals = weights.cumsum(dtype=np.float64)
        index = int(totals.searchsorted(draw * totals[-1], "right"))
        return index if ids is None else int(ids[index])


def _edit(processor: Any) -> Edit | None:
    match type(processor).__name__:
        case "RepetitionPenaltyLogitsProcessor":
            skipped = getattr(processor, "prompt_ignore_length", None)
            if not isinstance(skipped, torch.Tensor):
                return partial(penalize, processor.penalty, skipped or 0)
        case "TemperatureLogitsWarper":
            return partial(apply_temperature, processor.temperature)
        case "MinLengthLogitsProcessor":
            return partial(_forbid, processor.eos_token_id.numpy().ravel(), processor.min_length)
        case "MinNewTokensLengthLogitsProcessor":
            until = processor.prompt_length_to_skip + processor.min_new_tokens
            return partial(_forbid, processor.eos_token_id.numpy().ravel(), until)
    return None


def _filter(processor: Any) -> Filter | None:
    if getattr(processor, "filter_value", -inf) != -inf:
        return None
    match type(processor).__name__, getattr(processor, "min_tokens_to_keep", 1):
        case "TopKLogitsWarper", _:
            return partial(apply_top_k, processor.top_k)
        case "TopPLogitsWarper", 1:
            return partial(apply_top_p, processor.top_p)
        case "MinPLogitsWarper", 1:
            return partial(apply_min_p, processor.min_p)
    return None
