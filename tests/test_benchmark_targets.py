"""A benchmark fails when it misses a target. The seconds are given, so nothing here is timed."""

import json
import os
import tarfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

from helpers import run_python

ROOT = Path(__file__).parents[1]
GPU = ROOT / "benchmarks/gpu"
RACES = """
import pytest

@pytest.fixture
def run(race):
    def feed(**seconds):
        race.run("a race", {"ours": lambda: 1}, rounds=1)
        race.seconds = {name: [value] * 3 for name, value in seconds.items()}
        race.show("seconds", seconds)
        return race

    return feed

def test_faster(run):
    run(ours=1, rival=2).against("work", "ours", "rival", 2, "an excuse that is not needed")

def test_slower(run):
    race = run(ours=2, rival=1)
    race.against("slow work", "ours", "rival", 1)
    race.target("a later figure", 1, most=2)

def test_too_large(run):
    run(ours=1).target("size", 3, most=2)

def test_not_a_number(run):
    run(ours=1).target("size", float("nan"), most=2)

def test_no_rival(run):
    run(ours=1).against("work", "ours", "rival", 1)

def test_optional_rival(run):
    run(ours=1).against("work", "ours", "rival", 1, "it is not installed")

def test_optional_rival_and_no_ours(run):
    run(other=1).against("work", "ours", "rival", 1, "it is not installed")

def test_optional_rival_and_a_miss(run):
    race = run(ours=2, other=1)
    race.against("work", "ours", "rival", 1, "it is not installed")
    race.against("work", "ours", "other", 1)
"""


@pytest.fixture(scope="module")
def races(tmp_path_factory):
    """Runs RACES under the benchmarks' conftest.py. Gives the process and its folder."""
    pytest.importorskip("pytest_benchmark")
    folder = tmp_path_factory.mktemp("races")
    (folder / "test_races.py").write_text(RACES)
    options = ["-p", "benchmarks.conftest", f"--rootdir={folder}", f"--junitxml={folder}/junit.xml"]
    options += [f"--benchmark-json={folder}/figures.json", f"--benchmark-storage={folder}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTEST_XDIST_WORKER", raising=False)  # it would turn benchmarks off
        return run_python("-m", "pytest", folder, *options, path=ROOT), folder


@pytest.mark.parametrize(
    ("name", "outcome", "words"),
    [
        ("faster", None, None),
        ("slower", "failure", "ours over rival is 0.5, and must be at least 1"),
        ("too_large", "failure", "size is 3, and must be at most 2"),
        ("not_a_number", "failure", "size is nan"),
        ("no_rival", "failure", "ours over rival was not measured"),
        ("optional_rival", "skipped", "because it is not installed"),
        ("optional_rival_and_no_ours", "failure", "ours over rival was not measured"),
        ("optional_rival_and_a_miss", "failure", "ours over other is 0.5"),
    ],
)
def test_a_races_targets_decide_its_outcome(races, name, outcome, words):
    case = ElementTree.parse(races[1] / "junit.xml").find(f".//testcase[@name='test_{name}']")
    assert [child.tag for child in case] == ([outcome] if outcome else [])
    assert all(words in child.get("message") for child in case)


def test_a_race_that_fails_keeps_its_figures(races):
    result, folder = races
    assert result.returncode == 1
    assert "| slow work: ours over rival | at least 1 | 0.500 | **missed** |" in result.stdout
    assert "| a later figure | at most 2 | 1.00 | met |" in result.stdout
    saved = json.loads((folder / "figures.json").read_text())["benchmarks"]
    (slower,) = (entry["extra_info"] for entry in saved if entry["name"] == "test_slower")
    assert slower["figures"] == {"seconds": {"ours": 2, "rival": 1}}


@pytest.mark.parametrize(
    ("card", "speedups", "outcome"),
    [
        ("NVIDIA H100 80GB HBM3", {1: 2.1, 16: 1.7, 4096: 0.9}, "passed"),
        ("NVIDIA H100 80GB HBM3", {1: 2.1, 16: 1.5, 4096: 0.9}, "failed: 16 rows"),
        ("NVIDIA H100 80GB HBM3", {1: 2.1, 16: 1.7}, "failed: 4096 rows"),
        ("NVIDIA H100 80GB HBM3", {}, "failed: nothing was timed"),
        ("NVIDIA L4", {1: 1.0}, "skipped: they are set for an H100"),
    ],
)
def test_the_gpu_targets_decide_the_exit_status(tmp_path, card, speedups, outcome):
    layer = {"mode": "kernel", "k": 8192, "n": 8192, "calls": 1, "card": card}
    entries = [
        {"extra_info": layer | {"m": rows, "name": name}, "stats": {"median": seconds}}
        for rows, speedup in speedups.items()
        for name, seconds in (("fp16", speedup), ("triton", 1))
    ]
    (tmp_path / "times.json").write_text(json.dumps({"benchmarks": entries}))
    result = run_python(GPU / "summary.py", tmp_path / "times.json")
    assert f"targets: {outcome}" in result.stdout
    assert result.returncode == outcome.startswith("failed")


