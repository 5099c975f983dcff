import os
import subprocess
import sys

import pytest


@pytest.fixture
def interpreter(monkeypatch):
    """The kernels, interpreted in this process. They stay so, and compiling takes a subprocess."""
    pytest.importorskip("triton")  # first, so that Triton's own library stays compilable
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    from qbackends_triton import kernels

    if not kernels.INTERPRETED:
        pytest.skip("an earlier test ran the kernels on a GPU; run tests/triton alone")


@pytest.fixture
def python():
    """Run Python outside the interpreter, with extra environment variables."""

    def run(*arguments, **variables):
        inherited = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=inherited | {name: str(value) for name, value in variables.items()},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
