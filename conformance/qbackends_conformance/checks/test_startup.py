"""Concurrency: the first calls of a process, where lazy global set-up races."""

import json
import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest

from ..bench import Bench, identical, on, with_outliers
from ..catalog import check
from ..interleave import Interleaver, Point
from ..outcome import explain
from ..subject import Failure, Subject

_Place = tuple[str, int]


@check("concurrency")
def test_first_call(subject: Subject) -> None:
    """Pause in the code that only a first call runs. Each point gets a fork, which is cold."""
    if sys.platform != "linux" or subject.device.type != "cpu" or subject.backend.interpreted:
        pytest.skip("it forks, which needs Linux and a native CPU kernel")
    specs = subject.families(limit=3) + subject.families(limit=1, dtypes=True)[1:]
    seen: set[_Place] = set()
    for turn, spec in enumerate(specs):
        bench = Bench(subject, spec)
        for count in (5, 1, 300) if turn < 2 or subject.full else (5,):
            what = f"{spec}, the first calls of a process, {count} rows"
            subject.case(what)
            places = _forked(partial(_set_up, bench, count))
            if places is None:
                pytest.skip("the backend does not run in a forked process")
            fresh = [place for place in map(tuple, places) if place not in seen]
            seen.update(fresh)
            for place in fresh[: subject.pick(40, 0, 400)]:
                subject.case(f"{what}, the first paused at {place[0]}")
                if _forked(partial(_first_calls, bench, count, place)) is None:
                    raise Failure("the process died, or the two calls wait for each other")


def _forked(work: Callable[[], Any]) -> Any:
    """What ``work`` returns in a child process, or None if that dies or hangs."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            try:
                answer = {"value": work()}
            except Exception as error:
                answer = {"error": explain(error)}
            with os.fdopen(writer, "w") as pipe:
                json.dump(answer, pipe)
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        answer = json.loads(pipe.read() or "{}")
    os.waitpid(child, 0)
    if "error" in answer:
        raise Failure(answer["error"])
    return answer.get("value")


def _place(point: Point) -> _Place:
    return str(point), point.instruction


def _set_up(bench: Bench, count: int) -> list[_Place]:
    """The points that a first call has and a second lacks, each with the two that follow it."""
    runner, x = Interleaver(bench.subject.backend), with_outliers(bench, count, 13, 1)
    first, second = (runner.points(partial(bench.kernel.matmul, x)) for _ in range(2))
    usual, places = set(map(_place, second)), list(map(_place, first))
    runs = (places[at : at + 3] for at, place in enumerate(places) if place not in usual)
    return list(dict.fromkeys(place for run in runs for place in run))


def _first_calls(bench: Bench, count: int, place: _Place) -> bool:
    inputs = [with_outliers(bench, count, 13, seed) for seed in (1, 2)]
    runner = Interleaver(bench.subject.backend, patience=0.1)
    results = runner.run(*on(lambda: bench.kernel, *inputs), lambda at: _place(at) == place)
    for x, y in zip(inputs, results, strict=True):
        identical(y, bench.fresh().matmul(x), "the serial result")
    return True
