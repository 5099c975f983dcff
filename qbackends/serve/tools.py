"""Finds tool calls and reasoning in an answer, with transformers' response parser."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..errors import describe
from ..integrations.generation import response_template
from .prompts import Messages
from .refusal import Refusal
from .responder import Responder
from .text import decode

_log = logging.getLogger("qbackends.serve")


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Part(NamedTuple):
    """A piece of a message: the name of its field in OpenAI's form, and its text or its call."""

    field: str
    value: Any


_PROBE = Call("probe_function", {"place": "Lima"})
_TOOL = {
    "type": "function",
    "function": {
        "name": _PROBE.name,
        "description": "A test.",
        "parameters": {
            "type": "object",
            "properties": {"place": {"type": "string", "description": "A place."}},
            "required": ["place"],
        },
    },
}
_FUNCTION = {"name": _PROBE.name, "arguments": _PROBE.arguments}
_QUESTION = {"role": "user", "content": "Hello"}
_CALLING = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "a1b2c3d4e", "type": "function", "function": _FUNCTION}],
}
_TAGS = [("<tool_call>", "</tool_call>"), ("<|tool_call|>", "")]
"""Tags that a template may mention in its instructions, and never write. A lone one has a list."""
_THINKING = ("<think>", "</think>")


class Dialect:
    """How a model writes tool calls, which is learned by giving its chat template a sample.

    Attributes:
        template: the response template by which its answers are parsed, if there is one.
        obstacle: why it cannot be given tools, if it cannot.
        markers: the special tokens that the parser must see.
    """

    def __init__(self, responder: Responder) -> None:
        self.responder, tokenizer = responder, responder.tokenizer
        plain, asking = self._try([_QUESTION]), self._try([_QUESTION], tools=[_TOOL])
        calling = self._try([_QUESTION, _CALLING], tools=[_TOOL], add_generation_prompt=False)
        self.shows_calls = "Lima" in calling
        self.template = response_template(tokenizer, responder.model.config) if plain else None
        # transformers goes by the model's family, but a fine-tune may have another chat template.
        anchors = (self.template or {}).get("start_anchor", "")
        if not any(a in plain for a in ([anchors] if isinstance(anchors, str) else anchors)):
            self.template = None
        self.is_learned, self.tags = self.template is None, self._tags(asking, calling)
        if self.is_learned:
            self.template = _learned(self.tags, _THINKING[0] in responder.prompts.template)
        self.obstacle: str | None = None
        if _PROBE.name not in asking:
            self.obstacle = "its chat template has no place for tools"
        elif "tool_calls" not in (self.template or {}).get("fields", ()):
            self.obstacle = "neither its chat template nor a response_template shows a call as JSON"
        spelled = json.dumps(self.template, ensure_ascii=False).replace("\\", "")
        special = responder.prompts.special
        self.markers = {token for token in special if special[token] in spelled} - responder.ends

    def _try(self, messages: Messages, **variables: Any) -> str:
        """The prompt for a sample, or nothing if the template does not take it."""
        try:
            return self.responder.prompts.render(messages, **variables)
        except Refusal as refusal:
            _log.debug("%s", refusal)
            return ""

    def _tags(self, asking: str, calling: str) -> tuple[str, str] | None:
        """What stands before and after a call, if the template writes one as JSON."""
        if not self.shows_calls:
            return next((tags for tags in _TAGS if all(tag in asking for tag in tags)), None)
        turn = calling[len(asking) :] if calling.startswith(asking) else ""
        for end in self.responder.ends:
            turn = turn.partition(decode(self.responder.tokenizer, [end]) or "\0")[0]
        for start in re.finditer(r"[\[{]", turn):
            with suppress(ValueError):
                value, stop = json.JSONDecoder().raw_decode(turn, start.start())
                if calls_in(value) == [_PROBE]:
                    before, after = turn[: start.start()].split(), turn[stop:].split()
                    return "".join(before[-1:]), "".join(after[:1])
        return None

    def require_tools(self, param: str) -> None:
        if self.obstacle is not None:
            raise Refusal(
                f"This model cannot take '{param}', because {self.obstacle}. Leave that out, or "
                "start the server with a --chat-template that has tools and writes calls as JSON.",
                param,
                "unsupported_parameter",
            )

    def written(self, message: dict[str, Any]) -> dict[str, Any]:
        """``message``, with its calls in its text if the template would leave them out."""
        if self.shows_calls or "tool_calls" not in message:
            return message
        opening, closing = self.tags or _TAGS[0]
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"]]
        lines = [f"{opening}\n{call}\n{closing}" for call in calls]
        lines = lines if closing else [f"{opening}[{', '.join(calls)}]"]
        text = "\n".join(filter(None, [message["content"], *lines]))
        return {"role": message["role"], "content": text}

    def reader(self, prompt: Sequence[int], tools: Sequence[Mapping[str, Any]]) -> Reader:
        tokenizer, template = self.responder.tokenizer, self.template
        prefix: str | list[int] = list(prompt)
        if self.is_learned and template is not None:
            thinks = "reasoning_content" in template["fields"]
            template = _learned(self.tags if tools else None, thinks)
            has_begun = decode(tokenizer, prompt[-8:]).rstrip().endswith(_THINKING[0])
            prefix = _THINKING[0] if thinks and has_begun else ""
        if template is None:
            return Reader()
        parser = tokenizer.get_response_parser(template, prefix=prefix, tools=list(tools))
        return Reader(parser, {tool["function"]["name"] for tool in tools})


