"""The tutorial says what its package does, and the workflows cover every backend."""

import re
import subprocess
from importlib.metadata import distribution
from pathlib import Path

import pytest
import yaml

import qbackends
from qbackends import registry
from qbackends_conformance.catalog import checks_of

ROOT = Path(__file__).resolve().parents[2]
PAGE = (ROOT / "docs/plugins.md").read_text()
TUTORIAL = ROOT / "examples/qbackends-tutorial"
SOURCE = (TUTORIAL / "qbackends_tutorial.py").read_text()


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


def test_the_format_and_the_method_on_their_page_pass(run_check, monkeypatch):
    page, names = (ROOT / "docs/formats-and-methods.md").read_text(), {"__name__": "page"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    for kind in ("format", "method"):
        (part,) = (each() for each in names[f"qbackends_{kind}s"]())
        monkeypatch.setitem(getattr(registry.discover(), f"{kind}s"), part.name, part)
        for name in checks_of(part, kind).keys() - {"format/samples"}:
            assert f"`{name}`" in page
            result = run_check(part, name)
            assert (result.status, result.message) == ("passed", "")


def test_the_workflow_runs_every_built_in_backend():
    workflow = yaml.safe_load((ROOT / ".github/workflows/conformance.yml").read_text())
    built_in = distribution("qbackends").entry_points.select(group="qbackends").names
    tested = workflow["jobs"]["conformance"]["strategy"]["matrix"]["backend"]
    assert set(tested) == {*built_in, "tutorial"} - {"formats", "methods"}


def install_as_the_tutorials_workflow_does(**changes):
    """Run its steps that call pip, with a pip that prints its arguments."""
    workflow = yaml.safe_load((TUTORIAL / ".github/workflows/conformance.yml").read_text())
    steps = [step.get("run", "") for step in workflow["jobs"]["conformance"]["steps"]]
    script = "\n".join(['pip() { printf "%s\\n" "$@"; }', *(s for s in steps if "pip " in s)])
    environment = workflow["env"] | changes
    return subprocess.run(["sh", "-ec", script], env=environment, capture_output=True, text=True)


def test_the_tutorials_workflow_stops_until_it_is_given_a_repository():
    result = install_as_the_tutorials_workflow_does()
    assert result.returncode == 1
    (line,) = result.stdout.splitlines()
    assert line.startswith("::error::Set QBACKENDS_REPOSITORY")


def test_the_tutorials_workflow_installs_from_that_repository_alone():
    result = install_as_the_tutorials_workflow_does(
        QBACKENDS_REPOSITORY="file://localhost/clone@v1"
    )
    assert result.returncode == 0, result.stderr
    named = [line for line in result.stdout.splitlines() if "qbackends" in line]
    assert named == ["qbackends[conformance] @ git+file://localhost/clone@v1"]


def test_the_tutorials_package_does_not_ask_pip_for_qbackends_by_name():
    tomllib = pytest.importorskip("tomllib", reason="tomllib needs Python 3.11")
    project = tomllib.loads((TUTORIAL / "pyproject.toml").read_text())["project"]
    assert not [each for each in project["dependencies"] if "qbackends" in each]
