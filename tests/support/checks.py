"""Run one conformance check in this process, on a class that need not be installed."""

import pytest
import torch

from qbackends_conformance.catalog import checks_of
from qbackends_conformance.outcome import guarded, result_of
from qbackends_conformance.results import PART_TOPICS, Job
from qbackends_conformance.subject import Part, Subject


def run_check(part, name, **options):
    kind = topic if (topic := name.partition("/")[0]) in PART_TOPICS else "backend"
    subject = (Subject if kind == "backend" else Part)(part, torch.device("cpu"), **options)
    found, error = checks_of(part, kind)[name], None
    try:
        with guarded(subject):
            found.test(subject, *[name.partition("/")[2]] * bool(found.each))
    except (Exception, SystemExit, pytest.skip.Exception) as raised:
        error = raised
    return result_of(Job(part.name, "cpu", name, "ran"), subject, error, 0)
