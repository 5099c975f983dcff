"""The conditions under which every check runs, and what its end means."""

import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from qbackends import QuantWarning

from . import settings
from .catalog import Check
from .results import Job, Result, gist
from .subject import Failure, Tally, require

_MACHINERY = {"_pytest", "pluggy", "hypothesis", "concurrent", "contextlib.py"}


class Declined(pytest.skip.Exception):  # type: ignore[name-defined]
    """A check ran no case. pytest shows a skip, which is never a pass."""


@contextmanager
def guarded(subject: Tally) -> Iterator[None]:
    """Run a check on one thread. It passes only if its subject really ran, and changed nothing."""
    __tracebackhide__ = True
    with settings.threads(1), torch.no_grad(), torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # The core answers a failed call from elsewhere and warns. Here that must not pass.
        warnings.filterwarnings("error", "(?s).*(failed|automatically)", QuantWarning)
        with settings.kept() as changed:
            yield
    require(not changed, f"it changed {' and '.join(changed)} for the whole process")
    if not subject.cases:
        raise Declined(f"declined: {next(iter(subject.declined), 'it accepted no layer')}")


def execute(check: Check, subject: Tally, job: Job) -> Result:
    """Run a check outside pytest's own protocol."""
    error = None
    try:
        with guarded(subject):
            check.test(subject, *[job.check.partition("/")[2]] * bool(check.each))
    except (Exception, SystemExit, pytest.skip.Exception) as raised:
        error = raised
    return result_of(job, subject, error, 0)


def result_of(job: Job, subject: Tally, error: BaseException | None, seconds: float) -> Result:
    result = Result(job, "passed", "", subject.cases, subject.declined, subject.notes, seconds)
    if isinstance(error, Declined):
        result.status, result.message = "declined", str(error).removeprefix("declined: ")
    elif isinstance(error, pytest.skip.Exception):
        result.status, result.message = "skipped", str(error)
    elif error is not None:
        text = explain(error)
        result.status, result.message = "failed", f"{subject.current}: {text}".removeprefix(": ")
        result.cause = gist(text.removeprefix("raised ").partition("\n")[0])
    return result


def explain(error: BaseException) -> str:
    """A check's own message, or else the first exception and the frames outside this suite."""
    if isinstance(error, Failure):
        return str(error)
    while error.__cause__ is not None:
        error = error.__cause__
    frames = traceback.extract_tb(error.__traceback__)
    foreign = [frame for frame in frames if not is_machinery(frame.filename)]
    lines = "".join(traceback.format_list(foreign[-8:] or frames[-2:])).rstrip()
    return f"raised {type(error).__name__}: {error}\n{lines}"


def is_machinery(file: str) -> bool:
    path = Path(file)
    return path.is_relative_to(Path(__file__).parent) or bool(_MACHINERY & {*path.parts})
