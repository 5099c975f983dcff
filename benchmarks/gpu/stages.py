"""The stages that are pytest files: their processes, and what their results come to."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import summary
from outputs import Outcome
from processes import Job

HERE = Path(__file__).resolve().parent


def pytest_job(stem: Path, tests: str, *options: str) -> Job:
    """``tests`` is a file of this folder, or one test in it."""
    arguments = ["-m", "pytest", HERE / tests, "-v", "-rs", "--tb=short"]
    arguments += ["-p", "no:cacheprovider", "-p", "pytest_benchmark.plugin", "--benchmark-quiet"]
    return Job(stem, [*arguments, f"--results={stem}.jsonl", f"--basetemp={stem}-tmp", *options])


def timing_job(stem: Path, tests: str, *options: str) -> Job:
    return pytest_job(stem, tests, f"--benchmark-json={stem}.json", *options)


def _results(job: Job) -> dict[str, dict[str, Any]]:
    """Each test's last whole line, as conftest.py wrote it."""
    path = job.file(".jsonl")
    rows = path.read_text().split("\n")[:-1] if path.exists() else []
    return {test["name"]: test for test in map(json.loads, rows)}


def checked(jobs: Sequence[Job], listed: bool = True) -> Outcome:
    """Passed if each process ran to its end and passed a test. ``listed`` gives a line a test."""
    lines, failures, passed = [], {}, True
    for job in jobs:
        tests = _results(job)
        failed = {name: t["message"] for name, t in tests.items() if t["outcome"] == "failed"}
        failures |= failed
        for name, test in tests.items():
            if test["outcome"] == "skipped":
                lines.append(f"- {name if listed else job.stem.name}: {test['message']}")
            elif listed or test["outcome"] == "unfinished":
                figures = "".join(f", {key} {value:.3g}" for key, value in test["figures"])
                lines.append(f"- {name}: {test['outcome']}{figures}")
        if job.running() or job.process is None:
            lines.append(f"- {job.stem.name}: {job.state}")
        elif job.state != "passed" and not (failed and job.state == "exit status 1"):
            failures[job.stem.name] = job.problem()
        passed &= job.state == "passed" and any(t["outcome"] == "passed" for t in tests.values())
    return Outcome(passed, "\n".join(dict.fromkeys(lines)), failures)


def timed(stage: str, jobs: Sequence[Job]) -> Outcome:
    """As ``checked``, with the figures and targets of the last job."""
    outcome = checked(jobs, listed=False)
    entries = [test["timing"] for test in _results(jobs[-1]).values() if "timing" in test]
    text, verdict = summary.judge(stage, entries)
    passed = outcome.passed and not verdict.startswith("failed")
    return Outcome(passed, f"{text}\n{outcome.text}".strip(), outcome.failures)
