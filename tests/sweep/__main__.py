"""Try every causal and sequence-to-sequence family in transformers: ``python tests/sweep``."""

import argparse
import gc
import json
import resource
import sys
import warnings
from collections import Counter
from dataclasses import asdict
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "support"))

import page
import torch
import transformers
from families import TASKS

from checks import NO_FLOAT, Result, check

FLOOR = 0.97
MEMORY_LIMIT = 6 << 30


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="model types; the default is all")
    parser.add_argument("--results", type=Path, help="a JSON file that keeps results between runs")
    parser.add_argument("--failed", action="store_true", help="skip what passed in --results")
    parser.add_argument("--write", type=Path, help="the page whose results to replace")
    parser.add_argument("--trace", action="store_true", help="print each failure's traceback")
    options = parser.parse_args()
    every = [(family, task) for task, families in TASKS.items() for family in families]
    if unknown := set(options.families) - {family for family, _ in every}:
        parser.error(f"transformers has no such family: {', '.join(sorted(unknown))}")
    results = {}
    if options.results and options.results.exists():
        rows = json.loads(options.results.read_text())
        results = {(row["family"], row["task"]): Result(**row) for row in rows}

    _prepare()
    for key in every:
        passed = options.failed and key in results and results[key].verdict == "passes"
        if passed or (options.families and key[0] not in options.families):
            continue
        result = results[key] = check(*key)
        print(*key, result.verdict, *result.notes, sep=" | ", flush=True)
        print(result.trace * options.trace, end="")
        if options.results:
            options.results.write_text(json.dumps([asdict(row) for row in results.values()]))

    rows = [results[key] for key in sorted(every) if key in results]
    print(page.summary(rows))
    if options.write:
        if len(rows) < len(every):
            parser.error("--write needs a result for every family")
        page.write(options.write, rows)
    counts = Counter(row.verdict for row in rows)
    enough = counts["passes"] >= FLOOR * max(len(rows) - counts[NO_FLOAT], 1)
    return 0 if enough and not counts["wrong"] and not counts["crashes"] else 1


def _prepare():
    # A size that the rules miss must fail its own family, not exhaust the machine.
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    gc.freeze()


sys.exit(main())
