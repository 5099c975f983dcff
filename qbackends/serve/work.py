"""Reads a request's body as the answers that it asks for."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from ..decode.chooser import Sampling
from .refusal import Refusal, TooLong
from .responder import Answer, Logprob, Options, Responder
from .schema import Body, ChatBody, CompletionBody, Message
from .text import decode
from .tools import Dialect, Part, Reader

COMPLETION_TOKENS = 16
"""OpenAI's default for ``/v1/completions``."""


class Delta(NamedTuple):
    """What one token adds to a choice."""

    parts: list[Part]
    logprob: Logprob | None = None


@dataclass
class Choice:
    """One of a request's answers."""

    answer: Answer
    reader: Reader = field(default_factory=Reader)
    echo: str = ""
    most_calls: int | None = None
    calls: int = 0

    def run(self, deliver: Callable[[Delta], object]) -> None:
        def read(text: str, logprob: Logprob | None, is_last: bool = False) -> None:
            parts = []
            for part in self.reader.add(text, is_last):
                if self.calls != self.most_calls:
                    parts.append(part)
                    self.calls += part.field == "tool_calls"
            if self.calls == self.most_calls:
                self.answer.cancelled.set()
            if parts or logprob:
                deliver(Delta(parts, logprob))

        read(self.echo, None)
        self.answer.run(read)
        read("", None, is_last=True)

    @property
    def finish(self) -> str:
        has_called = self.calls and (self.answer.finish == "stop" or self.calls == self.most_calls)
        return "tool_calls" if has_called else self.answer.finish


