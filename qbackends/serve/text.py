"""Turns an answer's tokens into text as they come, and ends it at a stop string."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

_BROKEN = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Gives each token's text. A character that spans tokens comes with the last of them.

    A token's text can depend on the one before, as a word's leading space does. ``before`` is the
    prompt, if the answer continues its text.
    """

    def __init__(self, tokenizer: Any, before: Sequence[int] = ()) -> None:
        self.tokenizer, self.waiting = tokenizer, list[int]()
        self._follow(list(before[-4:]))

    def _decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def _follow(self, tokens: list[int]) -> None:
        self.before, self.known = tokens, self._decode(tokens)

    def spell(self, *tokens: int) -> str:
        """The text that ``tokens`` would add to what has been given so far."""
        text = self._decode([*self.before, *tokens])
        return text[len(self.known) :] if text.startswith(self.known) else self._decode([*tokens])

    def add(self, token: int) -> str:
        self.waiting.append(token)
        text = self.spell(*self.waiting)
        if not text or text.endswith(_BROKEN):
            return ""
        self._follow(self.waiting)
        self.waiting = []
        return text

    def rest(self) -> str:
        return self.spell(*self.waiting) if self.waiting else ""


class Stopper:
    """Passes text on up to the first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops, self.held, self.has_stopped = stops, "", False

    def add(self, text: str, is_last: bool = False) -> str:
        if self.has_stopped:
            return ""
        text = self.held + text
        # The string that ends first wins, so that how the text is cut into tokens does not matter.
        found = [(at + len(stop), at) for stop in self.stops if (at := text.find(stop)) >= 0]
        if found:
            self.has_stopped = True
            return text[: min(found)[1]]
        starts = range(0 if self.stops and not is_last else len(text), len(text))
        cut = next((at for at in starts if self._may_start(text[at:])), len(text))
        self.held = text[cut:]
        return text[:cut]

    def _may_start(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self.stops)
