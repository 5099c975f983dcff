"""Concurrency: real threads, asyncio, GPU streams, and a long run."""

import asyncio
import ctypes
import gc
import itertools
import sys
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import psutil
import pytest
import torch
from torch import Tensor

from ..bench import Bench, identical, with_outliers, within
from ..catalog import check
from ..interleave import started, together, traced
from ..settings import threads
from ..subject import Subject, require

_SLACK = 8 << 20
"""Bytes by which a soak's memory may grow: allocators round up, and keep some in hand."""


def _hammer(
    subject: Subject, call: Callable[[Tensor], Tensor], x: Tensor, wanted: Tensor, times: int
) -> None:
    # A quick kernel would be done before the next thread woke, so it also runs for a least time.
    end = time.monotonic() + subject.pick(0.04, 0, 0.5)
    for turn in itertools.count():
        if turn >= times and time.monotonic() > end:
            return
        # Giving way at every line lets calls overtake one another, which a pause at one cannot.
        yielding = turn % 4 == 3 and not subject.backend.interpreted
        with traced(subject.backend, lambda _: time.sleep(0)) if yielding else nullcontext():
            y = call(x)
        identical(y, wanted, "the serial result")


@check("concurrency", kernel=True)
def test_real_threads(subject: Subject) -> None:
    """Threads at once on two cold layers, so that calls overlap inside native code."""
    rounds = [([1] * 6, 1, 12), ([5, 5, 9, 1, 70, 70], 1, 4), ([300] * 3, 1, 2), ([33] * 4, 2, 2)]
    sizes = subject.pick((512, 256), (128, 48))
    specs = subject.families(*sizes) + subject.families(*sizes, limit=1, dtypes=True)
    specs += subject.pick(subject.families(500, 250, limit=2), [])
    for turn, spec in enumerate(subject.some(list(dict.fromkeys(specs)), 2)):
        benches = [Bench(subject, spec, seed=seed) for seed in range(2)]
        usual = rounds if turn < (1 if subject.variant else 3) else rounds[1:2]
        for counts, team, times in subject.pick(usual, [([1, 1, 5, 5], 1, 1)], rounds):
            inputs = [with_outliers(benches[0], n, 13, seed) for seed, n in enumerate(counts)]
            inputs += inputs[-1:]
            kernels, work = [bench.fresh() for bench in benches], []
            with threads(team):
                for index, x in enumerate(inputs):
                    side = int(index % 3 == 1)
                    serial = benches[side].call(x).clone()
                    work.append(partial(_hammer, subject, kernels[side].matmul, x, serial, times))
                subject.case(f"{spec}, {len(inputs)} threads, two of them on one input", 2)
                together(work)


@check("concurrency")
def test_event_loop(subject: Subject) -> None:
    """The whole ``Linear`` under ``asyncio.to_thread``, as a web server calls it."""
    for spec in subject.families(limit=2):
        bench = Bench(subject, spec)
        count = subject.pick(32, 4)
        inputs = [with_outliers(bench, 1 + i % 5, 13 + i % 2 * 16, i) for i in range(count)]
        twin, layer = bench.linear(), bench.linear()
        subject.case(f"{spec}, {count} requests under asyncio")
        serial = [twin(x).clone() for x in inputs]
        results = started(partial(asyncio.run, _serve(layer, inputs))).result()
        for y, wanted in zip(results, serial, strict=True):
            identical(y, wanted, "the serial result")


async def _serve(layer: Callable[[Tensor], Tensor], inputs: list[Tensor]) -> list[Tensor]:
    count = torch.get_num_threads()
    pool = ThreadPoolExecutor(initializer=torch.set_num_threads, initargs=(count,))
    asyncio.get_running_loop().set_default_executor(pool)
    return await asyncio.gather(*(asyncio.to_thread(layer, x) for x in inputs))


@check("concurrency")
def test_side_streams(subject: Subject) -> None:
    """On a busy side stream, a kernel that launches on another stream reads its input too soon."""
    if subject.device.type != "cuda":
        pytest.skip("streams need a CUDA device")
    for spec in subject.families(1024, 1024, limit=3, dtypes=True):
        bench = Bench(subject, spec)
        for count in (1, 9, 300):
            inputs = [bench.normal(count, seed) for seed in range(4)]
            serial = [bench.call(x).clone() for x in inputs]
            torch.cuda.synchronize(spec.device)
            subject.case(f"{spec}, {count} rows on four side streams")
            results = together([partial(_on_a_stream, bench, x) for x in inputs])
            for y, wanted in zip(results, serial, strict=True):
                identical(y, wanted, "the result on the default stream")


