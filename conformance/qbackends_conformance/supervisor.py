"""Run pytest in worker processes, so that a backend that crashes or hangs is only a result.

Each backend has processes of its own, so none can spoil another's results. Nothing here imports
torch or a plugin.
"""

import json
import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from .results import CRASHES, GIVEN_UP, LOADING, Job, Options, Result, Survey, naming

_NOISE = re.compile(
    r"qbackends_conformance|_pytest|pluggy|threading\.py|contextlib\.py|<string>|^[.sF]*$"
)


class Lost(Exception):
    """A worker "crashed" or "hung" during ``case``."""

    def __init__(self, status: str, case: str, detail: str) -> None:
        super().__init__(f"{case}: {detail}")
        self.status, self.case = status, case


class Supervisor:
    def __init__(self, options: Options) -> None:
        self.options = options
        self._banned: dict[str, str] = {}
        self._workers: set[subprocess.Popen[str]] = set()
        self._is_closed = False

    def survey(self) -> Survey:
        """List the jobs. A plugin that kills the process as it loads is left out, and reported."""
        while True:
            try:
                [answer] = self._ask("survey", [*self.options.arguments(), "--collect-only"])
                break
            except Lost as lost:
                module = lost.case.removeprefix(LOADING)
                if module == lost.case or module in self._banned:
                    return Survey(problems={"the suite": str(lost)})
                self._banned[module] = str(lost)
        found = Survey(**{**answer, "jobs": [Job(**job) for job in answer["jobs"]]})
        if found.problems or not self.options.named:
            found.problems |= self._banned
        return found

    def run(self, jobs: Sequence[Job], lanes: int) -> Generator[Result, None, None]:
        """Results as they come, with up to ``lanes`` backends running at once."""
        done: queue.SimpleQueue[Result | BaseException] = queue.SimpleQueue()

        def work(backend: str) -> None:
            try:
                for result in self._results([job for job in jobs if job.backend == backend]):
                    done.put(result)
            except BaseException as error:
                done.put(error)

        with ThreadPoolExecutor(lanes) as pool:
            try:
                for backend in dict.fromkeys(job.backend for job in jobs):
                    pool.submit(work, backend)
                for _ in jobs:
                    if isinstance(found := done.get(), BaseException):
                        raise found
                    yield found
            finally:
                self._is_closed = True  # or an interrupted run would wait for the checks in hand
                for worker in list(self._workers):
                    _kill(worker)

    def _results(self, left: list[Job]) -> Iterator[Result]:
        """One backend's results. After a crash, a new process takes the checks that are left."""
        losses = 0
        while left and losses < CRASHES and not self._is_closed:
            first = left[0]
            batch = [job for job in left if (job.device, job.mode) == (first.device, first.mode)]
            only = tuple(job.check for job in batch)
            options = replace(self.options, devices=(first.device,), only=only)
            # After a device-side assert, every later check in that process would fail too.
            arguments = [
                *naming(options, first.backend).arguments(),
                *["-x"] * (first.device != "cpu"),
            ]
            try:
                for fields in self._ask("result", arguments, first.mode == "compiled"):
                    result = Result(
                        **{**fields, "job": replace(first, check=fields["job"]["check"])}
                    )
                    batch.remove(result.job)
                    left.remove(result.job)
                    yield result
            except Lost as lost:
                losses += CRASHES if lost.status == "hung" else 1
                if batch:
                    left.remove(batch[0])
                    yield Result(batch[0], lost.status, str(lost))
        for job in left:
            yield Result(job, "skipped", GIVEN_UP)

    def _ask(self, key: str, arguments: list[str], compiles: bool = False) -> Iterator[Any]:
        """Run a worker, and give its messages of one kind. There is at least one."""
        start = f"import sys; sys.path[:] = {[str(entry) for entry in sys.path]!r}; "
        start += f"from {__package__}.worker import main; main({[*self._banned]!r}, sys.argv[1:])"
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            with (log := Path(folder, "log")).open("wb") as errors:
                worker = subprocess.Popen(
                    [sys.executable, "-c", start, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    env=_environment(folder, compiles),
                    text=True,
                    start_new_session=True,
                )
            self._workers.add(worker)
            state: dict[str, Any] = {"case": "starting the worker", "seconds": 0}
            with worker:
                try:
                    for line in () if self._is_closed else worker.stdout or ():
                        state |= (message := json.loads(line) if line.endswith("\n") else {})
                        yield from [message[key]] if key in message else ()
                    with suppress(subprocess.TimeoutExpired):
                        worker.wait(0 if self._is_closed else 10)
                finally:
                    _kill(worker)
                    self._workers.discard(worker)
            if not {key, "ended"} <= state.keys():
                raise _lost(state, worker.returncode, log.read_text(errors="replace")[-50000:])


def _environment(folder: str, compiles: bool) -> dict[str, str]:
    # Checks use more threads than there may be cores, and spinning ones would crawl.
    env = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ, "TQDM_DISABLE": "1"}
    env |= {"HYPOTHESIS_STORAGE_DIRECTORY": folder, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    env |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    unwanted = ("PYTEST_ADDOPTS", "PYTEST_PLUGINS", *["TRITON_INTERPRET"] * compiles)
    return {name: value for name, value in env.items() if name not in unwanted}


def _kill(worker: subprocess.Popen[str]) -> None:
    """End a worker and whatever it has started, such as a compiler."""
    with suppress(OSError):
        os.killpg(worker.pid, signal.SIGKILL) if os.name == "posix" else worker.kill()


def _lost(state: dict[str, Any], code: int, log: str) -> Lost:
    """The worker's last output has its stack, from which the suite's own frames are dropped."""
    lines = log.partition("Extension modules")[0].splitlines()
    tail = "".join([f"\n{line}" for line in lines if not _NOISE.search(line)][-12:])
    if re.search(r"Timeout \([\d:.]+\)!", log):
        detail = f"no progress in {state['seconds']:g} s (--timeout sets this){tail}"
        return Lost("hung", state["case"], detail)
    cause = f"exit status {code}"
    with suppress(ValueError):
        cause = signal.Signals(-code).name
    return Lost("crashed", state["case"], f"the process died ({cause}){tail}")
