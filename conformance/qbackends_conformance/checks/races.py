"""Concurrency: pairs of calls, interleaved at every point."""

import itertools
import os
import signal
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from qbackends import QuantLinear, QuantWeight

from ..bench import Bench, copied, identical, same
from ..catalog import check
from ..interleave import Interleaver, Point
from ..subject import Failure, Skip, Subject

Call = Callable[[], Tensor]


def with_outliers(bench: Bench, rows: int, columns: int, seed: int) -> Tensor:
    """Normal input with so many outlier columns, which differ from seed to seed."""
    x = bench.normal(rows, seed)
    x[:, bench.normal(1, seed)[0].float().argsort()[:columns]] *= 8
    x[0, bench.normal(1, seed)[0].float().argsort()[:columns]] = 20
    return x


def _race(
    subject: Subject, runner: Interleaver, what: str, pair: Callable[[], tuple[Call, Call]]
) -> None:
    """Interleave the two calls that ``pair`` makes, afresh for each point."""
    subject.doing(what)
    serial = [call().clone() for call in pair()]
    points = runner.points(pair()[0])
    if len(points) > 200 and not subject.full:
        points = [point for point in points if point.visit == 1]
    for point in subject.some(points, 3):
        subject.case(f"{what}, the first paused at {point}")
        calls = pair()
        results = runner.run(*calls, pause=point.__eq__)
        for order, result, wanted in zip(("first", "second"), results, serial, strict=True):
            identical(result, wanted, f"the {order} call's serial result")
        if not subject.backend.interpreted:
            identical(calls[0](), serial[0], "the serial result, in a call after both had ended")


def _on(kernel: Callable[[], QuantLinear], a: Tensor, b: Tensor) -> tuple[Call, Call]:
    """Two calls on one kernel. They share an input only if ``a`` is ``b``."""
    matmul, first = kernel().matmul, a.clone()
    return partial(matmul, first), partial(matmul, first if a is b else b.clone())


def _scenarios(subject: Subject, bench: Bench, every: bool) -> dict[str, tuple[Tensor, Tensor]]:
    a = with_outliers(bench, 5, 13, 1)
    pairs = {
        "13 outlier columns each": (a, with_outliers(bench, 5, 13, 2)),
        "one shared input": (a, a),
        "one row each": (bench.normal(1, 3), bench.normal(1, 4)),
        "13 and 29 outlier columns": (a, with_outliers(bench, 8, 29, 5)),
        "many rows each": (bench.normal(300, 6), bench.normal(300, 7)),
    }
    return dict(list(pairs.items())[: subject.pick(5 if every else 1, 2, 5)])


@check("concurrency")
def first_call(subject: Subject) -> None:
    """The first call in a process, where lazy global set-up races. Each point gets a fork."""
    if sys.platform != "linux" or subject.device.type != "cpu" or subject.backend.interpreted:
        raise Skip("it forks, which needs Linux and a native CPU kernel")
    for spec in subject.families(limit=2):
        bench = Bench(subject, spec)
        for index in range(subject.pick(40, 0, 400)):
            subject.case(f"{spec}, the first two calls of a process, paused at point {index}")
            reader, writer = os.pipe()
            if (child := os.fork()) == 0:
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(10)
                    os.write(writer, _first_calls(bench, index).encode()[:4000])
                finally:
                    os._exit(0)
            os.close(writer)
            with os.fdopen(reader, "rb") as pipe:
                answer = pipe.read().decode(errors="replace")
            os.waitpid(child, 0)
            if not answer:
                raise Skip("the backend does not run in a forked process")
            if answer == "end":
                break
            if answer != "right":
                raise Failure(answer)


def _first_calls(bench: Bench, index: int) -> str:
    """ "right", "end" if there are fewer points than ``index``, or what went wrong."""
    inputs = [with_outliers(bench, 5, 13, seed) for seed in (1, 2)]
    counter, paused = itertools.count(), []

    def pause(point: Point) -> bool:
        if point.visit == 1 and next(counter) == index:
            paused.append(point)
        return bool(paused)

    try:
        runner = Interleaver(bench.subject.backend, patience=0.1)
        results = runner.run(*_on(lambda: bench.kernel, *inputs), pause=pause)
        for x, y in zip(inputs, results, strict=True):
            identical(y, bench.fresh().matmul(x), "the serial result")
    except Exception as error:
        return f"{type(error).__name__}: {error} (at {paused[0] if paused else 'no pause'})"
    return "right" if paused else "end"


