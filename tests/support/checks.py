"""Run one conformance check in this process, on a class that need not be installed."""

import torch

from qbackends_conformance.catalog import checks_of
from qbackends_conformance.outcome import execute
from qbackends_conformance.results import PART_TOPICS, Job
from qbackends_conformance.subject import Part, Subject


def run_check(part, name, **options):
    kind = topic if (topic := name.partition("/")[0]) in PART_TOPICS else "backend"
    subject = (Subject if kind == "backend" else Part)(part, torch.device("cpu"), **options)
    return execute(checks_of(part, kind)[name], subject, Job(part.name, "cpu", name, "ran"))
