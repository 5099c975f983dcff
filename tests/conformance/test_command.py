"""The command and the pytest entry, on plugins installed by entry point."""

import json
import shlex
import signal
from xml.etree import ElementTree

import pytest

from qbackends_conformance.results import Job, Options, Result, Run, Survey, by_cause

COMMAND = ("-m", "qbackends", "conformance")
QUICK = ("--only", "tolerance/mixed-dtypes")


def backends(*names):
    return [word for name in names for word in ("--backend", name)]


def test_every_outcome_is_reported_and_the_others_still_run(python, tmp_path):
    names = ["crashes", "hangs", "ATenthOfAPercentOff", "declines", "chatty"]
    files = ["--json", "r.json", "--junit", "new/r.xml", "--markdown", "r.md"]
    done = python(*COMMAND, *backends(*names), *QUICK, "--timeout", 5, "--jobs", 2, *files)
    assert done.returncode == 1, done.stderr

    report = json.loads((tmp_path / "r.json").read_text())
    crashed, hung, wrong, declined, chatty = report["results"]
    assert [r["status"] for r in report["results"]] == [
        *("crashed", "hung", "failed", "declined", "passed")
    ]
    assert [report["backends"][name]["verdict"] for name in names] == ["failed"] * 4 + ["passed"]
    assert "SIGSEGV" in crashed["message"]
    assert "int8, 256->32, float32 on cpu, 3 rows" in crashed["message"]
    assert "planted_installed.py" in hung["message"]
    assert "values are wrong: at [" in wrong["message"]
    assert (declined["cases"], chatty["cases"]) == (0, 6)

    for text in (done.stdout, (tmp_path / "r.md").read_text()):
        assert "it ran nothing: it needs an abacus; fit one" in text
        assert f"torch {report['environment']['torch']}" in text
        assert report["environment"]["hardware"] in text
        assert wrong["repeat"] in text
    suites = ElementTree.parse(tmp_path / "new/r.xml").getroot()
    counts = [(suite.get("errors"), suite.get("failures")) for suite in suites]
    assert counts == [("1", "0"), ("1", "0"), ("0", "1"), ("0", "1"), ("0", "0")]

    again = python("-m", *shlex.split(wrong["repeat"]))
    assert again.returncode == 1
    assert wrong["message"] in again.stdout


def test_interpreted_and_compiled_are_kept_apart_beside_a_fatal_plugin(python, tmp_path):
    arguments = [*backends("interpreted"), *QUICK, "--only", "hardware", "--json", "r.json"]
    done = python(*COMMAND, *arguments, plugins=("installed", "fatal"), TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "checks: 1 interpreted, 1 compiled" in done.stdout
    _, compiled = json.loads((tmp_path / "r.json").read_text())["results"]
    assert compiled["notes"] == ["TRITON_INTERPRET is None"]


def test_stray_accesses_and_changed_settings_fail_their_own_backend_only(python, tmp_path):
    names = ["right", "overreads", "scribbles", "meddler"]
    arguments = [*backends(*names), "--only", "shapes/loads-in-bounds", "--json", "r.json"]
    done = python(*COMMAND, *arguments, plugins=("installed", "meddler"))
    report = json.loads((tmp_path / "r.json").read_text())
    assert [r["status"] for r in report["results"]] == ["passed", "crashed", "crashed", "passed"]
    assert [report["backends"][name]["verdict"] for name in names] == ["passed"] + ["failed"] * 3
    assert "a read past a tensor's end" in done.stdout
    assert "importing it changed the float32 matmul precision" in done.stdout


STOPPER = """
import os, signal, threading, time
from qbackends.cli import main
from qbackends_conformance.supervisor import Supervisor

results, answered = Supervisor._results, threading.Event()

def watched(self, jobs):
    for result in results(self, jobs):
        yield result
        answered.set()

def stop():
    answered.wait(), time.sleep(1)
    signal.pthread_kill(threading.main_thread().ident, int(os.environ["SIGNAL"]))

Supervisor._results = watched
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
threading.Thread(target=stop, daemon=True).start()
signal.alarm(200)
main()
"""


@pytest.mark.parametrize(("number", "lanes"), [(signal.SIGTERM, 2), (signal.SIGINT, 1)])
def test_a_stopped_run_reports_what_it_has_and_never_passes(python, tmp_path, number, lanes):
    arguments = [*backends("right", "hangs"), *QUICK, "--timeout", 600, "--jobs", lanes]
    files = ["--json", "r.json", "--junit", "r.xml", "--markdown", "r.md"]
    done = python("-c", STOPPER, "conformance", *arguments, *files, SIGNAL=str(int(number)))
    assert done.returncode == 128 + number, done.stderr

    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["passed"], report["incomplete"]) == (False, True)
    assert [(r["backend"], r["status"]) for r in report["results"]] == [("right", "passed")]
    assert {backend["verdict"] for backend in report["backends"].values()} == {"incomplete"}
    for text in (done.stdout, (tmp_path / "r.md").read_text()):
        assert "hangs incomplete (the run was stopped after 0 of its 1 checks)" in text
    suites = ElementTree.parse(tmp_path / "r.xml").getroot()
    assert [suite.get("failures") for suite in suites] == ["1", "1"]


