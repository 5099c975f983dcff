"""What is asked of a run and what comes of it. Plain data, passed between processes as JSON."""

import os
import re
import shlex
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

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
    "format",
    "method",
)
PART_TOPICS = TOPICS[-2:]
"""The topics whose subject is not a backend. It is named after its topic, as in "format awq"."""
ESSENTIAL = (*TOPICS[:3], *PART_TOPICS)
"""A backend that declines the whole of one of these has shown too little to pass."""
BAD = ("failed", "crashed", "hung")
TIMEOUT = 60.0
CRASHES = 3
"""A subject is given up after this many crashes: each costs a new process."""
GIVEN_UP = "the backend was given up after it crashed or hung"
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
    formats: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()
    samples: tuple[str, ...] = ()

    @property
    def named(self) -> list[str]:
        """The subjects that were asked for. With none, every backend is tested."""
        parts = zip(PART_TOPICS, (self.formats, self.methods), strict=True)
        return [*self.backends, *(f"{kind} {name}" for kind, names in parts for name in names)]

    def arguments(self) -> list[str]:
        """The same options for pytest."""
        lists = {"backend": self.backends, "device": self.devices, "only": self.only}
        lists |= {"quant-format": self.formats, "quant-method": self.methods}
        lists |= {"quant-sample": self.samples}
        words = [f"--{flag}={value}" for flag, values in lists.items() for value in values]
        return [
            *words,
            f"--seed={self.seed}",
            f"--case-timeout={self.timeout}",
            *["--full"] * self.full,
        ]


def split_name(name: str) -> tuple[str, str]:
    """A subject's kind, "backend", "format" or "method", and its own name."""
    kind, _, own = name.partition(" ")
    return (kind, own) if own and kind in PART_TOPICS else ("backend", name)


def naming(options: Options, name: str) -> Options:
    """``options`` for one subject alone."""
    kind, own = split_name(name)
    lists: dict[str, Any] = {"backends": (), "formats": (), "methods": (), f"{kind}s": (own,)}
    lists["samples"] = options.samples if kind == "format" else ()
    return replace(options, **lists)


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

    @property
    def label(self) -> str:
        """Its id in pytest."""
        return f"{self.backend.replace(' ', '-')}-{self.device}-{self.check}-{self.mode}"

    def command(self, options: Options) -> str:
        """The command that repeats this check alone."""
        kind, name = split_name(self.backend)
        words = ["qbackends", "conformance", f"--{kind}", name, "--device", self.device]
        words += [
            word for path in options.samples if kind == "format" for word in ("--sample", path)
        ]
        words += ["--only", self.check]
        words += ["--full"] if options.full else []
        words += ["--seed", str(options.seed)] if options.seed else []
        interpret = os.environ.get("TRITON_INTERPRET") and self.mode == "interpreted"
        return ("TRITON_INTERPRET=1 " if interpret else "") + shlex.join(words)


@dataclass
class Result:
    """``status`` is "passed", "declined", "skipped", or one of ``BAD``.

    ``cases`` counts what was tried, and ``declined`` the layers refused, by reason. ``cause`` is
    the gist of a failure, which the message of any other failure with that cause contains.
    """

    job: Job
    status: str
    message: str = ""
    cases: int = 0
    declined: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    cause: str = ""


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
            word = "failed" if self.options.named or ran else "declined"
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
    key = next((known for known in reasons if gist(known) == gist(reason)), reason)
    reasons[key] = reasons.get(key, 0) + count


def shares_cause(first: Result, later: Result) -> bool:
    """Whether ``later`` quotes the cause of ``first``, and was not raised somewhere else."""
    is_quoted = bool(first.cause) and first.cause in gist(later.message)
    places = {_place(each.message) for each in (first, later)} - {None}
    return is_quoted and first.job.backend == later.job.backend and len(places) < 2


def _place(message: str) -> str | None:
    """The innermost frame of a traceback that is neither the core's nor torch's."""
    frames = re.findall(r'File "(.*?", line \d+)', message)
    own = [frame for frame in frames if not re.search(r"[/\\](qbackends|torch)[/\\]", frame)]
    return own[-1] if own else None


def by_cause(results: list[Result]) -> list[list[Result]]:
    """Failures in groups that share a cause. Each group's first is the one to show."""
    groups: list[list[Result]] = []
    for result in results:
        if group := next((group for group in groups if shares_cause(group[0], result)), None):
            group.append(result)
        else:
            groups.append([result])
    return groups


@cache
def gist(text: str) -> str:
    """``text`` without its schemes, features and numbers."""
    schemes = r"int\d|[nf][fp]4|i?q\d|e\dm\d|[mn][xv]fp4|fp8"
    text = re.sub(r"(?<=know the features) of .*", "", text)
    return re.sub(rf"\b({schemes})[-\w]*|-?\b(nan|inf)\b|-?\d[\d.]*(e[-+]\d+)?", "#", text)
