"""Llama's layer shapes on a GPU, for each contender in turn. run.py runs this and prints ratios.

"kernel" replays a CUDA graph, so no Python runs. "eager" calls the module from Python, and
"forward+backward" also takes the input's gradient. Calls go around enough copies of the layer that
none finds its weight in the L2 cache.
"""

import copy
import functools

import pytest
import torch

from .contenders import CONTENDERS, VARIANTS
from .machine import DEVICE, REHEARSAL, card, wait

# (inputs, outputs): 70B's square layer, which has the targets; then 7B.
SHAPES = [(8192, 8192), (4096, 4096), (4096, 11008), (11008, 4096)]
ROWS, TRAINING_ROWS = [1, 16, 4096, 64, 256], 1024
if REHEARSAL:
    SHAPES, ROWS, TRAINING_ROWS = [(128, 64)], [1, 16, 130], 130


def grid(shapes):
    modes = ("kernel", "eager")
    return [
        (*s, m, mode, name) for s in shapes for m in ROWS for mode in modes for name in CONTENDERS
    ]


CASES = grid(SHAPES[:1])
CASES += [(*SHAPES[0], m, "kernel", name) for m in (1, 16) for name in VARIANTS]
CASES += [(*SHAPES[0], TRAINING_ROWS, "forward+backward", name) for name in ("fp16", "triton")]
CASES += grid(SHAPES[1:])

pytestmark = pytest.mark.filterwarnings("error::qbackends.QuantWarning")


@functools.lru_cache(len(CONTENDERS | VARIANTS))
def layers(name, k, n):
    layer, dtype = (CONTENDERS | VARIANTS)[name](k, n)
    if REHEARSAL:
        return [layer, copy.deepcopy(layer)], dtype
    cache = torch.cuda.get_device_properties(DEVICE).L2_cache_size
    bits = 16 if name == "fp16" else layer.scheme.bits if name in VARIANTS else 4
    count = -(-4 * cache // (k * n * bits // 8))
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
    ("k", "n", "name"), [(*s, "triton") for s in SHAPES] + [(*SHAPES[0], v) for v in VARIANTS]
)
def test_result(k, n, name):
    """What is timed is right, to within a few roundings of its dtype."""
    layer, dtype = (CONTENDERS | VARIANTS)[name](k, n)
    weight = layer.dequantize()
    for m in dict.fromkeys(case[2] for case in CASES if (*case[:2], case[4]) == (k, n, name)):
        x = torch.randn(m, k, device=DEVICE, dtype=dtype)
        pairs = [(layer(x), x.float() @ weight.T)]
        if m == TRAINING_ROWS:
            grad = torch.randn(m, n, device=DEVICE, dtype=dtype)
            y = layer(x.requires_grad_())
            pairs.append((torch.autograd.grad(y, x, grad)[0], grad.float() @ weight))
        for found, expected in pairs:
            error = float((found - expected).norm() / expected.norm())
            assert error < 2 * torch.finfo(dtype).eps, f"{m} rows"


@pytest.mark.parametrize(("k", "n", "m", "mode", "name"), CASES)
def test_layer(benchmark, k, n, m, mode, name):
    try:
        copies, dtype = layers(name, k, n)
    except (ImportError, NotImplementedError) as error:
        if name not in ("torch_int4", "bitsandbytes"):
            raise
        pytest.skip(f"{name} cannot run here: {error}")
    training = mode == "forward+backward"
    x = torch.randn(m, k, device=DEVICE, dtype=dtype, requires_grad=training)
    grad = torch.randn(m, n, device=DEVICE, dtype=dtype)
    # A round takes a millisecond or more, so that waiting for the card is under 1% of it. It is
    # whole laps of the copies, or the next round would start on those that this one ended on.
    least = 1 if REHEARSAL else 256 if m <= 16 else 64 if m <= 256 else 8
    turns = copies * -(-least // len(copies))

    def work():
        for layer in turns:
            y = layer(x)
            if training:
                torch.autograd.grad(y, x, grad)

    benchmark.group = f"{k}->{n}, {m} rows, {mode}"
    benchmark.extra_info.update(k=k, n=n, m=m, mode=mode, name=name, calls=len(turns), card=card())
    with torch.set_grad_enabled(training):
        y = copies[0](x)
        assert y.shape == (m, n)
        assert y.isfinite().all()
        wait()
        step = captured(work) if mode == "kernel" and not REHEARSAL else work
        benchmark.pedantic(lambda: (step(), wait()), rounds=1 if REHEARSAL else 5, warmup_rounds=1)
