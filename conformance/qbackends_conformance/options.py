"""The suite's pytest options. Load them with ``-p qbackends_conformance.options``.

They are not loaded by an entry point, which would add them to every project's pytest.
"""

import pytest

from .results import TIMEOUT


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("qbackends conformance").addoption
    add("--backend", action="append", help="a backend to test (default: every one)")
    add("--device", action="append", help="a device to test on (default: every one)")
    add("--only", action="append", help="a topic or a check to run (default: every one)")
    add("--full", action="store_true", help="whole layer shapes, and more of everything")
    add("--seed", type=int, default=0, help="the seed of the weights and inputs")
    add("--case-timeout", type=float, default=TIMEOUT, help="seconds before a case has hung")