@pytest.mark.parametrize(
    ("speedups", "outcome"),
    [
        ({"eager": 1.0, "graphs": 1.9}, "passed"),
        ({"eager": 0.9, "graphs": 1.9}, "failed: eager"),
        ({"eager": 1.2, "graphs": 1.7}, "failed: graphs"),
        ({"eager": 1.2}, "failed: graphs"),
    ],
)
def test_the_decoding_targets_decide_the_exit_status(tmp_path, speedups, outcome):
    common = {"card": "NVIDIA H100 80GB HBM3", "seconds": {"fp16": 1, "int4": 1}}
    entries = [
        {
            "extra_info": common | {"mode": mode, "rates": {"fp16": 50, "int4": 50 * speedup}},
            "stats": {"median": 1},
        }
        for mode, speedup in speedups.items()
    ]
    (tmp_path / "times.json").write_text(json.dumps({"benchmarks": entries}))
    result = run_python(GPU / "summary.py", tmp_path / "times.json")
    assert f"targets: {outcome}" in result.stdout
    assert result.returncode == outcome.startswith("failed")


OVERRUNS = """
import time
from pathlib import Path

def test_timed(benchmark):
    benchmark.extra_info.update(mode="kernel", k=7, n=9, m=1, name="fp16", calls=1, card="a card")
    benchmark.pedantic(int)

def test_wrong():
    raise ValueError("the words of a failure")

def test_endless(benchmark):
    benchmark.pedantic(lambda: (Path("stuck").touch(), time.sleep(600)))
"""
STOPS = """
import sys, time
from pathlib import Path
import outputs, processes, stages

folder = Path(sys.argv[1])
job = stages.timing_job(folder / "slow", folder / "test_slow.py", "-p", "benchmarks.gpu.conftest")
job.start()
while job.running() and not (folder / "stuck").exists():
    time.sleep(0.1)
processes.run([job], 1, time.monotonic(), print)
print(outputs.render("a title", {"kernels": stages.timed("kernels", [job])}))
"""


def test_a_stage_that_overruns_keeps_what_it_has(tmp_path):
    pytest.importorskip("pytest_benchmark")
    (tmp_path / "test_slow.py").write_text(OVERRUNS)
    # A background job ignores SIGINT, and so would its children.
    heed = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    variables = {"QBACKENDS_REHEARSAL": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTEST_XDIST_WORKER", raising=False)
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        result = run_python("-c", heed + STOPS, tmp_path, path=GPU, **variables)
    for words in (
        "## kernels: NOT PASSED",
        "| 7->9 | 1 |",
        "ValueError: the words of a failure",
        "- endless: unfinished",
        "- slow: stopped before its end",
    ):
        assert words in result.stdout, result.stdout + result.stderr


def test_a_run_without_time_fails_and_leaves_two_files(tmp_path):
    arguments = ["--rehearse", "--stage", "generate", "--stage", "usage", "--seconds", 0]
    result = run_python(GPU / "run.py", *arguments, "--out", tmp_path)
    assert result.returncode == 1, result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["logs.tar.gz", "summary.md"]
    text = (tmp_path / "summary.md").read_text()
    assert "not a run on hardware" in text
    assert [line for line in text.splitlines() if line.endswith("PASSED")] == [
        "## usage: NOT PASSED",
        "## generate: NOT PASSED",
    ]
    with tarfile.open(tmp_path / "logs.tar.gz") as archive:
        assert "generate.log" in archive.getnames()


def test_the_summary_stays_short_however_much_fails():
    code = """
    from outputs import Outcome, render
    failures = {f"case {number}": f"message {number} " * 500 for number in range(300)}
    print(render("a title", {"usage": Outcome(False, "", failures)}), end="")
    """
    text = run_python("-c", code, path=GPU).stdout
    assert "- case 0: message 0" in text
    assert text.endswith("more, in logs.tar.gz\n")
    assert len(text) <= 9000
