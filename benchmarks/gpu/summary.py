"""Turn the JSON of test_layers.py into speed-ups over fp16: ``python summary.py FILE...``."""

import json
import sys
from pathlib import Path

CARD = "H100"
TARGETS = {1: 2.0, 16: 1.6, 4096: 0.85}
"""By rows: the least speed-up of the triton backend at 8192x8192 on an H100, in kernel time."""


def speedups(paths):
    """{(mode, k, n, m): {name: (microseconds, speed-up over fp16 in the same file)}}."""
    table = {}
    for path in paths:
        times = {}
        for entry in json.loads(Path(path).read_text())["benchmarks"]:
            info = entry["extra_info"]
            case = times.setdefault((info["mode"], info["k"], info["n"], info["m"]), {})
            case[info["name"]] = entry["stats"]["median"] / info["calls"] * 1e6
        for key, case in times.items():
            for name, time in case.items() if "fp16" in case else ():
                table.setdefault(key, {}).setdefault(name, (time, case["fp16"] / time))
    return table


def render(table):
    names = list(dict.fromkeys(name for case in table.values() for name in case if name != "fp16"))
    lines = [" | ".join(["| mode | layer | rows | fp16 µs", *names]) + " |"]
    lines.append("|---" * (4 + len(names)) + "|")
    for (mode, k, n, m), case in sorted(table.items()):
        ratios = [f"{case[name][1]:.2f}" if name in case else "-" for name in names]
        lines.append(f"| {mode} | {k}->{n} | {m} | {case['fp16'][0]:.1f} | {' | '.join(ratios)} |")
    lines += ["", f"Targets (8192->8192, kernel time), which only an {CARD} must meet:"]
    lines += [f"- {text}" for text, _ in verdicts(table)]
    return "\n".join(lines)


def verdicts(table):
    """A line for each target, and whether it was met."""
    for m, target in TARGETS.items():
        found = table.get(("kernel", 8192, 8192, m), {}).get("triton")
        met = found is not None and found[1] >= target
        verdict = f"{found[1]:.2f}, {'met' if met else 'MISSED'}" if found else "not measured"
        yield f"{m} rows, {target} times fp16: {verdict}", met


def judge(paths):
    """The outcome, as run.py words a stage's. A target that was not measured is missed."""
    entries = (e for path in paths for e in json.loads(Path(path).read_text())["benchmarks"])
    cards = {entry["extra_info"]["card"] for entry in entries}
    if not cards:
        return "failed: nothing was timed"
    if not any(CARD in card for card in cards):
        return f"skipped: they are set for an {CARD}, and this ran on {', '.join(sorted(cards))}"
    missed = [text for text, met in verdicts(speedups(paths)) if not met]
    return f"failed: {'; '.join(missed)}" if missed else "passed"


if __name__ == "__main__":
    outcome = judge(sys.argv[1:])
    print(f"{render(speedups(sys.argv[1:]))}\n\ntargets: {outcome}")
    sys.exit(outcome.startswith("failed"))
