"""The command ``qbackends chat``, a conversation in the terminal."""

import re
import sys
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from ..errors import UsageError
from .answering import TERMINAL_TOP_K, CacheSize, Shared, check_text, note, show, with_shared

HELP = (
    "Ctrl-C stops an answer. /clear starts a new conversation, and /exit or Ctrl-D leaves.\n"
    "End a line with a backslash to go on in the next."
)
ANSWER_ROOM = 512
"""The tokens kept free for an answer, if no --max-new-tokens says, before old turns are dropped."""


@with_shared(temperature=0)
def chat(shared: Shared, cache_size: CacheSize = 2048) -> None:
    """Talk with a model in the terminal. Answers go to stdout, the rest to stderr."""
    model, tokenizer = shared.load(_require_template)
    from ..serve.responder import Responder

    responder = Responder(model, tokenizer, shared.context, cache_size * 2**20)
    options = shared.options(model, top_k=TERMINAL_TOP_K)
    conversation = Conversation(responder, options, shared.opening())
    if sys.stdin.isatty():
        _enable_editing()
        note(HELP)
    while True:
        try:
            match (text := _read()).strip():
                case "":
                    pass
                case "/exit" | "/quit":
                    return
                case "/help":
                    note(HELP)
                case "/clear":
                    conversation.turns.clear()
                    note("The conversation starts again.")
                case word if re.fullmatch("/[a-z]+", word):
                    raise UsageError(f"There is no command {word}. Use /clear, /exit or /help.")
                case _:
                    conversation.reply(text)
        except UsageError as error:
            if not sys.stdin.isatty():  # nobody is there to put it right
                raise
            note(f"Error: {error}")
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            note("\nTo leave, type /exit or press Ctrl-D.")
        except EOFError:
            if sys.stdin.isatty():
                note("")
            return


def _require_template(tokenizer: Any) -> None:
    if not tokenizer.chat_template:
        raise UsageError(
            "This model has no chat template. Give one with --chat-template, or continue a text "
            "with qbackends generate."
        )


def _enable_editing() -> None:
    if find_spec("readline") is not None:  # Windows has none, and its console edits lines itself
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is then one message


def _read() -> str:
    lines = [_line("> ")]
    while lines[-1].endswith("\\"):
        lines[-1:] = lines[-1][:-1], _line(". ")
    return "\n".join(lines)


def _line(prompt: str) -> str:
    try:
        text = input(prompt if sys.stdin.isatty() else "")
    except UnicodeDecodeError as error:
        text = error.object.decode(errors="surrogateescape")
    check_text(text, "The message")
    return text


class Conversation:
    """``turns`` holds the questions and their answers, as far back as the context allows."""

    def __init__(self, responder: Any, options: Any, opening: list[dict[str, str]]) -> None:
        self.responder, self.options, self.opening = responder, options, opening
        self.turns: list[dict[str, str]] = []

    def reply(self, text: str) -> None:
        from ..serve.responder import Answer

        question, pieces = {"role": "user", "content": text}, list[str]()

        def deliver(piece: str, _: object) -> None:
            pieces.append(piece)
            show(piece)

        answer = Answer(self.responder, self._prompt(question), self.options)
        with suppress(KeyboardInterrupt):
            answer.run(deliver)
        if pieces:  # what was said before a Ctrl-C stays a part of the conversation
            self.turns += question, {"role": "assistant", "content": "".join(pieces)}
        show("\n")
        endings = {"cancelled": "Stopped. ", "length": "The answer reached its limit. "}
        note(endings.get(answer.finish, "") + answer.summary())

    def _prompt(self, question: dict[str, str]) -> list[int]:
        """Drops the oldest turns if the answer would have too little room.

        It then frees half of the context, because the next prompt cannot reuse the cache.
        """
        from ..serve.refusal import TooLong

        responder = self.responder
        wanted = min(self.options.max_new_tokens or ANSWER_ROOM, responder.context // 4)
        for first in range(0, len(self.turns) + 1, 2):
            try:
                messages = [*self.opening, *self.turns[first:], question]
                prompt: list[int] = responder.prompts.of_messages(messages)
            except TooLong:
                if first == len(self.turns):
                    raise
                continue
            if responder.context - len(prompt) >= (responder.context // 2 if first else wanted):
                break
        if first:
            del self.turns[:first]
            note(f"The context is full, so the model no longer sees the oldest {first} messages.")
        return prompt