def _on_a_stream(bench: Bench, x: Tensor) -> Tensor:
    stream = torch.cuda.Stream(x.device)
    with torch.cuda.stream(stream):
        late, ballast = torch.zeros_like(x), torch.ones(2048, 2048, device=x.device)
        for _ in range(20):
            ballast @ ballast
        y = bench.kernel.matmul(late.copy_(x)).clone()
    stream.synchronize()
    return y


@check("concurrency")
def test_soak(subject: Subject) -> None:
    """Thousands of lengths and calls on one layer: every result is right, and memory is flat."""
    for turn, spec in enumerate(subject.some(subject.families(64, 16, limit=3), 1)):
        bench = Bench(subject, spec)
        longest = subject.pick(2200 if turn == 0 else 64, 24, 5000)
        longest = max(24, min(longest, 2**26 // (spec.in_features * spec.out_features)))
        pool = bench.input(longest + 64)
        exact, bound = bench.expected(pool)
        # A prime stride visits each length once, in no order; decoding steps lie between them.
        lengths = [1 + step * 7919 % longest for step in range(longest)]
        lengths *= subject.pick(-(-250 // longest), 1)
        counts = [count for length in lengths for count in (length, *subject.pick((1, 1, 1), ()))]
        # Half the run lets bounded caches fill before memory is first measured.
        half, before = len(counts) // 2, {}
        for step, count in enumerate(counts):
            if step == half:
                before = _usage(spec.device)
            subject.case(f"{spec}, call {step + 1} of a soak, {count} rows")
            part = slice(step % 61, step % 61 + count)
            within(bench.kernel.matmul(pool[part].clone()), exact[part], bound[part])
        subject.doing(f"{spec}, the last {half} calls of a soak")
        allowed = {"Python objects": subject.pick(half // 8 + 200, 20000), "threads": 8}
        for name, used in _usage(spec.device).items():
            grown = used - before[name]
            limit = allowed.get(name, _SLACK if "bytes" in name else 8)
            require(grown <= limit, f"the number of {name} grew by {grown:,}, which is a leak")


@check("concurrency")
def test_layers_freed(subject: Subject) -> None:
    """A layer that is dropped gives its memory back."""
    for spec in subject.families(*subject.pick((1024, 1024), (128, 48)))[:1]:
        bench = Bench(subject, spec)
        x, before, watched = bench.input(1), {}, []
        for step in range(subject.pick(40, 6)):
            if step == 4:
                before = _usage(spec.device)
            subject.case(f"{spec}, building, calling and dropping layers")
            kernel = bench.fresh()
            kernel.matmul(x)
            watched.append(weakref.ref(kernel))
            del kernel
        for name, used in _usage(spec.device).items():
            grown = used - before[name]
            require("bytes" not in name or grown <= 2 * _SLACK, f"{grown:,} {name} were kept")
        kept = sum(reference() is not None for reference in watched)
        require(not kept, f"{kept} dropped layers are still held, by a global or a cache")


class _MallocInfo(ctypes.Structure):
    _fields_ = [("values", ctypes.c_size_t * 10)]


def _usage(device: torch.device) -> dict[str, int]:
    """What this process holds now."""
    gc.collect()
    process = psutil.Process()
    usage = {"threads": process.num_threads(), "Python objects": sys.getallocatedblocks()}
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if libc and hasattr(libc, "mallinfo2"):
        # glibc counts what was allocated and never touched, which the resident size does not.
        libc.mallinfo2.restype = _MallocInfo
        values = libc.mallinfo2().values
        usage["allocated bytes"] = values[4] + values[7]  # mapped blocks, and those in the heap
        libc.malloc_trim(0)
        usage["open files"] = process.num_fds()
    # The resident size is noisier than the others, so it counts in larger units.
    usage["resident 8 MiB blocks"] = process.memory_info().rss >> 23
    if device.type == "cuda":
        usage["GPU bytes"] = torch.cuda.memory_allocated(device)
    return usage
