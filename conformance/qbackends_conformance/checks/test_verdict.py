"""Each subject's verdict, for plain pytest. The command works it out from all the results."""

from collections.abc import Callable
from dataclasses import replace

import pytest

from .. import survey
from ..catalog import FIRST, checks_of
from ..outcome import execute
from ..results import BAD, Job, Run
from ..subject import Tally


def test_verdict(name: str, conformance_run: Run, subject_for: Callable[[Job], Tally]) -> None:
    """Skips alone are no pass: a backend that was named must have run."""
    run = conformance_run
    if name in run.survey.problems:
        pytest.fail(run.survey.problems[name], pytrace=False)
    jobs = [job for job in run.survey.jobs if job.backend == name]
    if len(run.of(name)) < len(jobs):
        # Other processes ran some of its checks, or none did. So this one runs them until one does.
        run, checks = replace(run, results=[]), checks_of(*survey.find(name)[::-1])
        for job in sorted(jobs, key=lambda job: job.check == FIRST):
            run.results.append(result := execute(checks[job.check], subject_for(job), job))
            if result.status in BAD or (result.status == "passed" and job.mode != "compiled"):
                break
    word, why = run.verdict(name)
    if word == "failed":
        pytest.fail(f"{name} failed ({why})", pytrace=False)
    if word == "declined":
        pytest.skip(f"{name} declined ({why})")
