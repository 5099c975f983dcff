"""The loop of ``generate`` for greedy search and sampling, with little Python between the steps."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import UsageError
from ..integrations import decoding as hf
from .chooser import Chooser
from .families import Family
from .forward import check_options, checked_input, read_batch
from .guard import Declined
from .interface import KeyValues, Run
from .sampling import Sampler
from .session import Session, embed


class Cancellable:
    """A streamer that can end its call in the middle of a prompt, which a criterion cannot.

    Once ``cancelled`` is set, our loop raises ``Cancelled`` after the step that is under way.
    """

    cancelled: threading.Event


class Loop:
    """One call of transformers' ``_sample``. It declines, with nothing changed, or it runs."""

    def __init__(self, session: Session, model: Any, family: Family, call: hf.SampleCall) -> None:
        self.session, self.config, self.family, self.call = session, model.config, family, call
        self.body = getattr(model, family.body)
        settings, options = call.settings, dict(call.arguments)
        self.given = hf.pop_cache(options)
        self.cache = session.open(self.given)
        if session.head_obstacle is not None:
            raise Declined(session.head_obstacle)
        if settings.return_dict_in_generate and (settings.output_scores or settings.output_logits):
            raise Declined("it asks for scores or logits")
        mask, positions = options.pop("attention_mask", None), options.pop("position_ids", None)
        if isinstance(options.get("logits_to_keep"), int):
            del options["logits_to_keep"]
        check_options(model.config, {"return_dict": True, **options})
        match list(call.processors):
            case [Chooser() as chooser]:
                self.sampler: Sampler = chooser
            case processors:
                self.sampler = Sampler(processors, settings.do_sample)
        self._read_criteria(call.criteria)

        (rows, length), cached = call.ids.shape, self.cache.length
        if cached and hf.mask_length(settings, mask) != length:
            raise Declined("its input_ids do not start with the tokens in its cache")
        limit = getattr(model.config, family.restarts_at or "", None)
        if limit is not None and max(length - 1, cached) <= limit < self.longest:
            raise Declined(f"it may cross config.{family.restarts_at}")
        if limit is not None and cached <= limit < length and cached:
            raise Declined(f"it crosses config.{family.restarts_at}")
        if positions is None and mask is not None:
            positions = mask.long().cumsum(-1) - 1
        positions = None if positions is None else positions[..., cached:]
        self.batch = read_batch(self.cache, rows, length - cached, mask, positions)
        if max(self.batch.pads) >= length:
            raise Declined("one of its rows is all padding")
        x = embed(self.body, family, call.ids[:, cached:])
        self.prompt = checked_input(session, x, rows, length - cached)

    def _read_criteria(self, criteria: Sequence[Any]) -> None:
        """The usual two are tested here. Any other is called, as transformers calls it."""
        self.longest, self.ends, self.others = float("inf"), set[int](), []
        self.pads_finished = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        for criterion in criteria:
            kind = f"{type(criterion).__module__}.{type(criterion).__name__}"
            kind = kind.removeprefix("transformers.generation.stopping_criteria.")
            if kind == "EosTokenCriteria":
                self.ends.update(criterion.eos_token_id.flatten().tolist())
                continue
            if kind == "MaxLengthCriteria":
                self.longest = min(self.longest, criterion.max_length)
                # Past the model's own limit it also logs a reminder.
                if criterion.max_length <= (criterion.max_position_embeddings or float("inf")):
                    continue
            self.others.append(criterion)

    def run(self) -> Any:
        try:
            return self._generate()
        finally:
            self.session.engine.decoding.discard(id(self))

    def _generate(self) -> Any:
        call, session, pads = self.call, self.session, self.batch.pads
        rows, length = call.ids.shape
        ids = call.ids.cpu().numpy().astype(np.int64)
        is_finished = np.zeros(rows, dtype=bool)
        filler = hf.pad_token(call.settings) if self.pads_finished else None
        runs = self.batch.runs(session, self.cache, self.prompt, False)
        columns = self.prompt.shape[1]
        cancelled = call.streamer.cancelled if isinstance(call.streamer, Cancellable) else None
        del self.prompt, self.batch
        while True:
            results = session.advance(self.cache, runs, pads, columns, True, cancelled)
            if length == ids.shape[1]:
                ids = np.pad(ids, ((0, 0), (0, length + 64)))
            for row, draw in enumerate(self.sampler.draws(rows)):
                if is_finished[row] and filler is not None:
                    token = filler
                else:
                    scores = self._scores(results[row][-1]).numpy()[0]
                    token = self.sampler.choose(scores, ids[row, :length], draw)
                ids[row, length] = token
                is_finished[row] |= token in self.ends or length + 1 >= self.longest
            length += 1
            if self.others:
                sequences = torch.tensor(ids[:, :length], device=call.ids.device)
                for criterion in self.others:
                    is_finished |= torch.as_tensor(criterion(sequences, None)).cpu().numpy() != 0
                ids[:, :length] = sequences.cpu().numpy()  # a criterion may edit them
            tokens = torch.tensor(ids[:, length - 1 : length], device=call.ids.device)
            if call.streamer is not None:
                call.streamer.put(tokens[:, 0].to("cpu", copy=True))
            if is_finished.all():
                break
            session.engine.decoding.add(id(self))
            runs, columns = self._next_runs(runs, tokens), 1
        if call.streamer is not None:
            call.streamer.end()
        sequences = torch.tensor(ids[:, :length], device=call.ids.device)
        wants_all = call.settings.return_dict_in_generate
        return hf.generate_output(sequences, self.given) if wants_all else sequences

    def _next_runs(self, runs: Sequence[Run], tokens: Tensor) -> list[Run]:
        x = embed(self.body, self.family, tokens).float().contiguous()
        counts, rotary = [run.x.shape[0] for run in runs], runs[0].rotary
        if self.session.rotary.depends_on_length:
            last = max(run.position + count for run, count in zip(runs, counts, strict=True))
            rotary = self.session.rotary.at(last + 1)
        return [
            Run(x[row], past, run.cached + count, run.position + count, rotary, 1, run.keeps_past)
            for row, (run, count, past) in enumerate(zip(runs, counts, self._pasts(), strict=True))
        ]

    def _pasts(self) -> Sequence[KeyValues | None]:
        """The cache as it is now, which a streamer or a criterion may have read or edited."""
        view = self.cache.view
        if self.cache.is_as_written():
            return view.pasts
        try:
            self.cache = self.session.open(self.given)
            if self.cache.length != view.length:
                raise Declined("its length has changed")
            return self.cache.read(view.pads)
        except Declined as reason:
            raise UsageError(
                f"The cache was edited during generate, and {reason}. To run transformers' own "
                "loop, which allows that, pass return_dict_in_generate=True, output_scores=True."
            ) from None

    def _scores(self, logits: Tensor) -> Tensor:
        """What the model's own ``forward`` does after its head."""
        family, config = self.family, self.config
        logits = logits.to(self.session.engine.decoder.spec.dtype)
        if family.caps_logits and (cap := config.final_logit_softcapping) is not None:
            logits = torch.tanh(logits / cap) * cap
        if family.has_multipliers:
            logits = logits / config.logits_scaling
        return logits.to("cpu", torch.float32)
