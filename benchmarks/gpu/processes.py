"""Run Python processes side by side, each with a log, and stop them at a deadline."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

GRACE = 8.0
"""The seconds in which an interrupted process may write what it has."""


@dataclass
class Job:
    """A process whose files are named ``stem`` plus a suffix."""

    stem: Path
    arguments: Sequence[object]
    state: str = "not started"
    process: subprocess.Popen[bytes] | None = None

    def file(self, suffix: str) -> Path:
        return self.stem.with_name(self.stem.name + suffix)

    def start(self) -> None:
        self._began, self.state = time.monotonic(), "running"
        with self.file(".log").open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *map(str, self.arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=self.stem.parent,
                start_new_session=True,
            )

    def running(self) -> bool:
        if self.process and self.state == "running" and self.process.poll() is not None:
            code = self.process.returncode
            self.end(f"exit status {code}" if code else "passed")
        return self.state == "running"

    def send(self, number: int) -> None:
        """Signal the process and all that it started."""
        if self.process and self.state == "running":
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)

    def end(self, state: str) -> None:
        assert self.process
        self.send(signal.SIGKILL)
        self.process.wait()
        self.state = state
        with self.file(".log").open("a") as log:
            print(f"[{state}, after {time.monotonic() - self._began:.0f} s]", file=log)

    def problem(self) -> str:
        """How it ended, and the end of its log."""
        lines = self.file(".log").read_text(errors="replace").splitlines() if self.process else []
        return "\n".join([self.state, *filter(None, lines[-6:-1])])


def run(jobs: Sequence[Job], lanes: int, deadline: float, tick: Callable[[], None]) -> None:
    """Run ``jobs`` in order, ``lanes`` at a time, until ``time.monotonic()`` is ``deadline``."""
    waiting = [job for job in jobs if job.process is None]
    while (busy := sum(job.running() for job in jobs)) or waiting:
        if time.monotonic() >= deadline:
            break
        if waiting and busy < lanes:
            waiting.pop(0).start()
        else:
            tick()
            time.sleep(0.1)
    stop(jobs)


def stop(jobs: Sequence[Job]) -> None:
    """Interrupt those that are running, and kill what is left of them after the grace."""
    late = {job.process: job for job in jobs if job.running() and job.process}
    for process in late:
        process.send_signal(signal.SIGINT)  # not its workers, which would seem to have crashed
    limit = time.monotonic() + GRACE
    for process, job in late.items():
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, limit - time.monotonic()))
        job.end("stopped before its end")
