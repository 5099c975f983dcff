"""One pytest run for the command. It prints a line of JSON for each case and each result."""

import faulthandler
import json
import os
import sys
from pathlib import Path
from typing import Any

import pytest


class Journal:
    __name__ = "qbackends-journal"  # the name under which pytest registers it

    def __init__(self) -> None:
        # A backend may print, even from C, so the results get a descriptor of their own.
        self._lines = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)

    def send(self, **message: Any) -> None:
        print(json.dumps(message), file=self._lines, flush=True)

    def case(self, text: str, seconds: float) -> None:
        self.send(case=text, seconds=seconds)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if result := getattr(report, "conformance", None):
            self.send(result=result)


def main(banned: list[str], arguments: list[str]) -> None:
    """Importing a module in ``banned`` kills a process, so it must fail as a missing one does."""
    journal, folder = Journal(), str(Path(__file__).parent)
    faulthandler.enable()
    sys.modules.update(dict.fromkeys(banned))  # type: ignore[arg-type]
    # No config file or plugin of the user's may change what passes.
    alone = [
        "-c",
        os.devnull,
        "--rootdir",
        folder,
        "--confcutdir",
        folder,
        "-p",
        "no:cacheprovider",
    ]
    quiet = ["-qq", "--capture=no", "--tb=no", "--assert=plain", "--ignore-glob=*test_verdict.py"]
    options = ["-p", f"{__package__}.options", "--import-mode=importlib"]
    pytest.main([folder, *alone, *quiet, *options, *arguments], [journal])
    journal.send(ended=True)
    os._exit(0)  # a backend may have left a thread behind
