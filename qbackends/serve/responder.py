"""Answers a prompt's tokens with ``model.generate``, in the caller's thread."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from ..decode.attach import served_spec
from ..decode.chooser import Chooser, Sampling
from ..decode.engine import Cancelled
from ..decode.loop import Cancellable
from ..errors import UsageError
from ..integrations.decoding import cache_argument
from .prefixes import Prefixes
from .prompts import Prompts
from .text import Detokenizer, Stopper

DEFAULT_CONTEXT = 4096
"""For a model that states no limit."""
_PLAIN = {
    **{"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "max_length": None},
    **dict.fromkeys(["temperature", "top_k", "top_p", "min_p", "cache_implementation"]),
    **{"repetition_penalty": 1.0, "return_dict_in_generate": False, "use_cache": True},
    **dict.fromkeys(["penalty_alpha", "prompt_lookup_num_tokens", "stop_strings"]),
}
"""These override a model's generation config, since a ``Chooser`` does the sampling."""


@dataclass(frozen=True)
class Options:
    """What is asked of one answer."""

    sampling: Sampling = field(default_factory=Sampling)
    max_new_tokens: int | None = None
    """The answer also ends when the context is full."""
    stop: Sequence[str] = ()
    logprobs: int | None = None
    """How many of the likeliest tokens to describe beside each chosen one. None describes none."""
    continues: bool = False
    """Whether the answer continues the prompt's text, as opposed to starting a message."""
    markers: Collection[int] = ()
    """The special tokens whose text is wanted. The others are left out."""


class Scored(NamedTuple):
    """A token: its text, its bytes if they are known, and its log probability."""

    text: str
    data: bytes | None
    value: float


class Logprob(NamedTuple):
    chosen: Scored
    best: list[Scored]
    offset: int
    """Where in the answer's text the token's first character is."""


def longest_context(model: Any) -> int | None:
    config = model.config.get_text_config()
    found = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    return next((limit for limit in found if limit and limit > 0), None)


class Responder:
    """A language model with its tokenizer, which keeps up to ``cache_bytes`` of past caches."""

    def __init__(
        self, model: Any, tokenizer: Any, context: int | None = None, cache_bytes: int = 0
    ) -> None:
        if not getattr(model, "can_generate", bool)() or model.main_input_name != "input_ids":
            raise UsageError(
                f"A {type(model).__name__} does not generate text from text. Use a language model."
            )
        config, longest = model.config.get_text_config(), longest_context(model)
        if context and longest and context > longest:
            raise UsageError(f"This model holds {longest} tokens. Lower --context, or drop it.")
        rope = getattr(config, "rope_parameters", None) or {}
        is_long = rope.get("rope_type") == "longrope"
        steady = rope["original_max_position_embeddings"] if is_long else None
        self.model, self.tokenizer = model, tokenizer
        self.context: int = context or steady or longest or DEFAULT_CONTEXT
        self.rotary_changes = steady is not None and self.context > steady
        """Past its original context, LongRoPE rotates all of a sequence's keys in another way."""
        self.prompts = Prompts(tokenizer, self.context - 1)
        self.vocabulary: int = getattr(config, "vocab_size", None) or len(tokenizer)
        ends = model.generation_config.eos_token_id
        self.ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
        stops = model.generation_config.stop_strings or []
        self.stops: list[str] = [stops] if isinstance(stops, str) else list(stops)
        spec = served_spec(model) if cache_bytes and not self.rotary_changes else None
        self.prefixes = None if spec is None else Prefixes(spec, cache_bytes)

    def room(self, prompt: Sequence[int]) -> int:
        """The most tokens that can follow ``prompt``."""
        return self.context - self.start(prompt)

    def start(self, prompt: Sequence[int]) -> int:
        """Where the answer starts in the sequence that ``generate`` extends."""
        return 1 if self.model.config.is_encoder_decoder else len(prompt)

    def keeps_state(self) -> bool:
        """Whether calls leave something on the model, and so must not overlap.

        This tries two prompts, which also readies the model for its first real one.
        """
        states = []
        for text in ("One", "One, two, three"):
            prompt = self.tokenizer.encode(text)[: self.context - 1]
            answer = Answer(self, prompt, Options(Sampling(temperature=0), 2))
            with torch.inference_mode():
                self.model.generate(**answer.request)
            states.append(_state(self.model))
        before, after = states
        is_same = before.keys() == after.keys() and all(before[k] is after[k] for k in before)
        return self.rotary_changes or not is_same


