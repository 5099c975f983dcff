"""What is asked of a run and what comes of it. Plain data, passed between processes as JSON."""

import os
import re
import shlex
from dataclasses import dataclass, field
from functools import cache

TOPICS = (
    "shapes",
    "tolerance",
    "concurrency",
    "models",
    "hardware",
    "generation",
    "training",
    "modes",
    "compile",
    "copies",
    "offload",
    "sharding",
)
ESSENTIAL = TOPICS[:3]
"""A backend that declines the whole of one of these has shown too little to pass."""
BAD = ("failed", "crashed", "hung")
TIMEOUT = 60.0
LOADING = "loading the plugin "


@dataclass(frozen=True)
class Options:
    """``only`` holds topics and check names; ``timeout`` is the seconds that one case may take."""

    backends: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    full: bool = False
    seed: int = 0
    timeout: float = TIMEOUT


@dataclass(frozen=True)
class Job:
    """One check of one backend on one device. ``mode`` is "ran", "interpreted" or "compiled"."""

    backend: str
    device: str
    check: str
    mode: str

    @property
    def topic(self) -> str:
        return self.check.partition("/")[0]

    def command(self, options: Options) -> str:
        """The command that repeats this check alone."""
        words = ["qbackends", "conformance", "--backend", self.backend, "--device", self.device]
        words += ["--only", self.check]
        words += ["--full"] if options.full else []
        words += ["--seed", str(options.seed)] if options.seed else []
        interpret = os.environ.get("TRITON_INTERPRET") and self.mode == "interpreted"
        return ("TRITON_INTERPRET=1 " if interpret else "") + shlex.join(words)


@dataclass
class Result:
    """``status`` is "passed", "declined", "skipped", or one of ``BAD``.

    ``cases`` counts what was tried, and ``declined`` the layers refused, by reason.
    """

    job: Job
    status: str
    message: str = ""
    cases: int = 0
    declined: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0


@dataclass
class Survey:
    """What there is to run. ``problems`` holds the backends and plugins that cannot be loaded."""

    environment: dict[str, str] = field(default_factory=dict)
    backends: dict[str, str] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    jobs: list[Job] = field(default_factory=list)


@dataclass
class Run:
    """``incomplete``: it was stopped before its last job, so nothing in it has passed."""

    options: Options
    survey: Survey
    results: list[Result] = field(default_factory=list)
    incomplete: bool = False

    def of(self, backend: str) -> list[Result]:
        return [result for result in self.results if result.job.backend == backend]

    def verdict(self, backend: str) -> tuple[str, str]:
        """The word "passed", "failed", "declined" or "incomplete", and the reason for it."""
        results = self.of(backend)
        if backend in self.survey.problems:
            return "failed", self.survey.problems[backend]
        if bad := [result.job.topic for result in results if result.status in BAD]:
            return "failed", f"in {', '.join(dict.fromkeys(bad))}"
        if self.incomplete:
            total = sum(job.backend == backend for job in self.survey.jobs)
            return "incomplete", f"the run was stopped after {len(results)} of its {total} checks"
        passed = [result.job for result in results if result.status == "passed"]
        asked = {result.job.topic for result in results if result.status == "declined"}
        missing = [t for t in ESSENTIAL if t in asked and all(job.topic != t for job in passed)]
        if missing or not passed:
            ran = any(job.mode != "compiled" for job in passed)
            text = f"it ran nothing in {', '.join(missing)}" if ran else "it ran nothing"
            reasons = [reason for result in results for reason in result.declined]
            reasons += [result.message for result in results if result.message]
            word = "failed" if self.options.backends or ran else "declined"
            return word, f"{text}: {reasons[0]}" if reasons else text
        modes = [job.mode for job in passed]
        counts = [f"{modes.count(mode)} {mode}" for mode in dict.fromkeys(modes)]
        statuses = [result.status for result in results]
        counts += [f"{statuses.count(s)} {s}" for s in ("declined", "skipped") if s in statuses]
        return "passed", f"checks: {', '.join(counts)}"

    @property
    def passed(self) -> bool:
        verdicts = [self.verdict(backend)[0] for backend in self.survey.backends]
        return "passed" in verdicts and "failed" not in verdicts and not self.survey.problems


def tally(reasons: dict[str, int], reason: str, count: int = 1) -> None:
    """Count ``reason``, under an earlier one if they differ only in their sizes and schemes."""
    key = next((known for known in reasons if _gist(known) == _gist(reason)), reason)
    reasons[key] = reasons.get(key, 0) + count


@cache
def _gist(reason: str) -> str:
    return re.sub(r"\b(int\d|[nf][fp]4)[-\w]*|\d+", "#", reason)
