import pytest
from helpers import run_python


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
        done = run_python(*arguments, TRITON_INTERPRET="0", **variables)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
