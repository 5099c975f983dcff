"""Bounds the answers that run and wait. Only the event loop's thread uses it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from .refusal import Refusal


class Slots:
    """Up to ``running`` jobs have a thread each, and up to ``waiting`` more wait their turn."""

    def __init__(self, running: int, waiting: int) -> None:
        self.running, self.capacity, self.taken = running, running + waiting, 0
        self._free = asyncio.Semaphore(running)
        self._threads = ThreadPoolExecutor(running, "qbackends slot")

    @contextmanager
    def place(self) -> Iterator[None]:
        """A place for a request while it is read, so that those are bounded too."""
        self._take(1)
        try:
            yield
        finally:
            self.release(1)

    def start(self, jobs: Sequence[Callable[[], None]]) -> list[asyncio.Task[None]]:
        """Start all of ``jobs``, or refuse them all. Each keeps a place until ``release``."""
        self._take(len(jobs))
        return [asyncio.create_task(self._run(job)) for job in jobs]

    def release(self, count: int) -> None:
        self.taken -= count

    def close(self) -> None:
        self._threads.shutdown()

    async def _run(self, job: Callable[[], None]) -> None:
        async with self._free:
            await asyncio.get_running_loop().run_in_executor(self._threads, job)

    def _take(self, count: int) -> None:
        if self.taken + count > self.capacity:
            raise Refusal(
                f"The server is full: it runs {self.running} answers at once, and lets "
                f"{self.capacity - self.running} wait. Try again soon.",
                code="queue_full",
                status=429,
            )
        self.taken += count