def test_unknown_names_fail(python):
    done = python(*COMMAND, *backends("nope", "right"), "--only", "shape", "--device", "tpu")
    assert done.returncode == 1
    for text in ("Cannot find the backend 'nope'", "no such topic or check", "the devices here"):
        assert text in done.stdout


SUITE = ("-m", "pytest", "--pyargs", "qbackends_conformance", "-p", "qbackends_conformance.options")


def test_from_pytest_a_decline_is_no_pass(python):
    others = ("--quant-format=mlx", "--only=format", "-n2")
    done = python(*SUITE, *backends("right", "declines"), *QUICK, *others, "-rf")
    assert "2 failed, 2 passed, 2 skipped" in done.stdout, done.stdout
    assert "test_verdict[format mlx]" in done.stdout
    assert "test_verdict[declines]" in done.stdout


def test_from_pytest_a_crash_and_a_hang_each_fail_one_test(python, tmp_path):
    subjects = backends("crashes", "hangs", "right")
    done = python(*SUITE, *subjects, "-k", "mixed_dtypes", "--case-timeout=3", "--junitxml=r.xml")
    assert "2 failed, 1 passed" in done.stdout, done.stdout
    assert "planted_installed.py" in done.stderr
    assert len(ElementTree.parse(tmp_path / "r.xml").findall(".//testcase")) == 3


def test_from_pytest_a_backend_that_keeps_crashing_is_given_up(python):
    chosen = (
        "crashes and tolerance and (gain or one_hot or outliers or extremes) or right and one_hot"
    )
    done = python(*SUITE, *backends("crashes", "right"), "-k", chosen)
    assert "3 failed, 1 passed, 1 skipped" in done.stdout, done.stdout


def test_the_same_words_from_two_places_are_two_causes():
    def failure(line):
        message = f'a case: raised AssertionError: \n  File "plugin.py", line {line}, in matmul'
        return Result(Job("b", "cpu", "shapes/a", "ran"), "failed", message, cause="AssertionError")

    assert [len(group) for group in by_cause([failure(1), failure(2), failure(1)])] == [2, 1]


def test_pdb_stops_inside_the_kernel(python):
    done = python(*SUITE, *backends("slips"), "-k", "one_hot or outliers", "-x", "--pdb")
    assert "planted_installed.py(" in done.stdout.partition("entering PDB")[2], done.stdout


def test_one_cause_is_shown_once_with_the_plugins_traceback(python):
    checks = ("concurrency/first-call", "shapes/rows", "shapes/ranks-and-strides", "copies/moves")
    chosen = [*backends("slips"), *(f"--only={name}" for name in checks)]
    shown = python(*COMMAND, *chosen).stdout
    assert shown.count("FAILED") == 1 + 3, shown  # one failure, and three rows of the table
    assert shown.count("return self.product(x.no_such_thing)") == 1
    assert f"the same cause fails 3 more: {', '.join(checks[1:])}" in shown
    shown = python(*SUITE, *chosen, "-n0", "-rN").stdout
    assert shown.count("the same cause as concurrency/first-call of slips") == 3, shown


@pytest.mark.parametrize(
    ("outcomes", "named", "verdict"),
    [
        ({"shapes/a": "passed", "models/a": "declined"}, True, "passed"),
        ({"shapes/a": "passed", "concurrency/a": "declined"}, False, "failed"),
        ({"shapes/a": "declined", "hardware/sm_80": "passed"}, True, "failed"),
        ({"shapes/a": "declined"}, False, "declined"),
        ({"concurrency/a": "skipped"}, True, "failed"),
    ],
)
def test_a_backend_passes_only_on_what_it_ran(outcomes, named, verdict):
    results = [
        Result(Job("b", "cpu", name, "compiled" if "sm_" in name else "ran"), status)
        for name, status in outcomes.items()
    ]
    run = Run(Options(backends=("b",) * named), Survey(backends={"b": ""}), results)
    assert run.verdict("b")[0] == verdict
    assert run.passed == (verdict == "passed")
