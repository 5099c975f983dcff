"""Turn the JSON of test_layers.py into speed-ups over fp16: ``python summary.py FILE...``."""

import json
import sys
from pathlib import Path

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
    lines += ["", "Targets, which are set for an H100 (8192->8192, kernel time):"]
    for m, target in TARGETS.items():
        found = table.get(("kernel", 8192, 8192, m), {}).get("triton")
        verdict = "not measured"
        if found:
            verdict = f"{found[1]:.2f}, {'met' if found[1] >= target else 'MISSED'}"
        lines.append(f"- {m} rows, {target} times fp16: {verdict}")
    return "\n".join(lines)


if __name__ == "__main__":
    print(render(speedups(sys.argv[1:])))
