"""Skip without a GPU, and record each result at once, so that a crash or a kill loses none."""

import json
from pathlib import Path

import pytest
import torch

from .machine import REHEARSAL, release


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="append a line of JSON here for each result")
    parser.addoption("--gate", type=Path, help="once warm, write `ready` here and wait for `go`")


def record(item, outcome, message=""):
    if path := item.config.getoption("results", None):
        name = item.name.removeprefix("test_")
        row = {"name": name, "outcome": outcome, "message": message}
        # pytest-benchmark writes nothing until the end, nor then if a round was interrupted.
        benchmark = (item.funcargs or {}).get("benchmark")
        if benchmark and benchmark.stats is not None and not benchmark.has_error:
            row["timing"] = benchmark.extra_info | {"median": benchmark.stats["median"]}
        with path.open("a") as file:
            print(json.dumps(row | {"figures": item.user_properties}), file=file)


def pytest_runtest_setup(item):
    record(item, "unfinished")
    if not REHEARSAL and not torch.cuda.is_available():
        pytest.skip("these need a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped:
        record(item, "skipped", report.longrepr[2])
    elif report.failed:
        frame = call.excinfo.traceback[-1]
        place = f"{Path(frame.path).name}:{frame.lineno + 1}"
        record(item, "failed", f"({place}) {call.excinfo.exconly()}")
    elif call.when == "call":
        record(item, "passed")
    return report


@pytest.fixture
def tidy():
    yield
    release()
