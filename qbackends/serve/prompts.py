"""Turns a text or a conversation into a prompt's tokens."""

from __future__ import annotations

import re
import threading
from collections.abc import Mapping, Sequence
from inspect import signature
from typing import Any

from ..errors import describe
from .refusal import Refusal, TooLong

Messages = Sequence[Mapping[str, Any]]
_OUR_VARIABLES = ("messages", "conversations")


class Prompts:
    """A tokenizer that any thread may use. It refuses a prompt of over ``longest`` tokens."""

    def __init__(self, tokenizer: Any, longest: int) -> None:
        self.tokenizer, self.longest = tokenizer, longest
        self._lock = threading.Lock()  # a fast tokenizer stores the settings of each call

    def of_text(self, text: str, param: str = "prompt") -> list[int]:
        self._refuse_early(text, param)
        with self._lock:
            return self.checked(self.tokenizer.encode(text, verbose=False), param)

    def of_messages(self, messages: Messages, **variables: Any) -> list[int]:
        """A message that spells a control token, such as the end of a turn, stays plain text."""
        self._refuse_early(self.render(messages, **variables), "messages")
        variables |= {"sanitize_control_tokens": True, "tokenizer_kwargs": {"verbose": False}}
        with self._lock:
            tokens = self._apply(messages, return_dict=False, **variables)
        return self.checked(tokens, "messages")

    def render(self, messages: Messages, **variables: Any) -> str:
        """The text of the prompt. ``variables`` go to the template."""
        return str(self._apply(messages, tokenize=False, **variables))

    def require_template(self) -> None:
        if not self.tokenizer.chat_template:
            raise Refusal(
                "This model has no chat template. Start the server with a --chat-template, or use "
                "/v1/completions.",
                "messages",
            )

    def has_variable(self, name: str) -> bool:
        """Whether the chat template mentions ``name``, and leaves it to its caller to set."""
        taken = (*signature(self.tokenizer.apply_chat_template).parameters, *_OUR_VARIABLES)
        return name not in taken and name in re.findall(r"\w+", str(self.tokenizer.chat_template))

    def checked(self, tokens: list[int], param: str) -> list[int]:
        if not tokens:
            raise Refusal("The prompt has no tokens. Give some text to continue.", param)
        if len(tokens) > self.longest:
            raise self._too_long(f"{len(tokens)}", param)
        return tokens

    def _apply(self, messages: Messages, add_generation_prompt: bool = True, **options: Any) -> Any:
        try:
            return self.tokenizer.apply_chat_template(
                list(messages), add_generation_prompt=add_generation_prompt, **options
            )
        except Exception as error:  # a template is a program, and raises what it likes
            raise Refusal(
                f"The model's chat template does not take these messages ({describe(error)}).",
                "messages",
            ) from error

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
