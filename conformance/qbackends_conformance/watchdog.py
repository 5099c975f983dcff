"""End this process, with a stack for each thread, when a case makes no progress.

A hung kernel may hold the GIL, so nothing gentler is sure to work. Whoever started the process,
the command or pytest-xdist, reports the check and goes on in a new one.
"""

import faulthandler
import os
from collections.abc import Callable

import pytest


class Watchdog:
    """``listener`` is told of each case. A ``timeout`` of 0 never ends, as a debugger needs."""

    def __init__(self, config: pytest.Config, timeout: float) -> None:
        self.timeout = 0 if config.getoption("usepdb") or config.getoption("trace") else timeout
        self.listener: Callable[[str, float], None] = lambda case, seconds: None
        self._process = os.getpid()
        with config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
            self._stderr = os.dup(2)

    def beat(self, case: str, patience: float) -> None:
        """Restart the clock, so that a slow machine is not taken for a hang."""
        if os.getpid() == self._process:  # a fork has no copy of the timer's thread
            self.listener(case, self.timeout * patience)
            if self.timeout:
                faulthandler.dump_traceback_later(
                    self.timeout * patience, file=self._stderr, exit=True
                )

    def rest(self) -> None:
        faulthandler.cancel_dump_traceback_later()
