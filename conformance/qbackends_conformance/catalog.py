"""The list of checks, and how one of them is run."""

import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from qbackends import QuantWarning

from . import settings
from .results import Job, Result
from .subject import Failure, Skip, Subject, require

Body = Callable[[Subject], None]


@dataclass(frozen=True)
class Check:
    """``kernel``: it is repeated for each variant. ``mode``: set if it does not run the kernels."""

    name: str
    body: Body
    kernel: bool = False
    mode: str | None = None


CHECKS: dict[str, Check] = {}


def check(topic: str, *, kernel: bool = False) -> Callable[[Body], Body]:
    """Register a function as the check "topic/its-name"."""

    def register(body: Body) -> Body:
        name = f"{topic}/{body.__name__.replace('_', '-')}"
        CHECKS[name] = Check(name, body, kernel)
        return body

    return register


def execute(found: Check, subject: Subject, job: Job) -> Result:
    """Run a check in this process. It passes only if the backend really ran."""
    start = time.perf_counter()
    status, message = "passed", ""
    try:
        with threads(1), torch.no_grad(), torch.random.fork_rng([]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # The core answers a failed call from elsewhere and warns. Here that must not pass.
            warnings.filterwarnings("error", "(?s).*(failed|automatically)", QuantWarning)
            with settings.kept() as changed:
                found.body(subject)
        require(not changed, f"it changed {' and '.join(changed)} for the whole process")
        if not subject.cases:
            status, message = "declined", next(iter(subject.declined), "it accepted no layer")
    except Skip as reason:
        status, message = "skipped", str(reason)
    except Failure as error:
        status, message = "failed", f"{subject.current}: {error}"
    except (Exception, SystemExit) as error:
        frames = "".join(traceback.format_tb(error.__traceback__)[-4:]).rstrip()
        status = "failed"
        message = f"{subject.current}: raised {type(error).__name__}: {error}\n{frames}"
    seconds = time.perf_counter() - start
    message = message.removeprefix(": ")
    return Result(job, status, message, subject.cases, subject.declined, subject.notes, seconds)


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Run torch on so many threads. Small layers are quickest, and repeat exactly, on one."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def poisoned() -> Iterator[None]:
    """Make ``torch.empty`` return NaNs, so that a value that is read but never written shows."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
