"""Run jobs in worker processes, so that a backend that crashes or hangs is only a result.

Nothing here imports torch or a plugin.
"""

import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from .results import LOADING, Job, Options, Result, Survey

_CRASHES = 3
"""A backend is given up after this many crashes, or one hang: each costs a new process."""


class Lost(Exception):
    """A worker "crashed" or "hung" during ``case``."""

    def __init__(self, status: str, case: str, detail: str) -> None:
        super().__init__(f"{case}: {detail}")
        self.status, self.case = status, case


class Worker:
    """A running ``worker.main``."""

    def __init__(self, compiling: bool) -> None:
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "log")
        # Checks use more threads than there may be cores, and spinning ones would crawl.
        env = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ, "TQDM_DISABLE": "1"}
        env["HYPOTHESIS_STORAGE_DIRECTORY"] = self._folder.name
        # A new thread starts with the process's count, not set_num_threads', and torch's own sums
        # differ in the last bit between counts. Serial and threaded calls must get the same one.
        env.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
        if compiling:
            env.pop("TRITON_INTERPRET", None)
        path = [str(entry) for entry in sys.path]
        start = f"import sys; sys.path[:] = {path!r}; from {__package__}.worker import main; main()"
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", start],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=env,
                text=True,
            )
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                self._lines.put(line)
        self._lines.put("")

    def ask(self, request: dict[str, Any], timeout: float) -> dict[str, Any]:
        """The answer. Each case restarts the clock, so a slow machine is not taken for a hang."""
        assert self._process.stdin
        with suppress(OSError):  # if it is dead, reading says how it died
            print(json.dumps(request), file=self._process.stdin, flush=True)
        case, limit = "starting the worker", max(timeout, 300)
        while True:
            try:
                line = self._lines.get(timeout=limit)
            except queue.Empty:
                if self._process.poll() is None:
                    self._abort()
                    detail = f"no progress in {limit:g} s (--timeout sets this){self._tail()}"
                    raise Lost("hung", case, detail) from None
                line = ""
            if not line.endswith("\n"):
                code = self._process.wait()
                cause = f"exit status {code}"
                with suppress(ValueError):
                    cause = signal.Signals(-code).name
                raise Lost("crashed", case, f"the process died ({cause}){self._tail()}")
            message = json.loads(line)
            if "answer" in message:
                return dict(message["answer"])
            case, limit = message["case"], timeout * message["patience"]

    def _abort(self) -> None:
        """End the worker by a signal on which it prints where each of its threads is."""
        self._end_children()
        with suppress(ValueError, subprocess.TimeoutExpired):
            self._process.send_signal(signal.SIGABRT)
            self._process.wait(5)

    def _end_children(self) -> None:
        with suppress(psutil.Error):
            if self._process.poll() is None:
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    child.kill()

    def _tail(self) -> str:
        """The end of the worker's output, without the frames of the suite and of Python."""
        text = self._log.read_text(errors="replace")[-20000:].partition("Extension modules")[0]
        noise = (str(Path(__file__).parent), threading.__file__, "contextlib.py", "<string>")
        lines = [line for line in text.splitlines() if line and not any(n in line for n in noise)]
        return "".join(f"\n{line}" for line in lines[-12:])

    def kill(self) -> None:
        self._end_children()
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        with suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()
        self._folder.cleanup()


class Supervisor:
    """Gives each backend a process of its own, so that none can spoil another's results."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._worker: Worker | None = None
        self._owner: tuple[str, bool] | None = None
        self._banned: dict[str, str] = {}
        self._losses: dict[str, int] = {}

    def survey(self) -> Survey:
        """List the jobs. A plugin that kills the process as it loads is left out, and reported."""
        while True:
            try:
                answer = self._ask(None)
                break
            except Lost as lost:
                module = lost.case.removeprefix(LOADING)
                if module == lost.case or module in self._banned:
                    return Survey(problems={"the suite": str(lost)})
                self._banned[module] = str(lost)
        found = Survey(**{**answer, "jobs": [Job(**job) for job in answer["jobs"]]})
        if found.problems or not self.options.backends:
            found.problems |= self._banned
        return found

    def run(self, job: Job) -> Result:
        if self._losses.get(job.backend, 0) >= _CRASHES:
            return Result(job, "skipped", "the backend was given up after it crashed or hung")
        owner = (job.backend, job.mode == "compiled")
        if self._owner != owner and (self._owner or owner[1]):
            self.close()
        self._owner = owner
        try:
            result = Result(**{**self._ask(job), "job": job})
        except Lost as lost:
            cost = _CRASHES if lost.status == "hung" else 1
            self._losses[job.backend] = self._losses.get(job.backend, 0) + cost
            return Result(job, lost.status, str(lost))
        if result.status == "failed" and job.device != "cpu":
            self.close()  # a device-side assert would fail every later check too
        return result

    def run_all(self, jobs: Sequence[Job], lanes: int) -> Generator[Result, None, None]:
        """Results as they come, with up to ``lanes`` backends running at once."""
        if lanes == 1:
            yield from map(self.run, jobs)
            return
        self.close()
        futures: dict[Job, Future[Result]] = {job: Future() for job in jobs}
        started: list[Supervisor] = []

        def work(backend: str) -> None:
            with closing(Supervisor(self.options)) as lane:
                lane._banned = self._banned
                started.append(lane)
                for job, future in futures.items():
                    if job.backend == backend and future.set_running_or_notify_cancel():
                        try:
                            future.set_result(lane.run(job))
                        except Exception as error:
                            future.set_exception(error)

        with ThreadPoolExecutor(lanes) as pool:
            try:
                for backend in dict.fromkeys(job.backend for job in jobs):
                    pool.submit(work, backend)
                yield from (future.result() for future in as_completed(futures.values()))
            finally:
                for future in futures.values():
                    future.cancel()
                for lane in started:  # or an interrupted run would wait for each check in hand
                    if worker := lane._worker:
                        worker.kill()

    def _ask(self, job: Job | None) -> dict[str, Any]:
        self._worker = self._worker or Worker(compiling=job is not None and job.mode == "compiled")
        request = {"options": asdict(self.options), "banned": list(self._banned)}
        try:
            return self._worker.ask({**request, "job": job and asdict(job)}, self.options.timeout)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
        self._worker = None
