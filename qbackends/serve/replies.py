"""Writes answers and errors in OpenAI's forms."""

from __future__ import annotations

import json
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from .refusal import Refusal
from .responder import Logprob, Scored
from .schema import Body
from .tools import Call
from .work import Choice, Delta

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0
"""JSON has no infinity, and OpenAI writes this in its place."""
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


def error(refusal: Refusal) -> Json:
    kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
    fields = {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}
    return {"error": fields}


class Reply:
    """One request's reply, either whole or as the chunks of a stream."""

    prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, body: Body, choices: Sequence[Choice]) -> None:
        self.body, self.choices = body, choices
        self.id = f"{self.prefix}-{secrets.token_hex(12)}"
        self.head = {"id": self.id, "created": int(time.time()), "model": model}
        self.wants_usage = body.stream_options is not None and body.stream_options.include_usage
        self.counts = Counter[int]()
        """For each choice, how many tool calls have been written."""

    def fields(self, index: int, deltas: Sequence[Delta]) -> Json:
        """What ``deltas`` add to the choice ``index``."""
        raise NotImplementedError

    def opening(self) -> list[Json]:
        return []

    def whole(self, deltas: Sequence[Sequence[Delta]]) -> Json:
        choices = [self._choice(i, self.fields(i, own), True) for i, own in enumerate(deltas)]
        return {**self.head, "object": self.whole_object, "choices": choices, "usage": self.usage()}

    def chunk(self, index: int, delta: Delta | None) -> Json:
        """A chunk for ``delta``, or the last one of its choice."""
        fields = self.fields(index, [] if delta is None else [delta])
        return self._chunk([self._choice(index, fields, delta is None)])

    def closing(self) -> list[Json]:
        return [self._chunk([]) | {"usage": self.usage()}] if self.wants_usage else []

    def usage(self) -> Json:
        firsts = [choice.answer for choice in self.choices[:: self.body.n]]
        prompt = sum(len(answer.prompt) for answer in firsts)
        completion = sum(len(choice.answer.tokens) for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(answer.cached for answer in firsts)},
        }

    def _choice(self, index: int, fields: Json, is_last: bool) -> Json:
        finish = self.choices[index].finish if is_last else None
        return {"index": index, **fields, "finish_reason": finish}

    def _chunk(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self.wants_usage else {}
        return {**self.head, "object": self.chunk_object, "choices": choices, **usage}

    def _logprobs(self, index: int, deltas: Sequence[Delta]) -> list[Logprob] | None:
        if self.choices[index].answer.options.logprobs is None:
            return None
        return [delta.logprob for delta in deltas if delta.logprob]


class ChatReply(Reply):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> list[Json]:
        fields = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        return [self._chunk([self._choice(i, fields, False)]) for i in range(len(self.choices))]

    def fields(self, index: int, deltas: Sequence[Delta]) -> Json:
        message: Json = {}
        for name, value in (part for delta in deltas for part in delta.parts):
            if isinstance(value, Call):
                message.setdefault(name, []).append(self._call(index, value))
            else:
                message[name] = message.get(name, "") + value
        found = self._logprobs(index, deltas)
        logprobs = None if found is None else {"content": list(map(_chat_logprob, found))}
        if self.body.stream:
            return {"delta": message, "logprobs": logprobs}
        empty = {"role": "assistant", "content": None if "tool_calls" in message else ""}
        return {"message": empty | message, "logprobs": logprobs}

    def _call(self, index: int, call: Call) -> Json:
        place = {"index": self.counts[index]} if self.body.stream else {}
        self.counts[index] += 1
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        # Mistral's templates take back only an id of nine letters and digits.
        return {**place, "id": secrets.token_hex(5)[:9], "type": "function", "function": function}


def _chat_logprob(logprob: Logprob) -> Json:
    def entry(token: Scored) -> Json:
        data = None if token.data is None else list(token.data)
        return {"token": token.text, "logprob": _finite(token), "bytes": data}

    return entry(logprob.chosen) | {"top_logprobs": list(map(entry, logprob.best))}


def _finite(token: Scored) -> float:
    return max(token.value, _LEAST_LOGPROB)


class CompletionReply(Reply):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def fields(self, index: int, deltas: Sequence[Delta]) -> Json:
        text = "".join(part.value for delta in deltas for part in delta.parts)
        if (found := self._logprobs(index, deltas)) is None:
            return {"text": text, "logprobs": None}
        logprobs = {
            "tokens": [logprob.chosen.text for logprob in found],
            "token_logprobs": [_finite(logprob.chosen) for logprob in found],
            "top_logprobs": list(map(_by_text, found)),
            "text_offset": [logprob.offset for logprob in found],
        }
        return {"text": text, "logprobs": logprobs}


def _by_text(logprob: Logprob) -> Json:
    """Of tokens that are spelled alike, the likeliest stays."""
    found: Json = {}
    for token in logprob.best:
        found.setdefault(token.text, _finite(token))
    return found