class Work:
    """A model under a name. ``defaults`` and ``system`` stand in for what a request leaves out."""

    def __init__(
        self, responder: Responder, name: str, defaults: Options, system: str | None = None
    ) -> None:
        self.responder, self.name, self.defaults, self.system = responder, name, defaults, system
        self.dialect = Dialect(responder)

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise Refusal(
                f"This server has only the model {self.name!r}. Ask for that one, or start the "
                "server with another --name.",
                "model",
                "model_not_found",
                404,
            )

    def choices(self, body: Body, most: int) -> list[Choice]:
        """The answers for ``body``, if they are no more than ``most``."""
        self.check_name(body.model)
        if body.stream_options is not None and not body.stream:
            raise Refusal("'stream_options' needs 'stream' to be true.", "stream_options")
        count = body.n * (len(body.prompt) if isinstance(body, CompletionBody) else 1)
        if count > most:
            raise Refusal(
                f"The request asks for {count} answers, and this server holds {most} at once. "
                "Split it into smaller ones.",
                "n" if body.n > 1 else "prompt",
            )
        if isinstance(body, ChatBody):
            return self._chat(body)
        assert isinstance(body, CompletionBody)
        return self._completion(body)

    def _completion(self, body: CompletionBody) -> list[Choice]:
        if body.echo and body.logprobs is not None:
            message = "This server has no logprobs for a prompt. Leave out 'echo' or 'logprobs'."
            raise Refusal(message, "echo", "unsupported_parameter")
        responder, choices = self.responder, []
        most = self.defaults.max_new_tokens or COMPLETION_TOKENS
        options = replace(
            self.defaults, max_new_tokens=most, logprobs=body.logprobs, continues=True
        )
        for given in body.prompt:
            if isinstance(given, str):
                prompt = responder.prompts.of_text(given)
            else:
                prompt = responder.prompts.checked(given, "prompt")
                self._check_tokens(prompt, "prompt")
                given = decode(responder.tokenizer, prompt) if body.echo else ""
            answers = self._answers(body, prompt, options, "max_tokens")
            choices += [Choice(answer, echo=given if body.echo else "") for answer in answers]
        return choices

    def _chat(self, body: ChatBody) -> list[Choice]:
        prompts = self.responder.prompts
        prompts.require_template()
        if body.top_logprobs and not body.logprobs:
            raise Refusal("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
        limit = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
        if body.max_tokens not in (None, getattr(body, limit)):
            raise Refusal(f"'max_tokens' and '{limit}' disagree. Give only one.", "max_tokens")
        for name in body.chat_template_kwargs:
            if name not in prompts.variables:
                param = f"chat_template_kwargs.{name[:100]}"
                message = f"The chat template has no use for '{param}'. Leave it out."
                raise Refusal(message, param, "unsupported_parameter")
        tools = [tool.model_dump() for tool in body.tools if body.tool_choice == "auto"]
        if tools:
            self.dialect.require_tools("tools")
        messages = [self._message(each, f"messages[{i}]") for i, each in enumerate(body.messages)]
        if self.system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.system})
        while [message["role"] for message in messages[:2]] == ["system"] * 2:  # templates take one
            messages[0]["content"] += "\n\n" + messages.pop(1)["content"]
        variables = {**body.chat_template_kwargs, "tools": tools or None}
        prompt = prompts.of_messages(messages, self.dialect.markers, **variables)
        options = replace(
            self.defaults,
            logprobs=body.top_logprobs if body.logprobs else None,
            markers=self.dialect.markers,
        )
        most_calls = None if body.parallel_tool_calls else 1
        return [
            Choice(answer, self.dialect.reader(prompt, tools), most_calls=most_calls)
            for answer in self._answers(body, prompt, options, limit)
        ]

    def _message(self, given: Message, param: str) -> dict[str, Any]:
        """A message in the form that chat templates take."""
        if given.content is None and given.role != "assistant":
            param += ".content"
            raise Refusal(f"The request needs '{param}'.", param, "missing_required_parameter")
        message = {
            "role": "system" if given.role == "developer" else given.role,
            "content": "\n".join(part.text for part in given.content or ()),
            **given.model_dump(
                include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True
            ),
        }
        for index, call in enumerate(given.tool_calls):
            self.dialect.require_tools(f"{param}.tool_calls")
            arguments = _object(call.function.arguments, f"{param}.tool_calls[{index}]")
            function = {"name": call.function.name, "arguments": arguments}
            entry = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        return self.dialect.written(message)

    def _answers(self, body: Body, prompt: list[int], options: Options, limit: str) -> list[Answer]:
        """``limit`` names the field that bounds the length of each answer."""
        asked, room = getattr(body, limit), self.responder.room(prompt)
        if asked and asked > room:
            raise TooLong(
                f"The context holds {self.responder.context} tokens, so this prompt leaves room "
                f"for {room} more, not {asked}. Shorten the prompt, or lower '{limit}'.",
                limit,
            )
        given = body.model_dump(include={f.name for f in fields(Sampling)}, exclude_none=True)
        given["logit_bias"] = {int(token): bias for token, bias in body.logit_bias.items()}
        self._check_tokens(list(given["logit_bias"]), "logit_bias")
        sampling = replace(options.sampling, **given)
        options = replace(options, max_new_tokens=asked or options.max_new_tokens, stop=body.stop)
        # Choices get seeds that are far apart, so that those of seeds 1 and 2 are all different.
        seeds = [
            None if sampling.seed is None else sampling.seed + (i << 40) for i in range(body.n)
        ]
        each = [replace(options, sampling=replace(sampling, seed=seed)) for seed in seeds]
        return [Answer(self.responder, prompt, own) for own in each]

    def _check_tokens(self, tokens: list[int], param: str) -> None:
        count = self.responder.vocabulary
        if not all(0 <= token < count for token in tokens):
            message = f"'{param}' has a token that this model lacks. Use 0 to {count - 1}."
            raise Refusal(message, param, "invalid_value")


def _object(text: str, call: str) -> dict[str, Any]:
    param = f"{call}.function.arguments"
    try:
        found = json.loads(text or "{}")
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise Refusal(f"'{param}' must be a JSON object, as a string.", param, "invalid_value")
    return found
