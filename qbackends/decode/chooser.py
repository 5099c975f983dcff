"""One request's sampling, with random numbers of its own, so that its seed holds among others."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from math import inf, isfinite
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from . import sampling
from .sampling import Ids, Sampler, Scores

COLDEST = 1e-5
"""A lower temperature counts as 0, because dividing by it could overflow."""


@dataclass(frozen=True)
class Sampling:
    """How to choose each token. The defaults draw from the model's own distribution."""

    temperature: float = 1
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None


class Odds(NamedTuple):
    """Log probabilities before any setting is applied: the chosen token's, and the largest."""

    chosen: float
    best: list[tuple[int, float]]


class Chooser(Sampler):
    """A logits processor for greedy search, which rules out all but the token that it draws.

    Our loop asks it for the token directly. The answer starts at ``start`` in the sequence. If
    ``best`` is a number, ``odds`` describes the latest token and that many of the likeliest.
    """

    def __init__(self, settings: Sampling, start: int, best: int | None = None) -> None:
        super().__init__([], settings.temperature >= COLDEST)
        self.start, self.best = start, best
        self.seed = secrets.randbits(64) if settings.seed is None else settings.seed % 2**64
        self.odds: Odds | None = None
        if bias := settings.logit_bias:
            self.edits.append(partial(_add, np.array([*bias]), np.array([*bias.values()])))
        if settings.repetition_penalty != 1:
            self.edits.append(partial(sampling.penalize, settings.repetition_penalty, 0))
        if any(penalties := (settings.presence_penalty, settings.frequency_penalty)):
            self.edits.append(partial(_penalize_answer, *penalties, start))
        if self.do_sample:
            self.edits.append(partial(sampling.apply_temperature, settings.temperature))
        if settings.top_k > 0:
            self.filters.append(partial(sampling.apply_top_k, settings.top_k))
        if settings.top_p < 1:
            self.filters.append(partial(sampling.apply_top_p, settings.top_p))
        if settings.min_p > 0:
            self.filters.append(partial(sampling.apply_min_p, settings.min_p))

    def draws(self, rows: int) -> list[float]:
        return [0.0] * rows

    def choose(self, scores: Scores, sequence: Ids, draw: float = 0) -> int:
        logprobs = None if self.best is None else torch.from_numpy(scores).log_softmax(0)
        if self.do_sample:
            draw = np.random.default_rng([self.seed, len(sequence) - self.start]).random()
        token = super().choose(scores, sequence, draw)
        if not isfinite(scores[token]):
            raise InputError("The model's scores hold NaN or inf. Try it in float32.")
        if logprobs is not None:
            values, ids = logprobs.topk(min(self.best or 0, len(logprobs)))
            best = list(zip(ids.tolist(), values.tolist(), strict=True))
            self.odds = Odds(float(logprobs[token]), best)
        return token

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        (sequence,) = input_ids.cpu().numpy()
        token = self.choose(scores[0].to("cpu", torch.float32, copy=True).numpy(), sequence)
        only = torch.full_like(scores, -inf)
        only[0, token] = 0
        return only


def _add(tokens: Ids, amounts: Scores, scores: Scores, sequence: Ids) -> None:
    scores[tokens] += amounts


def _penalize_answer(
    presence: float, frequency: float, start: int, scores: Scores, sequence: Ids
) -> None:
    tokens, counts = np.unique(sequence[start:], return_counts=True)
    scores[tokens] -= presence + frequency * counts