def _state(model: Any) -> dict[tuple[str, str], Any]:
    """The tensors in a model's own modules, apart from their parameters."""
    return {
        (name, key): value
        for name, module in model.named_modules()
        if not type(module).__module__.startswith("qbackends")
        for key, value in chain(vars(module).items(), module.named_buffers(recurse=False))
        if isinstance(value, Tensor)
    }


class Answer(Cancellable):
    """One answer, which is also the streamer of its call of ``generate``.

    Attributes:
        request: the arguments of that call.
        cancelled: any thread may set it, to end the answer.
        finish: why it ended: "stop", "length" or "cancelled".
        cached: how many of the prompt's tokens came from a cache.
        times: when it began, and when each token came.
    """

    def __init__(self, responder: Responder, prompt: list[int], options: Options) -> None:
        self.responder, self.prompt, self.options = responder, prompt, options
        self.cancelled, self.finish, self.cached = threading.Event(), "cancelled", 0
        self.tokens, self.times = list[int](), list[float]()
        model, room = responder.model, responder.room(prompt)
        continues = options.continues and not model.config.is_encoder_decoder
        self._text = Detokenizer(responder.tokenizer, prompt if continues else ())
        self._stopper, self._has_prompt = Stopper([*options.stop, *responder.stops]), False
        self._chooser = Chooser(options.sampling, responder.start(prompt), options.logprobs)
        ids, ends = torch.tensor([prompt], device=model.device), sorted(responder.ends)
        pad = model.generation_config.pad_token_id
        self.request: dict[str, Any] = {
            **_PLAIN,
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "max_new_tokens": min(options.max_new_tokens or room, room),
            "logits_processor": LogitsProcessorList([self._chooser]),
            "eos_token_id": ends or None,
            "pad_token_id": next(iter(ends), None) if pad is None else pad,
        }

    def run(self, deliver: Callable[[str, Logprob | None], object]) -> None:
        """Generate, and call ``deliver`` for each token. Some tokens bring no text."""
        prefixes, request = self.responder.prefixes, dict(self.request)
        self._deliver = deliver
        self.times.append(time.perf_counter())
        if prefixes is not None:
            request |= cache_argument(cache := prefixes.find(self.prompt))
            self.cached = cache.get_seq_length()
        try:
            # Inference mode is quicker, but a compiled step was made outside it.
            with torch.inference_mode("compile_config" not in request), suppress(Cancelled):
                self.responder.model.generate(**request, streamer=self)
                self.finish = "length"
            if rest := self._stopper.add(self._text.rest(), is_last=True):
                deliver(rest, None)
            if self._stopper.has_stopped:
                self.finish = "stop"
        finally:
            del self._deliver  # it may refer to this answer
            if prefixes is not None and self.tokens:
                prefixes.keep(self.prompt + self.tokens, cache)

    def put(self, value: Tensor) -> None:
        if self.cancelled.is_set():
            raise Cancelled
        if not self._has_prompt:
            self._has_prompt = True
            return
        token, responder = int(value), self.responder
        self.tokens.append(token)
        self.times.append(time.perf_counter())
        if token not in responder.ends:
            logprob = self._logprob(token)
            is_shown = token not in responder.prompts.special or token in self.options.markers
            self._deliver(self._stopper.add(self._text.add(token)) if is_shown else "", logprob)
        if token in responder.ends or self._stopper.has_stopped:
            self.finish = "stop"
            raise Cancelled

    def end(self) -> None:
        pass

    def _logprob(self, token: int) -> Logprob | None:
        if (odds := self._chooser.odds) is None:
            return None
        pairs = [(token, odds.chosen), *odds.best]
        chosen, *best = (Scored(*self._text.describe(i), value) for i, value in pairs)
        return Logprob(chosen, best, self._text.length)

    def summary(self) -> str:
        """The sizes and speeds, in words."""
        text, times = f"Prompt: {len(self.prompt)} tokens", self.times
        text += f", {self.cached} of them cached" if self.cached else ""
        text += f"; first token after {times[1] - times[0]:.2f} s." if self.tokens else "."
        if len(self.tokens) > 1:
            speed = (len(self.tokens) - 1) / (times[-1] - times[1])
            text += f" Answer: {len(self.tokens)} tokens at {speed:.1f} tokens/s."
        return text
