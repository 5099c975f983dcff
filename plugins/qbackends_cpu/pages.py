"""The decoder's cache: pages of 128 tokens in float16. csrc/decoder.h describes a page.

Caches share pages. A page is only ever added to, so a cache that ends where its last page is filled
to goes on in place, and any other first takes a copy of that page.
"""

from __future__ import annotations

import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from qbackends.decode import DecoderSpec, KeyValues

from .layout import PANEL, allocate

PAGE = 128


@dataclass(frozen=True)
class Geometry:
    """How a model's blocks are spread over lists of pages: one list for each distinct window."""

    windows: tuple[int | None, ...]
    depths: tuple[int, ...]
    places: tuple[tuple[int, int], ...]
    """Each block's list, and its index in that list's pages."""
    heads: int
    width: int
    spare: defaultdict[int, deque[Tensor]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=2)), compare=False
    )
    """The memory of freed pages, by depth. Drafts and beams take and free one at each step, and
    the system would clear new memory first."""

    @classmethod
    def of(cls, spec: DecoderSpec) -> Geometry:
        each = [block.window for block in spec.blocks]
        windows = tuple(dict.fromkeys(each))
        places = tuple((windows.index(w), each[:i].count(w)) for i, w in enumerate(each))
        return cls(windows, tuple(map(each.count, windows)), places, spec.kv_heads, spec.head_width)

    @property
    def padded(self) -> int:
        return -(-self.width // PANEL) * PANEL

    @property
    def head_bytes(self) -> int:
        return 4 * PAGE * self.padded + 8 * PAGE


class Page:
    """The memory of 128 tokens, of which the first ``filled`` are in use by some cache."""

    def __init__(self, geometry: Geometry, depth: int) -> None:
        self.geometry, self.filled = geometry, 0
        try:
            self.bytes = geometry.spare[depth].pop()
        except IndexError:
            with torch.inference_mode(False):  # its next user may be in any mode
                self.bytes = allocate(depth * geometry.heads, geometry.head_bytes)
        self.address = self.bytes.data_ptr()
        weakref.finalize(self, geometry.spare[depth].append, self.bytes)

    def copy_start(self, source: Page, tokens: int) -> None:
        """Take the first ``tokens`` of ``source``, in whole strips, and all its scales."""
        half = 2 * PAGE * self.geometry.padded
        size = 2 * -(-tokens // PANEL) * PANEL * self.geometry.padded
        for part in (slice(size), slice(half, half + size), slice(2 * half, None)):
            self.bytes[:, part] = source.bytes[:, part]

    def sections(self, slot: int | slice) -> tuple[Tensor, Tensor, Tensor]:
        """Views of the keys [heads, 8, 16, width], values of the same shape, and scales."""
        heads, width = self.geometry.heads, self.geometry.padded
        data = self.bytes.view(-1, heads, self.geometry.head_bytes)[slot]
        keys, values, scales = data.split([2 * PAGE * width, 2 * PAGE * width, 8 * PAGE], -1)
        return (
            keys.view(torch.float16).unflatten(-1, (-1, width, PANEL)).transpose(-1, -2),
            values.view(torch.float16).unflatten(-1, (-1, PANEL, width)),
            scales.view(torch.float32).unflatten(-1, (2, PAGE)),
        )


class Pages(KeyValues):
    """``length`` tokens. A page that has left its window is None."""

    def __init__(self, geometry: Geometry, lists: list[list[Page | None]], length: int) -> None:
        self.geometry, self.lists, self.length = geometry, lists, length

    def extended(self, cached: int, rows: int) -> Pages:
        """A cache with the first ``cached`` tokens of this one, and room for ``rows`` more."""
        geometry, length, lists = self.geometry, cached + rows, []
        for old, depth, window in zip(self.lists, geometry.depths, geometry.windows, strict=True):
            pages = old[: -(-cached // PAGE)]
            if cached > self.length or None in pages[_first_needed(cached, window) :]:
                raise ValueError("The cache no longer holds the tokens that this step attends to.")
            if cached % PAGE and (last := pages[-1]) and last.filled != cached % PAGE:
                pages[-1] = copy = Page(geometry, depth)
                copy.copy_start(last, cached % PAGE)
            elif cached % PAGE and not pages[-1]:  # a window of one token needs none of it
                pages.pop()
            pages += [Page(geometry, depth) for _ in range(len(pages), -(-length // PAGE))]
            for index in range(cached // PAGE, len(pages)):
                pages[index].filled = min(PAGE, length - index * PAGE)  # type: ignore[union-attr]
            lists.append(pages)
        return Pages(geometry, lists, length)

    def drop_unseen(self) -> None:
        """Let go of the pages that the next token will not see. Only for a cache not yet shared."""
        for pages, window in zip(self.lists, self.geometry.windows, strict=True):
            first = _first_needed(self.length, window)
            pages[:first] = [None] * first

    def read(self, block: int, start: int, stop: int) -> tuple[Tensor, Tensor]:
        index, slot = self.geometry.places[block]
        pages = [page for page in self.lists[index][start // PAGE : -(-stop // PAGE)] if page]
        if stop > self.length or len(pages) != -(-stop // PAGE) - start // PAGE:
            raise ValueError(f"The cache does not hold tokens {start} to {stop} of block {block}.")
        keys, values, scales = zip(*(page.sections(slot) for page in pages), strict=True)
        tokens = slice(start % PAGE, start % PAGE + stop - start)
        factors = torch.cat(scales, dim=2)[:, :, tokens, None]
        keys_and_values = [
            torch.cat(halves, dim=1).flatten(1, 2)[:, tokens, : self.geometry.width].float()
            for halves in (keys, values)
        ]
        return keys_and_values[0] * factors[:, 0], keys_and_values[1] * factors[:, 1]

    @classmethod
    def of(cls, geometry: Geometry, blocks: Sequence[tuple[Tensor, Tensor]], length: int) -> Pages:
        """A cache whose last tokens are the given keys and values."""
        count = -(-length // PAGE)
        lists: list[list[Page | None]] = [[None] * count for _ in geometry.windows]
        for pair, (index, slot) in zip(blocks, geometry.places, strict=True):
            start = length - pair[0].shape[1]
            padding = (0, geometry.padded - geometry.width, start % PAGE, -length % PAGE)
            (keys, key_scales), (values, value_scales) = (
                _compress(pad(tensor.float(), padding)) for tensor in pair
            )
            scales = torch.stack([key_scales, value_scales], dim=1)
            for at in range(count - start // PAGE):
                number, tokens = start // PAGE + at, slice(at * PAGE, (at + 1) * PAGE)
                page = lists[index][number] or Page(geometry, geometry.depths[index])
                lists[index][number], page.filled = page, min(PAGE, length - number * PAGE)
                sources = (keys[:, tokens], values[:, tokens], scales[:, :, tokens])
                for section, source in zip(page.sections(slot), sources, strict=True):
                    section.copy_(source.reshape(section.shape))
        return cls(geometry, lists, length)


def _first_needed(length: int, window: int | None) -> int:
    """The first page that the token after ``length`` others attends to."""
    return 0 if window is None else max(0, length + 1 - window) // PAGE


def _compress(x: Tensor) -> tuple[Tensor, Tensor]:
    """Float16 values and their scales, by the rule of ``compress`` in csrc/vector_decoder.h."""
    peak = x.abs().amax(dim=-1, keepdim=True)
    exponent = (peak.view(torch.int32) >> 23) - 127
    shift = torch.where((exponent >= -4) & (exponent < 15), 0, exponent.clamp(min=-32) - 8)
    scale = ((shift + 127) << 23).view(torch.float32)
    is_finite = peak.isfinite()
    halves = torch.where(is_finite, x / scale, 0).half()
    return halves, torch.where(is_finite, scale, torch.nan)[..., 0]
