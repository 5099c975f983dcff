from pathlib import Path

import pytest

from .cpu import tables
from .cpu.race import Race

RECORDS = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption(
        "--text",
        type=Path,
        default=Path(__file__).resolve().parents[2] / "shared/data/wikitext2-test.txt",
        help="the raw test split of WikiText-2, on which quality is scored",
    )
    parser.addoption(
        "--files",
        type=Path,
        help="where the budget benchmarks keep their models and scores, instead of pytest's cache",
    )
    parser.addoption("--page", type=Path, help="write the performance page to this file")


@pytest.fixture
def race(benchmark, request):
    """Times contenders in turns. What it finds goes into the benchmark's ``extra_info``."""
    name = f"{request.path.stem}::{request.node.name}"
    request.config.stash.setdefault(RECORDS, {})[name] = benchmark.extra_info
    return Race(benchmark)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Judge each race as part of its test. In the fixture's teardown, the test would pass first."""
    result = yield
    if race := pyfuncitem.funcargs.get("race"):
        race.judge()
    return result


def pytest_terminal_summary(terminalreporter, config):
    records = {k: v for k, v in config.stash.get(RECORDS, {}).items() if v.get("figures")}
    for record in records.values():
        terminalreporter.section(record["title"])
        terminalreporter.line("\n".join([tables.figures([record]), *record["notes"]]))
    if targets := tables.targets(records.values()):
        terminalreporter.section("targets")
        terminalreporter.line(targets)
    if records and (path := config.getoption("page")):
        from .cpu import page  # only this needs matplotlib

        page.write(path, records)
