"""Shares each step of a decoder among the threads that are waiting for one.

A caller that is alone runs its own steps. As soon as another arrives, both hand their work to a
worker thread. So no caller ever runs another's work, and its Ctrl-C cannot harm anyone else.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from queue import Empty, SimpleQueue
from time import monotonic
from weakref import WeakSet

import torch
from torch import Tensor

from ..process import in_child, survived_fork
from .interface import Decoder, KeyValues, Run

CHUNK_ROWS = 256
"""The rows of prompts in one step. More would take more memory, and be no faster."""
SHARED_CHUNK_ROWS = 48
"""The same while others are decoding, whose next token waits for these rows."""
FEW_ROWS = 16
"""A job this short counts as decoding. The oldest prompt gets at least this much of each step."""
LONGEST_WAIT = 0.02
"""The seconds that the worker will wait for the callers it has just answered to ask again."""
LONE_STEPS = 8
"""After this many steps for a single caller, the worker leaves that caller to itself."""


class Cancelled(Exception):
    """Nobody wants the rest of a call."""


class Job:
    """One call's runs, and what has been done of them. A run may have no rows."""

    def __init__(
        self, runs: Sequence[Run], logits: bool, cancelled: threading.Event | None = None
    ) -> None:
        self.runs, self.logits, self.cancelled = runs, logits, cancelled
        self.rows = [run.x.shape[0] for run in runs]
        self.left = list(self.rows)
        self.pasts: list[KeyValues | None] = [run.past for run in runs]
        self.results: list[list[Tensor]] = [[] for _ in runs]
        self.answer: SimpleQueue[BaseException | None] = SimpleQueue()
        self.is_abandoned = False
        self.is_decoding = max(self.rows) == 1 or sum(self.rows) <= FEW_ROWS

    @property
    def is_due(self) -> bool:
        """Whether it has rows left that someone wants."""
        return any(self.left) and not (self.cancelled and self.cancelled.is_set())

    def next_run(self, index: int, rows: int) -> Run:
        run, left = self.runs[index], self.left[index]
        if rows == (total := self.rows[index]):
            return run
        done = total - left
        return Run(
            run.x[done : done + rows],
            self.pasts[index],
            run.cached + done,
            run.position + done,
            run.rotary,
            min(rows, max(0, run.kept - (left - rows))),
            run.keeps_past,
        )


def schedule(jobs: Sequence[Job], is_shared: bool = False) -> list[tuple[Job, int, int]]:
    """The next step, as (job, run, rows): decoding jobs whole, then prompts, the shortest first.

    ``is_shared`` says that a caller is decoding, though it may have no job at this moment.
    """
    waiting = [(job, i, left) for job in jobs for i, left in enumerate(job.left) if left]
    step = [entry for entry in waiting if entry[0].is_decoding]
    prompts = [entry for entry in waiting if not entry[0].is_decoding]
    room = SHARED_CHUNK_ROWS if step or is_shared else CHUNK_ROWS
    for job, index, left in sorted(prompts, key=lambda entry: entry[2]):
        rows = min(left, max(room, FEW_ROWS if (job, index) == prompts[0][:2] else 0))
        if rows > 0:
            step.append((job, index, rows))
            room -= rows
    return step


class Engine:
    """The one user of a decoder's ``step``."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.reset()
        _engines.add(self)

    def reset(self) -> None:
        """Forget every other thread, as a forked child must."""
        self.decoding: set[int] = set()
        """The ids of the loops that are past their prompts."""
        self._stepping, self._handing = threading.Lock(), threading.Lock()
        self._inbox: SimpleQueue[Job] = SimpleQueue()
        self._worker: threading.Thread | None = None

    def run(self, job: Job) -> None:
        """Finish ``job``, or raise what its own rows raise, or ``Cancelled`` between two steps."""
        # The thread that called fork has lost its OpenMP pool, but the worker gets a new one.
        may_step = not survived_fork()
        while may_step and job.is_due and self._worker is None and not self._stepping.locked():
            with self._stepping:
                self._step(schedule([job], bool(self.decoding)))
        if job.is_due:
            try:
                self._inbox.put(job)
                self._start_worker()
                error = job.answer.get()
            finally:
                job.is_abandoned = True
            if error is not None:
                raise error
        if any(job.left):
            raise Cancelled

    def _start_worker(self) -> None:
        if self._worker is None:
            threading.Thread(target=self._work, name="qbackends decoder", daemon=True).start()

    def _work(self) -> None:
        """Only the worker itself says that it exists, so an interrupted start misleads nobody."""
        while not self._inbox.empty():
            with self._handing:
                if self._worker is not None:
                    return
                self._worker = threading.current_thread()
            try:
                with torch.no_grad():
                    self._serve()
            finally:
                self._worker = None

    def _serve(self) -> None:
        jobs: list[Job] = []
        expected, patience, lone_steps = 0, 0.0, 0
        while jobs or lone_steps < LONE_STEPS:
            with self._stepping:
                jobs = [
                    job for job in jobs + self._gather(expected, patience) if not job.is_abandoned
                ]
                if not jobs:
                    return
                start = monotonic()
                self._step_for(jobs)
            lone_steps = lone_steps + 1 if len(jobs) == 1 else 0
            finished = [job for job in jobs if not job.is_due]
            jobs = [job for job in jobs if job not in finished]
            # Waiting for a caller costs the others less than the step of its own that it saves.
            expected, patience = len(finished), min((monotonic() - start) / 2, LONGEST_WAIT)
            for job in finished:
                job.answer.put(None)

    def _gather(self, expected: int, patience: float) -> list[Job]:
        jobs: list[Job] = []
        deadline = monotonic() + patience
        try:
            while True:
                wait = max(0, deadline - monotonic()) if len(jobs) < expected else 0
                jobs.append(self._inbox.get(timeout=wait))
        except Empty:
            return jobs

    def _step_for(self, jobs: Sequence[Job]) -> None:
        """One step. If it fails, each job tries alone, so that an error reaches only its cause."""
        try:
            self._step(schedule(jobs, bool(self.decoding)))
        except BaseException as error:
            if len(jobs) == 1:
                jobs[0].answer.put(error)
                jobs[0].left = []
                return
            for job in jobs:
                if any(job.left):
                    self._step_for([job])

    def _step(self, step: Sequence[tuple[Job, int, int]]) -> None:
        runs = [job.next_run(index, rows) for job, index, rows in step]
        # A prompt whose hidden states are wanted has too many rows to put through the head as well.
        if len(kinds := {job.logits for job, _, _ in step}) > 1 and any(
            run.kept > FEW_ROWS for run in runs
        ):
            for kind in kinds:
                self._step([entry for entry in step if entry[0].logits is kind])
            return
        pasts, hidden, logits = self.decoder.step(runs, True in kinds)
        start = 0
        for (job, index, rows), run, past in zip(step, runs, pasts, strict=True):
            results = logits if job.logits and logits is not None else hidden
            job.results[index].append(results[start : start + run.kept])
            job.pasts[index] = past
            job.left[index] -= rows
            start += run.kept


_engines: WeakSet[Engine] = WeakSet()


@in_child
def _reset_engines() -> None:
    for engine in _engines:
        engine.reset()
