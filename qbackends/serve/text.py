"""Turns an answer's tokens into text as they come, and ends it at a stop string."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
"""The alphabet of a byte-level vocabulary, in which the other bytes stand after U+00FF."""


def decode(tokenizer: Any, tokens: Sequence[int]) -> str:
    """The exact text, with no spaces tidied away."""
    return str(tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))


class Detokenizer:
    """Gives each token's text. A character that spans tokens comes with the last of them.

    A token's text can depend on the one before, as a word's leading space does. ``before`` is the
    prompt, if the answer continues its text.
    """

    def __init__(self, tokenizer: Any, before: Sequence[int] = ()) -> None:
        self.tokenizer, self.waiting, self.length = tokenizer, list[int](), 0
        self._follow(list(before[-4:]))

    def _follow(self, tokens: list[int]) -> None:
        self.before, self.known = tokens, decode(self.tokenizer, tokens)

    def spell(self, *tokens: int) -> str:
        """The text that ``tokens`` would add to what has been given so far."""
        text = decode(self.tokenizer, [*self.before, *tokens])
        return (
            text[len(self.known) :]
            if text.startswith(self.known)
            else decode(self.tokenizer, tokens)
        )

    def describe(self, token: int) -> tuple[str, bytes | None]:
        """A token's text and bytes. For a part of a character, only the bytes are exact."""
        if _BROKEN not in (text := self.spell(token)):
            return text, text.encode()
        name = self.tokenizer.convert_ids_to_tokens(token)
        if re.fullmatch("<0x[0-9A-F]{2}>", name):
            return text, bytes.fromhex(name[3:5])
        return text, bytes(map(_BYTES.__getitem__, name)) if _BYTES.keys() >= set(name) else None

    def add(self, token: int) -> str:
        self.waiting.append(token)
        text = self.spell(*self.waiting)
        if not text or text.endswith(_BROKEN):
            return ""
        self._follow(self.waiting)
        self.waiting, self.length = [], self.length + len(text)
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
