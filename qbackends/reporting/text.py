"""A report's figures as text, with the repeated blocks of a model folded into single rows."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import LayerReport

FEW = 3
"""How many schemes, or reasons, are spelled out in one place."""

_INDEX = re.compile(r"(?:^|(?<=\.)|(?<=expert_))([0-9]{1,9})(?=\.|$)")
_LONGEST_INDICES = 16
_LONGEST_REASON = 56
_FLOAT_ROWS = 5


def layers_text(kinds: Sequence[str | None]) -> str:
    """A sentence that counts layers by kind. None stands for a float one."""
    parts = [f"{count} in {kind}" for kind, count in Counter(filter(None, kinds)).most_common()]
    return f"Layers: {', '.join([*parts, f'{kinds.count(None)} float'])}."


def saving_text(before: int, after: int) -> str:
    return f"{size_text(before)} -> {size_text(after)} ({1 - after / max(before, 1):.0%} saved)"


def size_text(nbytes: int) -> str:
    return f"{nbytes / 2**20:.1f} MiB" if nbytes >= 2**20 else f"{nbytes / 2**10:.1f} KiB"


def short_schemes(layers: Sequence[LayerReport]) -> list[str | None]:
    """The scheme of each layer, or only its type, such as "int4", if there are many schemes."""
    schemes = [layer.scheme for layer in layers]
    is_many = len(set(filter(None, schemes))) > FEW
    return [scheme.partition("-")[0] if scheme and is_many else scheme for scheme in schemes]


def layer_table(layers: Sequence[LayerReport]) -> list[str]:
    """A row for each kind of layer on each backend. Long reasons follow it as numbered notes."""
    groups: dict[object, list[LayerReport]] = {}
    for layer in layers:
        groups.setdefault((_kind(layer.name), layer.backend or layer.reason), []).append(layer)
    notes: dict[str, int] = {}
    rows = [("layer", "count", "scheme", "backend", "size", "why")]
    for group in groups.values():
        name = _folded([layer.name for layer in group]) or "(model)"
        size = size_text(sum(layer.nbytes for layer in group))
        why = _why(group, notes)
        rows.append((name, str(len(group)), _schemes(group), group[0].backend or "-", size, why))
    return [*_aligned(rows), *(f"[{number}] {reason}" for reason, number in notes.items())]


def float_table(tensors: Iterable[tuple[str, int]]) -> list[str]:
    """The kinds of tensor that take the most memory, given the name and the bytes of each."""
    groups: dict[object, dict[str, int]] = {}
    for name, nbytes in tensors:
        groups.setdefault(_kind(name), {})[name] = nbytes
    largest = sorted(groups.values(), key=lambda group: -sum(group.values()))[:_FLOAT_ROWS]
    rows = [(_folded(list(g)), str(len(g)), size_text(sum(g.values()))) for g in largest]
    return _aligned([("largest float tensors", "count", "size"), *rows])


def _schemes(group: Sequence[LayerReport]) -> str:
    if len({layer.scheme for layer in group}) == 1:
        return group[0].scheme or "float"
    counts = sorted(Counter(map(str, short_schemes(group))).items())
    return ", ".join(f"{count} {scheme}" for scheme, count in counts)


def _why(group: Sequence[LayerReport], notes: dict[str, int]) -> str:
    """The group's one short reason, or else the numbers that its reasons get in ``notes``."""
    reasons = list(dict.fromkeys(layer.reason for layer in group))
    if len(reasons) == 1 and len(reasons[0]) <= _LONGEST_REASON:
        return reasons[0]
    numbers = [f"[{notes.setdefault(reason, len(notes) + 1)}]" for reason in reasons[:FEW]]
    more = [f"and {len(reasons) - FEW} more in .layers"] if len(reasons) > FEW else []
    return " ".join([*numbers, *more])


def _kind(name: str) -> tuple[str, ...]:
    """The parts of a name around its indices, which are the same in every repeated block."""
    return tuple(_INDEX.split(name)[::2])


def _folded(names: Sequence[str]) -> str:
    """One name for several of a kind, as in ``layers.{0,2-5}.mlp``.

    Indices become ``*`` if they are too scattered to list, or would stand for other names too.
    """
    if len(names) == 1:
        return names[0]
    columns = [set(map(int, column)) for column in zip(*map(_INDEX.findall, names), strict=True)]
    is_exact = math.prod(map(len, columns)) == len(names)
    texts = (_indices(sorted(column), is_exact) for column in columns)
    return _INDEX.sub(lambda _: next(texts), names[0])


def _indices(values: Sequence[int], is_exact: bool) -> str:
    if len(values) == 1:
        return str(values[0])
    runs = [[v for _, v in run] for _, run in groupby(enumerate(values), lambda p: p[1] - p[0])]
    text = ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"{{{text}}}" if is_exact and len(text) <= _LONGEST_INDICES else "*"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
