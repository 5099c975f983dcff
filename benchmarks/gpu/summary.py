"""Turn the benchmarks' JSON into tables, and judge the targets: ``python summary.py FILE...``."""

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

CARD = "H100"
TARGETS = {1: 2.0, 16: 1.6, 4096: 0.85}
"""By rows: the least speed-up of the triton backend at 8192x8192 on an H100, in kernel time."""
DECODING_TARGETS = {"eager": 1.0, "graphs": 1.8}
"""By mode: the least speed-up of int4 over float16 in decoding."""

Entry = dict[str, Any]
Figures = tuple[list[str], list[tuple[str, float, float | None]]]
"""Lines of Markdown; and each target's name, its least value, and what was measured."""


def read(paths: Iterable[Path | str]) -> list[Entry]:
    """Each benchmark's ``extra_info``, with its median in seconds."""
    files = (json.loads(Path(path).read_text())["benchmarks"] for path in paths)
    return [e["extra_info"] | {"median": e["stats"]["median"]} for file in files for e in file]


def kernels(entries: Sequence[Entry]) -> Figures:
    times: dict[tuple[int, int, int], dict[str, dict[str, float]]] = {}
    for e in entries:
        modes = times.setdefault((e["k"], e["n"], e["m"]), {})
        modes.setdefault(e["mode"], {})[e["name"]] = e["median"] / e["calls"] * 1e6

    def speedup(case: dict[str, float], name: str) -> float | None:
        return case["fp16"] / case[name] if {"fp16", name} <= case.keys() else None

    names = ("triton", "torch_int4", "bitsandbytes")
    rows, notes = [], []
    for (k, n, m), modes in times.items():
        cases = [modes.get(mode, {}) for mode in ("kernel", "eager")]
        if any(cases):
            cells = [" / ".join(_number(case.get("fp16"), 1) for case in cases)]
            cells += [" / ".join(_number(speedup(c, name)) for c in cases) for name in names]
            rows.append([f"{k}->{n}", str(m), *cells])
        for mode, case in modes.items():
            others = [n for n in case if n != "fp16" and (n not in names or case not in cases)]
            if others:
                ratios = ", ".join(f"{name} {_number(speedup(case, name))}" for name in others)
                notes.append(f"- {k}->{n}, {m} rows, {mode}: {ratios}")
    lines = ["Speed-ups over fp16, as kernel / eager.", ""]
    lines += [*_table(["layer", "rows", "fp16 µs", *names], rows), "", *notes]
    square = {m: times.get((8192, 8192, m), {}).get("kernel", {}) for m in TARGETS}
    return lines, [(f"{m} rows", TARGETS[m], speedup(square[m], "triton")) for m in TARGETS]


def generate(entries: Sequence[Entry]) -> Figures:
    rows = [
        [e["mode"], name, _number(rate, 1), _number(e["seconds"][name])]
        for e in entries
        for name, rate in e["rates"].items()
    ]
    ratios = {
        e["mode"]: e["rates"]["int4"] / e["rates"]["fp16"]
        for e in entries
        if {"int4", "fp16"} <= e["rates"].keys()
    }
    lines = [*_table(["mode", "model", "decoding tokens/s", "whole call, s"], rows), ""]
    return lines, [(mode, least, ratios.get(mode)) for mode, least in DECODING_TARGETS.items()]


def judge(stage: str, entries: Sequence[Entry]) -> tuple[str, str]:
    """A stage's text, and the verdict on its targets. One that was not measured is missed."""
    if not entries:
        return "targets: failed: nothing was timed", "failed: nothing was timed"
    lines, targets = {"kernels": kernels, "generate": generate}[stage](entries)
    missed = []
    for name, least, found in targets:
        met = found is not None and found >= least
        word = "not measured" if found is None else f"{found:.2f}, {'met' if met else 'MISSED'}"
        lines.append(f"- target for {name}, {least} times fp16: {word}")
        missed += [] if met else [name]
    verdict = f"failed: {', '.join(missed)}" if missed else "passed"
    if CARD not in (card := entries[0]["card"]):
        verdict = f"skipped: they are set for an {CARD}, and this ran on {card}"
    return "\n".join([*lines, f"- targets: {verdict}"]), verdict


def _number(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)]


def main(paths: Sequence[str]) -> bool:
    """Print the tables of the stages that the files hold. Gives whether a target failed."""
    stages: dict[str, list[Entry]] = {}
    for entry in read(paths):
        stages.setdefault("generate" if "rates" in entry else "kernels", []).append(entry)
    judged = [judge(*stage) for stage in (stages or {"kernels": []}).items()]
    print("\n\n".join(text for text, _ in judged))
    return any(verdict.startswith("failed") for _, verdict in judged)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
