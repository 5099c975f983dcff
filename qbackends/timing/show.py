"""Timings as the rows of a table, as JSON and as a plot."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .cases import FLOAT
from .measure import Timing

FORMAT = 1
"""The version of the JSON report."""
COLUMNS = ("scheme", "layer", "rows", "backend", "ms a call", "times float", "of bandwidth")


def records(timings: Sequence[Timing], bandwidth: float) -> list[dict[str, Any]]:
    return [
        {
            "scheme": str(each.case.spec.scheme),
            "inputs": each.case.spec.in_features,
            "outputs": each.case.spec.out_features,
            "rows": each.case.rows,
            "backend": each.contender,
            "seconds": each.seconds,
            "speedup": each.speedup,
            "weight_bytes": each.weight_bytes,
            "bandwidth_share": each.seconds and (each.weight_bytes or 0) / each.seconds / bandwidth,
            "refusal": each.refusal,
        }
        for each in timings
    ]


def cells(record: dict[str, Any]) -> list[str]:
    """A record that has a time, under ``COLUMNS``."""
    case = [record["scheme"], f"{record['inputs']}x{record['outputs']}", str(record["rows"])]
    figures = [f"{1e3 * record['seconds']:.3f}", f"{record['speedup']:.2f}"]
    named = case if record["backend"] == FLOAT else [""] * len(case)
    return [*named, record["backend"], *figures, f"{record['bandwidth_share']:.0%}"]


def plot(timings: Sequence[Timing], path: Path) -> None:
    """A panel for each layer, with each backend's speed-up over float against the rows."""
    from matplotlib.figure import Figure

    specs = list(dict.fromkeys(each.case.spec for each in timings))
    names = list(dict.fromkeys(each.contender for each in timings))
    columns = min(3, len(specs))
    lines = -(-len(specs) // columns)
    figure = Figure((5 * columns, 3.6 * lines), layout="constrained")
    for place, spec in enumerate(specs, 1):
        axes = figure.add_subplot(lines, columns, place, xscale="log")
        timed = [each for each in timings if each.case.spec == spec and each.speedup]
        for colour, name in enumerate(names):
            if points := sorted((t.case.rows, t.speedup) for t in timed if t.contender == name):
                style = "k--" if name == FLOAT else f"C{colour % 10}o-"
                axes.plot(*zip(*points, strict=True), style, label=name.replace("$", r"\$"))
        rows = sorted({each.case.rows for each in timed})
        axes.set(title=str(spec), xlabel="rows", ylabel="times as fast as float")
        axes.set_xticks(rows, map(str, rows))
        axes.set_xticks([], minor=True)
        axes.set_ylim(bottom=0)
        axes.legend()
    figure.savefig(path)
