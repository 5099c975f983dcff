"""Tolerance: the weight comes back exactly, and no call or layer leaves a mark on another."""

import random

import numpy
import torch

from ..bench import Bench, identical, overlaps, same, unpacks_to, variations, within
from ..catalog import check
from ..settings import poisoned, threads
from ..subject import Subject, require, resized


@check("tolerance", kernel=True)
@poisoned()
def test_unpack(subject: Subject) -> None:
    """``unpack`` inverts construction exactly, before and after a call."""
    for spec in subject.formats():
        bench = Bench(subject, subject.near(spec, 2 * (spec.scheme.group_size or 64), 32))
        subject.case(f"{bench.spec}, unpack")
        unpacks_to(bench.kernel, bench.weight)
    for turn, base in enumerate(subject.families(256, 32, dtypes=True)):
        for sizes in [(1, 1), (33, 17), (100, 48), (192, 100), (4304, 16), (128, 1025)]:
            if subject.accepts(spec := resized(base, *sizes)):
                bench = Bench(subject, spec)
                subject.case(f"{spec}, unpack")
                unpacks_to(bench.kernel, bench.weight)
        for what, weight in variations(Bench(subject, base).weight, base).items():
            bench = Bench(subject, base, weight)
            if subject.pick(True, turn == 0):
                bench.call(bench.input(2), what)
            subject.case(f"{base}, unpack with {what}")
            unpacks_to(bench.kernel, weight)


@check("tolerance", kernel=True)
@poisoned()
def test_embedding_rows(subject: Subject) -> None:
    """``rows`` gives new float32 rows, in the order asked, repeats included."""
    specs = subject.families(256, 304, dtypes=True) + subject.families(100, 37)
    for spec in specs:
        plain = Bench(subject, spec)
        bench = Bench(subject, spec, variations(plain.weight, spec)["float32 scales"])
        values, last = bench.weight.dequantize(), spec.out_features - 1
        every = list(range(last + 1))
        for asked in ([0], [last], [5, 3, 3, last, 0, 5], every, every[::-1] * 2, []):
            subject.case(f"{spec}, rows({len(asked)} indices)")
            index = torch.tensor(asked, dtype=torch.int64, device=spec.device)
            found, wanted = bench.kernel.rows(index), values[index].cpu().double()
            require(found.dtype == torch.float32, f"the rows are {found.dtype}, not float32")
            require(index.tolist() == asked, "rows wrote to its index")
            within(found, wanted, torch.full_like(wanted, 2.0**-21 * float(values.abs().max())))
            kept = found.clone()
            bench.kernel.rows(index.flip(0))
            identical(found, kept, "what it was before the next call")
            found.fill_(torch.nan)
        bench.verify(bench.input(1), "after the caller wrote to the result of rows")


@check("tolerance", kernel=True)
def test_earlier_results(subject: Subject) -> None:
    """Results stay as they were through later calls, and are the caller's to write to."""
    for spec in subject.some(subject.families(limit=4, dtypes=True), 2):
        bench = Bench(subject, spec)
        # Enough calls of one size to go round a pool of buffers.
        counts = subject.pick([1] * 35 + [7, 7, 3, 150, 150, 7, 1], [1, 1, 3, 3])
        inputs = [bench.input(count, seed) for seed, count in enumerate(counts)]
        results = [(y := bench.call(x), y.clone()) for x in inputs]
        subject.doing(f"{spec}, an earlier result")
        for y, kept in results:
            identical(y, kept, "what it was before later calls")
        for y, _ in results:
            require(
                not any(overlaps(y, t) for t in bench.kernel.state_dict().values()),
                "it shares memory with the layer",
            )
            y.fill_(torch.nan)
        for x, (_, kept) in subject.some(list(zip(inputs, results, strict=True))[::-1], 2):
            identical(bench.call(x, "a repeated call"), kept, "the first result for this input")


@check("tolerance", kernel=True)
def test_reused_memory(subject: Subject) -> None:
    """The same tensor with new values, and a new layer like an old one: no cache may answer."""
    for spec in subject.families(limit=4):
        benches = [Bench(subject, spec, seed=seed) for seed in range(2)]
        for count in subject.pick((1, 9, 150), (2,)):
            x = benches[0].input(count)
            for seed, bench in enumerate([benches[0], *benches, benches[1]]):
                subject.case(f"{spec}, {count} rows, an input tensor refilled in place")
                x.data.copy_(bench.input(count, seed))  # through .data, so no version is bumped
                bench.compare(bench.kernel.matmul(x), x)
            x = x.clone()
            x[-1, 1:3] = x[-1, 1:3].flip(0) * -1
            benches[1].verify(x, "the last input with two values changed")
        for seed in range(2, subject.pick(10, 3)):
            benches.clear()
            benches.append(Bench(subject, spec, seed=seed))
            benches[0].verify(benches[0].input(2), "a layer built where a freed one was")


@check("tolerance", kernel=True)
def test_stale_scratch(subject: Subject) -> None:
    """A small, odd call after a larger one full of NaN: padding left from that one would show."""
    for spec in subject.families(100, 37):
        bench, larger = Bench(subject, spec), Bench(subject, subject.near(spec, 384, 64))
        for count in subject.pick((1, 5, 131), (3,)):
            for spoiler, rows in ((larger, count), (larger, count + 3), (bench, count + 3)):
                spoiler.call(spoiler.input(rows).fill_(torch.nan), "all NaN")
                bench.verify(bench.input(count), "after a larger call that was all NaN")


@check("tolerance", kernel=True)
def test_thread_counts(subject: Subject) -> None:
    """The bits of a result do not depend on ``torch.set_num_threads``."""
    shapes = subject.pick([(1, 512, 1008), (37, 256, 301), (130, 128, 37), (3, 4096, 16)], [])
    for count, k, n in shapes or [(2, 128, 48)]:
        for spec in subject.families(k, n, limit=3):
            bench = Bench(subject, spec)
            x, values = bench.normal(count), bench.weight.dequantize()
            exact, bound = bench.expected(x, wide=True)
            first, control = bench.call(x), _torch_products(x, values)
            for number in subject.pick((2, 3, 7), (2,)):
                with threads(number):
                    y = bench.call(x, f"{number} threads")
                    steady = all(map(same, _torch_products(x, values), control))
                within(y, exact, bound)
                # Where torch's own product varies, one that is built on it must be let vary too.
                if steady:
                    identical(y, first, "the result on one thread")


def _torch_products(x: torch.Tensor, values: torch.Tensor) -> list[torch.Tensor]:
    wide = x.float()
    return [wide @ values.T, wide @ values.T.contiguous(), values @ wide.T, x @ values.to(x).T]


@check("tolerance")
def test_global_state(subject: Subject) -> None:
    """Building and calling a layer leaves the thread's modes and the random generators alone."""
    for spec in subject.families(limit=3, dtypes=True):
        # Checks run on one thread with gradients off, so a plugin that forces those must show too.
        with threads(2), torch.enable_grad():
            torch.rand(1)
            before = _settings()
            bench = Bench(subject, spec)
            for count in subject.pick((1, 150), (1,)):
                bench.call(bench.input(count))
            changed = [name for name, value in _settings().items() if value != before[name]]
        require(not changed, f"it changed {' and '.join(changed)}")


def _settings() -> dict[str, object]:
    return {
        "torch's random state": torch.get_rng_state().tolist(),
        "Python's random state": random.getstate(),
        "NumPy's random state": repr(numpy.random.get_state()),
        "the number of threads": torch.get_num_threads(),
        "the gradient mode": torch.is_grad_enabled(),
    }
