"""The suite's pytest options. Load them with ``-p qbackends_conformance.options``.

They are not loaded by an entry point, which would add them to every project's pytest.
"""

import os
from collections.abc import Generator
from typing import Any

import pytest

from .results import TIMEOUT, Options

_CRASHED = pytest.StashKey[list[str]]()
_LISTS = ("backend", "device", "only", "quant_format", "quant_method", "quant_sample")


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("qbackends conformance").addoption
    add("--backend", action="append", help="a backend to test (default: every one)")
    add("--quant-format", action="append", help="a checkpoint format to test")
    add("--quant-method", action="append", help="a quantization method to test")
    add("--quant-sample", action="append", help="a small checkpoint that a format's tool wrote")
    add("--device", action="append", help="a device to test on (default: every one)")
    add("--only", action="append", help="a topic or a check to run (default: every one)")
    add("--full", action="store_true", help="whole layer shapes, and more of everything")
    add("--seed", type=int, default=0, help="the seed of the weights and inputs")
    add("--case-timeout", type=float, default=TIMEOUT, help="seconds before a case has hung")


def given(config: pytest.Config) -> Options:
    """Without this plugin, another plugin's option of the same name must not count."""
    if not config.pluginmanager.has_plugin(__name__):
        return Options()
    found = config.option
    backends, devices, only, *parts = (tuple(getattr(found, name) or ()) for name in _LISTS)
    return Options(backends, devices, only, found.full, found.seed, found.case_timeout, *parts)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    """Run the checks in a worker of pytest-xdist, so that a crash or a hang fails only one.

    They stay in this process for ``-n 0``, and for ``--pdb``, ``--trace`` and ``-s``.
    """
    found = config.option
    if any(name == __package__ or ".checks" in name for name in found.file_or_dir):
        # Checks use more threads than there may be cores, and spinning ones would crawl.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        is_watched = found.usepdb or found.trace or found.capture == "no" or found.collectonly
        is_free = getattr(found, "numprocesses", 0) is None and not found.tx
        if is_free and not is_watched and not hasattr(config, "workerinput"):
            found.numprocesses = 1
        if getattr(found, "maxworkerrestart", 0) is None:
            found.maxworkerrestart = "1000"  # a subject that keeps crashing is given up instead
    return (yield)


@pytest.hookimpl(optionalhook=True)
def pytest_handlecrashitem(crashitem: str, sched: Any) -> None:
    sched.config.stash.setdefault(_CRASHED, []).append(crashitem)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["qbackends_crashed"] = list(node.config.stash.get(_CRASHED, []))


def crashed(config: pytest.Config) -> list[str]:
    """In a worker of pytest-xdist, the tests that ended the workers before it."""
    return list(getattr(config, "workerinput", {}).get("qbackends_crashed", []))
