"""Llama's layer shapes on a GPU, for each contender in turn. run.py runs this and prints ratios.

"kernel" replays a CUDA graph, so no Python runs. "eager" calls the module from Python. Calls go
round enough copies of the layer that none finds its weight in the L2 cache.
"""

import copy
import functools
import os
import runpy
import time
from pathlib import Path

import pytest
import torch

CONTENDERS = runpy.run_path(str(Path(__file__).with_name("contenders.py")))["CONTENDERS"]
REHEARSAL = bool(os.environ.get("QBACKENDS_REHEARSAL"))
DEADLINE = float(os.environ.get("QBACKENDS_DEADLINE", "inf"))
DEVICE = torch.device("cpu" if REHEARSAL else "cuda:0")

# (inputs, outputs): 70B's square layer, which has the targets; 7B; the rest of 70B.
SHAPES = [(8192, 8192), (4096, 4096), (4096, 11008), (11008, 4096)]
SHAPES += [(8192, 1024), (8192, 28672), (28672, 8192)]
ROWS = [1, 16, 4096, 4, 64, 128, 256, 1024]
if REHEARSAL:
    SHAPES, ROWS = [(128, 64)], [1, 16, 130]

pytestmark = pytest.mark.skipif(
    not REHEARSAL and not torch.cuda.is_available(), reason="these benchmarks need a GPU"
)


@functools.lru_cache(len(CONTENDERS))
def layers(name, k, n):
    layer, dtype = CONTENDERS[name](k, n, DEVICE)
    if REHEARSAL:
        return [layer, copy.deepcopy(layer)], dtype
    cache = torch.cuda.get_device_properties(DEVICE).L2_cache_size
    count = -(-4 * cache // (k * n * 2 if name == "fp16" else k * n // 2))
    return [layer, *(copy.deepcopy(layer) for _ in range(count))], dtype


def captured(work):
    torch.cuda.empty_cache()  # the memory of earlier graphs cannot be freed during a capture
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        work()
        stream.synchronize()
        graph.capture_begin()  # torch.cuda.graph would collect garbage each time, which is slow
        try:
            work()
        finally:
            graph.capture_end()
    return graph.replay


@pytest.mark.parametrize(
    ("k", "n", "m", "mode", "name"),
    [
        (k, n, m, mode, name)
        for k, n in SHAPES
        for m in ROWS
        for mode in ("kernel", "eager")
        for name in CONTENDERS
    ],
)
@torch.no_grad()
def test_layer(benchmark, k, n, m, mode, name):
    if time.time() > DEADLINE:
        pytest.skip("out of time")
    try:
        copies, dtype = layers(name, k, n)
    except (ImportError, NotImplementedError) as error:
        pytest.skip(f"{name} cannot run here: {error}")
    x = torch.randn(m, k, device=DEVICE, dtype=dtype)
    # A round takes a millisecond or more, so that waiting for the card is under 1% of it.
    calls = 1 if REHEARSAL else 256 if m <= 16 else 32 if m <= 256 else max(2, 2**39 // (m * k * n))
    calls = min(calls, 256)
    wait = (lambda: None) if REHEARSAL else torch.cuda.synchronize

    def work():
        for call in range(calls):
            copies[call % len(copies)](x)

    y = copies[0](x)
    assert y.shape == (m, n)
    assert y.isfinite().all()
    wait()
    step = captured(work) if mode == "kernel" and not REHEARSAL else work
    benchmark.group = f"{k}->{n}, {m} rows, {mode}"
    card = "the CPU" if REHEARSAL else torch.cuda.get_device_name(DEVICE)
    benchmark.extra_info.update(k=k, n=n, m=m, mode=mode, name=name, calls=calls, card=card)
    benchmark.pedantic(lambda: (step(), wait()), rounds=1 if REHEARSAL else 5, warmup_rounds=1)
