"""Writes the sweep's results into the page of model families."""

import textwrap
from collections import Counter

import torch
import transformers

from checks import NO_FLOAT

MARK = "<!-- The sweep writes everything below. -->"


def write(path, rows):
    """Replace what follows the mark in the page at ``path``."""
    head = path.read_text(encoding="utf-8").partition(MARK)[0]
    passed = [row for row in rows if row.verdict == "passes"]
    parts = [summary(rows), _distances(passed), *_lists(passed), "### Exceptions", _table(rows)]
    path.write_text("\n\n".join([head + MARK, *parts]) + "\n", encoding="utf-8")


def summary(rows):
    counts = Counter(row.verdict for row in rows)
    running = len(rows) - counts[NO_FLOAT]
    return (
        f"With transformers {transformers.__version__} and torch {torch.__version__}, {running} of "
        f"{len(rows)} model classes run in float.\nOf those, {counts['passes']} pass "
        f"({counts['passes'] / max(running, 1):.1%}), {counts['refused']} are refused with a "
        f"message, {counts['crashes']} crash and {counts['wrong']} are silently wrong."
    )


def _distances(passed):
    from_float = max((row.from_float or 0 for row in passed), default=0)
    from_twin = max((row.from_twin or 0 for row in passed), default=0)
    return (
        f"Among those that pass, int8 is at most {from_float:.1%} from the float model, and int4 "
        f"is at most {from_twin:.0e} from its twin."
    )


def _lists(passed):
    """A heading and a list of families for each format that ``save`` chose."""
    for chosen, _ in Counter(row.int4_format for row in passed).most_common():
        names = ", ".join(_name(row) for row in passed if row.int4_format == chosen)
        yield f"### Pass, and int4 saves as `{chosen}`"
        yield textwrap.fill(f"{names}.", 100, break_on_hyphens=False)


def _table(rows):
    """The classes that do not pass, that have a note, or that are not wholly quantized."""
    lines = ["| family | result | quantized | notes |", "| --- | --- | --- | --- |"]
    for row in rows:
        share = "" if row.quantized is None else f"{row.quantized:.0%}"
        if row.verdict != "passes" or row.notes or share != "100%":
            notes = "; ".join(note.partition(". ")[0] for note in row.notes).replace("|", "/")
            lines.append(f"| {_name(row)} | {row.verdict} | {share} | {notes} |")
    return "\n".join(lines)


def _name(row):
    return row.family if row.task == "causal" else f"{row.family} ({row.task})"
