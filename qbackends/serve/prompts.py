"""Turns a text or a conversation into a prompt's tokens."""

from __future__ import annotations

import re
import secrets
import threading
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from inspect import signature
from typing import Any

from ..errors import describe
from ..integrations.generation import as_text, encode_chat, template_variables
from .refusal import Refusal, TooLong

Messages = Sequence[Mapping[str, Any]]
_OUR_VARIABLES = ("messages", "conversations", "markers")


class Prompts:
    """A tokenizer that any thread may use. It refuses a prompt of over ``longest`` tokens."""

    def __init__(self, tokenizer: Any, longest: int) -> None:
        self.tokenizer, self.longest = tokenizer, longest
        self._lock = threading.Lock()  # a fast tokenizer stores the settings of each call
        found = tokenizer.chat_template or ""
        self.template: str = "".join(found.values()) if isinstance(found, dict) else found
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self.special: dict[int, str] = {
            **dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=False)),
            **{token: added[token].content for token in added if added[token].special},
        }
        texts = [token.content for token in added.values()]
        self._tags = {text for text in texts if text.strip() and text in self.template}

    def of_text(self, text: str, param: str = "prompt") -> list[int]:
        self._refuse_early(text, param)
        with self._lock:
            return self.checked(self.tokenizer.encode(text, verbose=False), param)

    def of_messages(
        self, messages: Messages, markers: Collection[int] = (), **variables: Any
    ) -> list[int]:
        """A message that spells a control token, such as the end of a turn, stays plain text.

        The model's own turns keep the tokens that it can write: ``markers``, and any that is not
        special. ``variables`` go to the template.
        """
        theirs = {*self.special.values(), *self._tags}
        own = {text for token, text in self.special.items() if token not in markers}
        spoken = [[m for m in messages if (m["role"] == "assistant") is x] for x in (False, True)]
        marked = [iter(as_text(spoken[0], theirs)), iter(as_text(spoken[1], own))]
        in_order = [next(marked[message["role"] == "assistant"]) for message in messages]
        text = self.render(in_order, **as_text(variables, theirs))
        self._refuse_early(text, "messages")
        self._refuse_dropped(messages, variables)
        with self._lock:
            return self.checked(encode_chat(self.tokenizer, text), "messages")

    def render(self, messages: Messages, **variables: Any) -> str:
        """The text of the prompt."""
        options = {"add_generation_prompt": True, **variables, "tokenize": False}
        try:
            return str(self.tokenizer.apply_chat_template(list(messages), **options))
        except Exception as error:  # a template is a program, and raises what it likes
            raise Refusal(
                f"The model's chat template does not take these messages ({describe(error)}).",
                "messages",
            ) from error

    def _refuse_dropped(self, messages: Messages, variables: dict[str, Any]) -> None:
        """Templates skip what they do not expect, so label each message and look for the labels."""
        label, tools = f"x{secrets.token_hex(8)}x", variables.get("tools")
        # Beside a call, many templates show no text.
        wanted = {i for i, m in enumerate(messages) if m["content"] and "tool_calls" not in m}
        labelled = [
            {**message, "content": f"{message['content']}{label}{i}x"} if i in wanted else message
            for i, message in enumerate(messages)
        ]
        if tools:
            first = {**tools[0], "function": {**tools[0]["function"], "name": f"{label}tool"}}
            variables = variables | {"tools": [first, *tools[1:]]}
        text = self.render(labelled, **variables)
        if dropped := wanted - set(map(int, re.findall(rf"{label}(\d+)x", text))):
            message = messages[min(dropped)]
            raise Refusal(
                f"The model's chat template would leave out the {message['role']} message that "
                f"starts {message['content'][:30]!r}. Put its text in another message.",
                "messages",
            )
        if tools and f"{label}tool" not in text:
            raise Refusal(
                "With these messages, the model's chat template would leave out 'tools'. Change "
                "the system message, or send no tools.",
                "tools",
            )

    def require_template(self) -> None:
        if not self.tokenizer.chat_template:
            raise Refusal(
                "This model has no chat template. Start the server with a --chat-template, or use "
                "/v1/completions.",
                "messages",
            )

    @cached_property
    def variables(self) -> set[str]:
        """The variables that the chat template reads, and leaves to its caller to set."""
        taken = {*signature(self.tokenizer.apply_chat_template).parameters} - {"documents"}
        taken |= {*_OUR_VARIABLES, *self.tokenizer.special_tokens_map}
        return template_variables(self.template) - taken

    def checked(self, tokens: list[int], param: str) -> list[int]:
        if not tokens:
            raise Refusal("The prompt has no tokens. Give some text to continue.", param)
        if len(tokens) > self.longest:
            raise self._too_long(f"{len(tokens)}", param)
        return tokens

    def _refuse_early(self, text: str, param: str) -> None:
        """A megabyte takes a second to tokenize, so try ever longer beginnings of a long text."""
        size = 8 * self.longest + 1024
        while size < len(text):
            with self._lock:
                count = len(self.tokenizer.encode(text[:size], verbose=False))
            if count > self.longest + 64:  # the cut may have split its last word into more tokens
                raise self._too_long(f"over {self.longest}", param)
            size *= 2

    def _too_long(self, count: str, param: str) -> TooLong:
        return TooLong(
            f"The prompt has {count} tokens, and the context has room for {self.longest}. "
            "Shorten it.",
            param,
        )
