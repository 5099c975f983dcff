"""Find races without luck: pause one call at each point in turn, and run another to its end."""

import dis
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from concurrent.futures import TimeoutError as _Timeout
from contextlib import contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

import torch

from qbackends import QuantLinear

T = TypeVar("T")

_INERT = ("qbackends.bitpack", "qbackends.weight", "qbackends.scheme", "qbackends_conformance")
_RUNTIME = ("torch", "triton", "numpy", *sys.stdlib_module_names)
_ACTS = ("CALL", "BINARY_", "INPLACE_", "STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "RETURN")
_ACTIVE = {code for name, code in dis.opmap.items() if name.startswith(_ACTS)}
_VISITS = 2
"""A loop is paused in its first two turns, which show all that its later ones would."""


class Point(NamedTuple):
    """The ``visit``-th time that a call reaches an instruction."""

    code: CodeType
    instruction: int
    line: int
    visit: int

    def __str__(self) -> str:
        return f"{self.code.co_filename}:{self.line}"


@contextmanager
def traced(backend: type[QuantLinear], reached: Callable[[Point], None]) -> Iterator[None]:
    """Call ``reached`` at each point of this thread's work where another thread could step in.

    The points are the lines of the plugin and of the libraries that it calls, less those that
    hold no state. In the plugin's own package they are also the steps within a line.
    """
    own = {cls.__module__.partition(".")[0] for cls in backend.__mro__} - {"qbackends", *_RUNTIME}
    visits: Counter[tuple[CodeType, int]] = Counter()

    def step(frame: FrameType, event: str, _: object) -> Any:
        code, at = frame.f_code, frame.f_lasti
        if event == "line" or (event == "opcode" and code.co_code[at] in _ACTIVE):
            visits[code, at] += 1
            if visits[code, at] <= _VISITS:
                reached(Point(code, at, frame.f_lineno, visits[code, at]))
        return step

    def enter(frame: FrameType, event: str, _: object) -> Any:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if package in _RUNTIME or module.startswith(_INERT):
            return None
        frame.f_trace_opcodes = package in own
        return step

    before = sys.gettrace()
    sys.settrace(enter)
    try:
        yield
    finally:
        sys.settrace(before)


def started(call: Callable[[], T]) -> "Future[T]":
    """Run ``call`` on a thread of its own, which cannot keep the process alive if it hangs."""
    future: Future[T] = Future()
    count = torch.get_num_threads()

    def work() -> None:
        try:
            # A new thread has the process's count, and torch's sums differ in the last bit by it.
            torch.set_num_threads(count)
            with torch.no_grad():
                future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def together(calls: Sequence[Callable[[], T]]) -> list[T]:
    """Start every call at the same moment, each on its own thread, with frequent switches."""
    gate, interval = threading.Barrier(len(calls)), sys.getswitchinterval()

    def work(call: Callable[[], T]) -> T:
        gate.wait()
        return call()

    sys.setswitchinterval(1e-5)
    try:
        futures = [started(partial(work, call)) for call in calls]
        for future in futures:
            future.exception()
        return [future.result() for future in futures]
    finally:
        sys.setswitchinterval(interval)


class Interleaver:
    """Runs pairs of calls. ``waits`` counts the second calls that had to wait for the first."""

    def __init__(self, backend: type[QuantLinear], patience: float = 0.5) -> None:
        self.backend, self.patience, self.waits = backend, patience, 0

    def points(self, call: Callable[[], object]) -> list[Point]:
        found: list[Point] = []
        with traced(self.backend, found.append):
            call()
        return found

    def run(
        self, first: Callable[[], T], second: Callable[[], T], pause: Callable[[Point], bool]
    ) -> tuple[T, T]:
        """Stop ``first`` at the first point that ``pause`` picks, and run ``second`` there.

        A second call that does not end is taken to wait on a lock, and ends after the first.
        """
        futures: list[Future[T]] = []

        def reached(point: Point) -> None:
            if not futures and pause(point):
                futures.append(started(second))
                try:
                    # Once a lock has shown itself, waiting long at each point learns nothing.
                    futures[0].exception(self.patience if self.waits < 3 else 0.01)
                except _Timeout:
                    self.waits += 1

        with traced(self.backend, reached):
            result = first()
        return result, futures[0].result() if futures else second()
