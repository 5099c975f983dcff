"""Installs outside the checkout run the main job, on each kind of Python and system."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from zipfile import ZipFile

import pytest

from helpers import SMOLLM

ROOT = Path(__file__).parents[1]


def run(*command, **environment):
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "backend"), [("wheel", "cpu"), ("git", "cpu"), ("no compiler", "reference")]
)
def test_an_install_runs_the_main_job(route, backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, settings = f"git+{ROOT.as_uri()}", {}
    if route == "wheel":  # it is made from the sdist, and installed with no compiler
        run(sys.executable, "-m", "tox", "--root", ROOT, "-c", ROOT, "-e", "wheel", "--", tmp_path)
        (source,) = tmp_path.glob("*-abi3-*manylinux*.whl")
        binaries = [name for name in ZipFile(source).namelist() if ".so" in name]
        assert binaries == ["qbackends_cpu/_native.abi3.so"], "it must bundle no OpenMP library"
        settings = {"CC": "/nonexistent/cc"}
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
    verdicts = json.loads(run("site/bin/qbackends", "doctor", "--json", **installed).stdout)
    (cpu,) = (found for found in verdicts["backends"] if found["name"] == "cpu")
    if route != "no compiler":
        assert "torch's OpenMP pool" in cpu["details"]
    else:
        assert cpu["status"] == "unavailable"
        assert "compiler" in cpu["reasons"][0]


@pytest.mark.parametrize("free_threaded", [False, True])
def test_the_limited_api_is_used_only_where_there_is_one(free_threaded, monkeypatch):
    given = {}
    monkeypatch.setattr("setuptools.setup", given.update)
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", int(free_threaded))
    runpy.run_path(str(ROOT / "setup.py"))
    (extension,) = given["ext_modules"]
    assert extension.py_limited_api is not free_threaded
    assert ("Py_LIMITED_API" in dict(extension.define_macros)) is not free_threaded
    assert ("py_limited_api" in given["options"].get("bdist_wheel", {})) is not free_threaded


@pytest.mark.slow
@pytest.mark.parametrize("python", ["python3.13t", "python3.14t"])
def test_a_free_threaded_python_installs_it_and_keeps_the_gil_off(python, tmp_path, monkeypatch):
    if not shutil.which(python):
        pytest.skip(f"{python} is not on the PATH")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "build", "tests", "*.so"))
    install = [python, "-m", "pip", "install", "--no-deps", "--no-cache-dir", "--target", "site"]
    run(*install, "./source", QBACKENDS_REQUIRE_NATIVE="1")
    # The extension is imported without its package, which would need torch.
    script = "import sys, _native; print(sys._is_gil_enabled(), _native.isas()[-1])"
    result = run(python, "-c", script, PYTHONPATH="site/qbackends_cpu")
    assert result.stdout.split() == ["False", "portable"]


@pytest.mark.parametrize(
    ("system", "remedy", "useless"), [("win32", "WSL", "gcc"), ("linux", "gcc or clang", "WSL")]
)
def test_the_remedy_for_a_missing_extension_fits_the_system(system, remedy, useless, monkeypatch):
    from qbackends_cpu import extension

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "qbackends_cpu._native", None)
        patch.setattr(sys, "platform", system)
        message = runpy.run_path(extension.__file__)["MISSING"]
    assert remedy in message
    assert useless not in message
