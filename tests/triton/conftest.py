import pytest

from helpers import run_python
from subjects import interpret_triton


@pytest.fixture
def interpreter(monkeypatch):
    interpret_triton(monkeypatch)


@pytest.fixture
def python():
    """Run Python outside the interpreter, with extra environment variables."""

    def run(*arguments, **variables):
        done = run_python(*arguments, TRITON_INTERPRET="0", **variables)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
