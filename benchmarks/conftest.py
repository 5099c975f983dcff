from pathlib import Path

import pytest

from .cpu import tables
from .cpu.race import Race

RECORDS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption(
        "--text",
        type=Path,
        default=Path(__file__).resolve().parents[2] / "shared/data/wikitext2-test.txt",
        help="the raw test split of WikiText-2, on which quality is scored",
    )
    parser.addoption(
        "--blocks", type=int, default=22, help="the large model's depth; 22 makes it 1.2B"
    )


@pytest.fixture
def race(benchmark, request):
    """Times contenders in turns. What it finds goes into the benchmark's ``extra_info``."""
    request.config.stash.setdefault(RECORDS, []).append(benchmark.extra_info)
    return Race(benchmark)


def pytest_terminal_summary(terminalreporter, config):
    for record in config.stash.get(RECORDS, []):
        if record.get("figures"):
            terminalreporter.section(record["title"])
            terminalreporter.line(tables.figures([record]))
    if targets := tables.targets(config.stash.get(RECORDS, [])):
        terminalreporter.section("targets")
        terminalreporter.line(targets)
