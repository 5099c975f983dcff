"""Installs outside the checkout run the main job."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import SMOLLM

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def run(*command, **environment):
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.mark.parametrize(
    ("route", "backend"), [("wheel", "cpu"), ("git", "cpu"), ("no compiler", "reference")]
)
def test_an_install_runs_the_main_job(route, backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, settings = f"git+{ROOT.as_uri()}", {}
    if route == "wheel":  # build makes it from the sdist
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        (source,) = tmp_path.glob("dist/*-abi3-*.whl")
    elif route == "no compiler":
        settings = {"CC": "/nonexistent/cc", "QBACKENDS_REQUIRE_NATIVE": "0"}
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-cache-dir"]
    run(*install, "--target", "site", source, **settings)

    installed = {"PYTHONPATH": str(tmp_path / "site")}
    script = "import qbackends, qbackends_cpu; print(qbackends.__file__, qbackends_cpu.__file__)"
    assert run(sys.executable, "-c", script, **installed).stdout.count(str(tmp_path)) == 2
    question = ["What is the capital of France?", "--max-new-tokens", "8"]
    answer = run("site/bin/qbackends", "generate", SMOLLM, *question, **installed)
    assert "Paris" in answer.stdout
    assert f"int8 on {backend}" in answer.stderr
    if route == "no compiler":
        verdicts = json.loads(run("site/bin/qbackends", "doctor", "--json", **installed).stdout)
        (cpu,) = (found for found in verdicts["backends"] if found["name"] == "cpu")
        assert cpu["status"] == "unavailable"
        assert "compiler" in cpu["reasons"][0]
