"""Concurrency: pairs of calls, interleaved at every point."""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from qbackends import QuantLinear, QuantWeight

from ..bench import Bench, copied, identical, on, same, with_outliers
from ..catalog import check
from ..interleave import Interleaver
from ..subject import Failure, Subject

Call = Callable[[], Tensor]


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


def _scenarios(subject: Subject, bench: Bench, every: bool) -> dict[str, tuple[Tensor, Tensor]]:
    a = with_outliers(bench, 5, 13, 1)
    pairs = {
        "one shared input": (a, a),
        "13 outlier columns each": (a, with_outliers(bench, 5, 13, 2)),
        "one row each": (bench.normal(1, 3), bench.normal(1, 4)),
        "13 and 29 outlier columns": (a, with_outliers(bench, 8, 29, 5)),
        "many rows each": (bench.normal(300, 6), bench.normal(300, 7)),
    }
    return dict(list(pairs.items())[: subject.pick(5 if every else 1, 2, 5)])


def regimes(subject: Subject) -> Iterator[tuple[Bench, int, int]]:
    """Layers, with row counts and outlier counts, that should reach each path of a backend."""
    specs = subject.families(dtypes=True) + subject.families(100, 37)
    for spec in subject.some(list(dict.fromkeys(specs)), 2):
        bench = Bench(subject, spec)
        for turn, count in enumerate(subject.pick((5, 1, 2, 12, 24, 48, 100, 300, 1100), (1, 9))):
            yield bench, count, 13
            if turn < subject.pick(2, 0):
                yield bench, count, 0


@check("concurrency", kernel=True)
def test_interleaved_warm(subject: Subject) -> None:
    """Two calls on a layer that has been called before."""
    runner = Interleaver(subject.backend)
    usual = subject.families(limit=1 if subject.variant else 2)
    for spec in subject.some(
        list(dict.fromkeys(usual + subject.families(limit=1, dtypes=True))), 1
    ):
        bench = Bench(subject, spec)
        for what, inputs in _scenarios(subject, bench, spec in usual).items():
            warm = partial(getattr, bench, "kernel")
            _race(subject, runner, f"{spec}, warm, {what}", partial(on, warm, *inputs))


@check("concurrency")
def test_interleaved_paths(subject: Subject) -> None:
    """Each scheme, dtype and batch that reaches new code is raced, on one layer and on two."""
    runner = Interleaver(subject.backend)
    seen: set[tuple[object, int]] = set()
    for bench, count, columns in islice(regimes(subject), subject.pick(None, 1)):
        what = f"{bench.spec}, {count} rows and {columns} outlier columns each"
        subject.doing(what)
        a, b = (with_outliers(bench, count, columns, seed) for seed in (1, 2))
        first = partial(bench.kernel.matmul, a)
        path = {(point.code, point.instruction) for point in runner.points(first)}
        if path <= seen:
            continue
        seen |= path
        other = Bench(subject, bench.spec, seed=1)
        for where, kernel in (("one layer", bench.kernel), ("two layers", other.kernel)):
            _race(subject, runner, f"{what}, {where}", _fixed(first, partial(kernel.matmul, b)))


def _fixed(first: Call, second: Call) -> Callable[[], tuple[Call, Call]]:
    return lambda: (first, second)


@check("concurrency")
def test_interleaved_cold(subject: Subject) -> None:
    """The first two calls on a new layer."""
    runner = Interleaver(subject.backend)
    for turn, spec in enumerate(subject.some(subject.families(limit=3), 1)):
        bench = Bench(subject, spec)
        for what, inputs in _scenarios(subject, bench, turn == 0).items():
            _race(subject, runner, f"{spec}, cold, {what}", partial(on, bench.fresh, *inputs))


@check("concurrency")
def test_interleaved_layers(subject: Subject) -> None:
    """Construction, ``rows``, ``unpack`` during a call, and the whole ``Linear``."""
    runner = Interleaver(subject.backend)
    for spec in subject.some(subject.families(limit=2), 1):
        one, other = Bench(subject, spec), Bench(subject, spec, seed=1)
        a, b = with_outliers(one, 5, 13, 1), with_outliers(one, 5, 13, 2)
        index, layer = torch.arange(4, device=spec.device), one.linear()
        pairs = {
            "unpack": (partial(one.kernel.matmul, a), partial(_unpacked, one)),
            "rows": (partial(one.kernel.rows, index), partial(one.kernel.rows, index + 4)),
            "construction": (partial(_built, one, a), partial(_built, other, b)),
            "Linear": (partial(layer, a), partial(layer, b)),
        }
        for what, calls in pairs.items():
            _race(subject, runner, f"{spec}, {what}", _fixed(*calls))


def _unpacked(bench: Bench) -> Tensor:
    return bench.kernel.unpack().dequantize()


def _built(bench: Bench, x: Tensor) -> Tensor:
    return bench.fresh().matmul(x)


@check("concurrency", kernel=True)
def test_layer_untouched(subject: Subject) -> None:
    """``matmul`` writes nothing to its layer. This finds races in native code without luck."""
    for bench, count, columns in regimes(subject):
        x, before = with_outliers(bench, count, columns, count), _state(bench.kernel)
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
        elif depth and hasattr(value, "__dict__") and not isinstance(value, type | threading.local):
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
        runner.run(*on(bench.fresh, x, x.flip(0)), pause=point.__eq__)
        if runner.waits:
            return True
    return False
