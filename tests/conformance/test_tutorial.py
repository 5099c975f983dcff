"""The tutorial says what its package does, and the workflows cover every backend."""

import re
from importlib.metadata import distribution
from pathlib import Path

import yaml

import qbackends

ROOT = Path(__file__).resolve().parents[2]
PAGE = (ROOT / "docs/plugins.md").read_text()
SOURCE = (ROOT / "examples/qbackends-tutorial/qbackends_tutorial.py").read_text()


def test_the_page_shows_the_whole_plugin_in_under_40_lines():
    assert SOURCE in PAGE
    assert len(SOURCE.splitlines()) < 40


def test_the_backends_on_the_page_pass_and_its_planted_bug_fails(run_check):
    names = {"__name__": "page", "qbackends": qbackends}
    for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(block, names)
    racing = type("Racing", (names["TutorialLinear"],), {"matmul": names["matmul"]})
    assert run_check(names["Smallest"], "tolerance/one-hot").status == "passed"
    assert run_check(racing, "tolerance/one-hot").status == "passed"
    assert run_check(racing, "concurrency/interleaved-warm").status == "failed"


def test_the_workflow_runs_every_built_in_backend():
    workflow = yaml.safe_load((ROOT / ".github/workflows/conformance.yml").read_text())
    built_in = distribution("qbackends").entry_points.select(group="qbackends").names
    tested = workflow["jobs"]["conformance"]["strategy"]["matrix"]["backend"]
    assert set(tested) == {*built_in, "tutorial"}