def _learned(tags: tuple[str, str] | None, thinks: bool) -> dict[str, Any] | None:
    """A response template. With no opening tag, an answer that starts as JSON may be a call."""
    fields: dict[str, Any] = {}
    if tags is not None:
        start = rf"\s*{re.escape(tags[0])}" if tags[0] else r"\A\s*(?=[\[{])"
        end = {"close": tags[1]} if tags[1] else {}
        fields["tool_calls"] = {"open_pattern": start, "repeats": True, **end}
    if thinks:
        fields["reasoning_content"] = {"open": _THINKING[0], "close": _THINKING[1]}
    return {"start_anchor_pattern": r"\A", "fields": fields | {"content": {}}} if fields else None


def calls_in(value: Any) -> list[Call]:
    """The calls in a parsed value or in JSON text. It raises ``ValueError`` for anything else."""
    value = json.loads(value) if isinstance(value, str) else value
    match value:
        case [_, *_]:
            return [call for item in value for call in calls_in(item)]
        case {"function": dict(inner)}:
            return calls_in(inner)
        case {"function": [_, *_] as inner}:
            return calls_in(inner)
        case {"name": str(name)}:
            arguments = value.get("arguments", value.get("parameters", {}))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if isinstance(arguments, dict):
                json.dumps(arguments, allow_nan=False)  # Python reads NaN, which is not JSON
                return [Call(name, arguments)]
    raise ValueError("it is not a name with arguments")


class Reader:
    """Splits one answer into parts. From a call that is broken or unknown on, all is content."""

    def __init__(self, parser: Any = None, names: set[str] | None = None) -> None:
        self.parser, self.names = parser, names or set()
        self.held, self.is_between, self.has_content = "", False, False

    def add(self, text: str, is_last: bool = False) -> list[Part]:
        self.held += text
        parts: list[Part] = []
        if self.parser is not None:
            try:
                for event in self.parser.feed(text):
                    parts += self._read(event)
                for event in self.parser.finalize()[1] if is_last else ():
                    parts += self._read(event)
                return parts
            except (ValueError, TypeError, KeyError, RecursionError) as error:
                _log.info("A tool call was left as text (%s).", describe(error).splitlines()[0])
                self.parser = None
        text, self.held = self.held, ""
        return [*parts, Part("content", text)] if text else parts

    def _read(self, event: Mapping[str, Any]) -> list[Part]:
        kind, field = event["type"], event["field"]
        if kind == "region_close" and field != "content":
            self.is_between = True
        if kind == "region_close" and field == "tool_calls":
            calls = calls_in(event["value"])
            if unknown := [call.name for call in calls if call.name not in self.names]:
                raise ValueError(f"the request has no tool {unknown[0]!r}")
            self.held = ""
            return [Part("tool_calls", call) for call in calls]
        if kind == "region_close" and field != "content":
            self.held = ""
        if kind != "region_chunk" or field == "tool_calls":
            return []
        self.held = self.held.partition(event["text"])[2]
        text = event["text"].lstrip() if (is_between := self.is_between) else event["text"]
        self.is_between &= not text
        if not text or field != "content":
            return [Part("reasoning_content", text)] if text else []
        gap = "\n" if is_between and self.has_content else ""
        self.has_content = True
        return [Part("content", gap + text)]
