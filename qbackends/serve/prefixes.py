"""Keeps the caches of recent answers, so that a prompt that starts like one skips that part."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from transformers import DynamicCache

from ..decode import DecoderSpec
from ..decode.sampling import Ids

ENTRIES = 64
"""How many are kept within 2 GiB, and more in proportion. Short ones would take long to fill it."""
_PAGE = 128


class Entry(NamedTuple):
    tokens: Ids
    cache: Any
    nbytes: int


class Prefixes:
    """The caches of a model on a decoder, in at most ``budget`` bytes.

    A decoder gives the same bits however a sequence is cut into steps, so a cache never changes an
    answer. Copying or cropping one copies no keys or values.
    """

    def __init__(self, spec: DecoderSpec, budget: int) -> None:
        self.budget, self.entries, self._lock = budget, list[Entry](), threading.Lock()
        # A key and a value have 16-bit elements, padded to a multiple of 16, and a 32-bit scale.
        head_bytes = 2 * (2 * -(-spec.head_width // 16) * 16 + 4)
        self._page_bytes = _PAGE * len(spec.blocks) * spec.kv_heads * head_bytes

    def find(self, prompt: Sequence[int]) -> Any:
        """A cache of the caller's own, with as much of ``prompt`` as is known but for its last."""
        wanted = np.array(prompt[:-1])
        matches = [(_shared(entry.tokens, wanted), entry) for entry in self.entries]
        count, entry = max(matches, key=lambda match: match[0], default=(0, None))
        if entry is None or not count:
            return DynamicCache()  # with no config it ignores windows, so it can always be cropped
        cache = deepcopy(entry.cache)
        if count < len(entry.tokens):
            cache.crop(count - len(entry.tokens))
        return cache

    def keep(self, sequence: Sequence[int], cache: Any) -> None:
        """Take over ``cache``, which holds the first tokens of ``sequence``."""
        tokens = np.array(sequence[: cache.get_seq_length()])
        new = Entry(tokens, cache, -(-len(tokens) // _PAGE) * self._page_bytes)
        if not 0 < new.nbytes <= self.budget:
            return
        with self._lock:
            entries = []
            for old in self.entries:
                shared = _shared(old.tokens, tokens)
                if shared == len(tokens):
                    new = old
                elif shared < len(old.tokens):
                    entries.append(old)
            entries.append(new)
            most = max(ENTRIES, ENTRIES * self.budget >> 31)
            while len(entries) > most or sum(entry.nbytes for entry in entries) > self.budget:
                # The shortest of the older half is the cheapest loss.
                del entries[min(range(len(entries) // 2), key=lambda i: len(entries[i].tokens))]
            self.entries = entries


def _shared(first: Ids, second: Ids) -> int:
    """How many tokens both start with."""
    count = min(len(first), len(second))
    different = np.flatnonzero(first[:count] != second[:count])
    return int(different[0]) if len(different) else count
