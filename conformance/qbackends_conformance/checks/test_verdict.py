"""Each subject's verdict, for plain pytest. The command works it out from all the results."""

import pytest
import torch

from .. import survey
from ..results import Run
from ..subject import Subject


def test_verdict(name: str, conformance_run: Run) -> None:
    """Skips alone are no pass: a backend that was named must have run."""
    run = conformance_run
    if name in run.survey.problems:
        pytest.fail(run.survey.problems[name], pytrace=False)
    jobs = [job for job in run.survey.jobs if job.backend == name]
    word, why = run.verdict(name)
    if len(run.of(name)) < len(jobs):  # other processes ran some of its checks, or none did
        kind, found = survey.find(name)
        devices = map(torch.device, {job.device for job in jobs})
        if kind != "backend" or any(Subject(found, device).formats() for device in devices):
            return
        word, why = "failed" if run.options.named else "declined", "it accepts no layer"
    if word == "failed":
        pytest.fail(f"{name} failed ({why})", pytrace=False)
    if word == "declined":
        pytest.skip(f"{name} declined ({why})")