@check("concurrency", kernel=True)
def interleaved_warm(subject: Subject) -> None:
    """Two calls on a layer that has been called before."""
    runner = Interleaver(subject.backend)
    specs = subject.families(limit=2) + subject.families() + subject.families(limit=1, dtypes=True)
    for turn, spec in enumerate(subject.some(list(dict.fromkeys(specs)), 1)):
        bench = Bench(subject, spec)
        for what, inputs in _scenarios(subject, bench, turn < 2).items():
            warm = partial(getattr, bench, "kernel")
            _race(subject, runner, f"{spec}, warm, {what}", partial(_on, warm, *inputs))


@check("concurrency")
def interleaved_cold(subject: Subject) -> None:
    """The first two calls on a new layer."""
    runner = Interleaver(subject.backend)
    for turn, spec in enumerate(subject.some(subject.families(limit=3), 1)):
        bench = Bench(subject, spec)
        for what, inputs in _scenarios(subject, bench, turn == 0).items():
            _race(subject, runner, f"{spec}, cold, {what}", partial(_on, bench.fresh, *inputs))


@check("concurrency")
def interleaved_layers(subject: Subject) -> None:
    """Calls on two layers, their construction, ``rows``, and the whole ``Linear``."""
    runner = Interleaver(subject.backend)
    for spec in subject.some(subject.families(limit=2), 1):
        one, other = Bench(subject, spec), Bench(subject, spec, seed=1)
        a, b = with_outliers(one, 5, 13, 1), with_outliers(one, 5, 13, 2)
        index, layer = torch.arange(4, device=spec.device), one.linear()
        pairs = {
            "two layers": (partial(one.kernel.matmul, a), partial(other.kernel.matmul, b)),
            "rows": (partial(one.kernel.rows, index), partial(one.kernel.rows, index + 4)),
            "construction": (partial(_built, one, a), partial(_built, other, b)),
            "Linear": (partial(layer, a), partial(layer, b)),
        }
        for what, calls in pairs.items():
            _race(subject, runner, f"{spec}, {what}", partial(tuple, calls))  # type: ignore[arg-type]


def _built(bench: Bench, x: Tensor) -> Tensor:
    return bench.fresh().matmul(x)


@check("concurrency", kernel=True)
def layer_untouched(subject: Subject) -> None:
    """``matmul`` writes nothing to its layer. This finds races in native code without luck."""
    for spec in subject.some(subject.families(dtypes=True), 2):
        bench = Bench(subject, spec)
        before = _state(bench.kernel)
        for count in subject.pick((1, 9, 300), (1, 9)):
            x = with_outliers(bench, count, 13, count)
            bench.call(x)
            after = _state(bench.kernel)
            changed = [
                name
                for name in {**before, **after}
                if not _equal(before.get(name, ...), after.get(name, ...))
            ]
            if changed and _takes_a_lock(bench, x):
                subject.notes.append(f"it writes to {changed[0]}, but its calls take turns")
                return
            if changed:
                raise Failure(f"matmul wrote to the layer's {changed[0]}, which all calls share")


def _state(kernel: QuantLinear) -> dict[str, object]:
    """Copies of the tensors and plain values that a kernel holds, by their dotted names."""
    state: dict[str, object] = {}

    def visit(name: str, value: object, depth: int) -> None:
        if isinstance(value, Tensor):
            state[name] = value.detach().clone()
        elif isinstance(value, QuantWeight):
            visit(name, copied(value).tensors(), depth)
        elif value is None or isinstance(value, int | float | str):
            state[name] = repr(value)
        elif isinstance(value, bytearray) or hasattr(value, "__array_interface__"):
            state[name] = bytes(value)  # type: ignore[call-overload]
        elif depth and isinstance(value, dict | list | tuple):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                inner = key in ("_buffers", "_parameters", "_modules")
                visit(name if inner else f"{name}.{key}".lstrip("."), item, depth - 1)
        elif depth and hasattr(value, "__dict__") and not isinstance(value, type):
            visit(name, vars(value), depth)

    visit("", kernel, 5)
    return state


def _equal(a: object, b: object) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return same(a, b)
    return type(a) is type(b) and a == b


def _takes_a_lock(bench: Bench, x: Tensor) -> bool:
    """Whether a second call waits while the first is paused somewhere."""
    runner = Interleaver(bench.subject.backend, patience=2.0)
    for point in runner.points(partial(bench.fresh().matmul, x)):
        bench.subject.doing(bench.subject.current)
        runner.run(*_on(bench.fresh, x, x.flip(0)), pause=point.__eq__)
        if runner.waits:
            return True
    return False
