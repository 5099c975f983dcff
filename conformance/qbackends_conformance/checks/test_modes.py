"""Modes and compile: the torch contexts and tracers under which a layer may be called."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product

import pytest
import torch
from torch import nn

from qbackends.nn import ops

from ..bench import Bench, gradient_is_right, identical
from ..catalog import check
from ..subject import Subject, require
from ..tiny import models


@check("modes")
def test_autocast(subject: Subject) -> None:
    """The result has the dtype that ``nn.Linear`` would give."""
    for spec in subject.families(limit=3):
        bench = Bench(subject, spec)
        layer, x = bench.linear(), bench.exact(5)
        for dtype in (torch.bfloat16, torch.float16):
            subject.case(f"{spec}, autocast to {dtype}")
            with torch.autocast(spec.device.type, dtype):
                y = layer(x)
            require(y.dtype == dtype, f"the result is {y.dtype}")
            bench.compare(y, x.to(dtype))


@check("modes")
def test_inference_mode(subject: Subject) -> None:
    """A layer built or first called under ``inference_mode`` works outside it, and the reverse."""
    for spec in subject.families(limit=3):
        bench = Bench(subject, spec)
        outside = bench.linear()
        with torch.inference_mode():
            inside = bench.linear()
        for where, layer in (("outside", outside), ("under", inside)):
            subject.case(f"{spec}, built {where} inference_mode")
            with torch.inference_mode():
                x = bench.input(5)
                bench.compare(layer(x), x)
            x, dy = bench.input(5).requires_grad_(), bench.normal(5, width=spec.out_features)
            with torch.enable_grad():
                (y := layer(x)).backward(dy)
            bench.compare(y, x)
            gradient_is_right(bench, x.grad, dy)


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@check("modes")
def test_default_dtype(subject: Subject) -> None:
    """``from_pretrained`` builds layers while the default dtype is the model's."""
    for spec in subject.families(limit=3):
        bench = Bench(subject, spec)
        x = bench.input(5)
        subject.case(f"{spec}, built and called while the default dtype is bfloat16")
        with _default_dtype(torch.bfloat16):
            y = bench.fresh().matmul(x)
        require(y.dtype == x.dtype, f"the result is {y.dtype}")
        bench.compare(y, x)


@check("compile")
def test_fullgraph(subject: Subject) -> None:
    """One graph serves every length, with the eager results and a gradient."""
    for spec in subject.families(limit=2):
        bench = Bench(subject, spec)
        layer = nn.Sequential(bench.linear())
        subject.case(f"{spec}, torch.compile(fullgraph=True)", 4)
        torch.compiler.reset()
        compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
        for turn, count in enumerate(subject.pick((3, 5, 70), (3, 5))):
            x = bench.input(count)
            with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
                identical(compiled(x), layer(x), "the eager result")
        x, dy = bench.input(5).requires_grad_(), bench.normal(5, width=spec.out_features)
        with torch.enable_grad():
            compiled(x).backward(dy)
        gradient_is_right(bench, x.grad, dy)


@check("compile")
def test_cuda_graph(subject: Subject) -> None:
    """A layer that says it is ``capturable`` is recorded, and replayed on other inputs."""
    if subject.device.type != "cuda":
        pytest.skip("CUDA graphs need a CUDA device")
    benches = [Bench(subject, spec) for spec in subject.families(1024, 256, limit=3, dtypes=True)]
    capturable = [bench for bench in benches if bench.kernel.capturable]
    if benches and not capturable:
        pytest.skip("it is not capturable, so CUDA graphs leave its layers out")
    for bench, count in product(capturable, (1, 9, 40, 300)):
        layer, x = bench.linear(), bench.input(count)
        dy = bench.normal(count, width=bench.spec.out_features)
        ids = torch.arange(count, device=x.device) % bench.spec.out_features
        calls = [partial(layer, x), partial(bench.kernel.rows, ids)]
        calls += [partial(ops.input_gradient, bench.kernel, dy)]
        subject.case(f"{bench.spec}, {count} rows in a CUDA graph")
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(x.device)
        stream.wait_stream(torch.cuda.current_stream(x.device))
        with torch.cuda.stream(stream):
            for call in calls:  # torch's own libraries set a stream up at its first use
                call()
        with torch.cuda.graph(graph, stream=stream):
            results = [call() for call in calls]
        for given in (x, dy, ids):
            given.copy_(given.roll(1, -1))
        graph.replay()
        for result, call in zip(results, calls, strict=True):
            identical(result, call(), "the result outside a graph")


@check("compile")
def test_model_graph(subject: Subject) -> None:
    """A model with a tied embedding is traced whole, with the eager logits."""
    for tiny in models(subject, "qwen2", turn=1):
        ids = tiny.ids(1, 5)
        subject.case(f"{tiny.name}, torch.compile(fullgraph=True)", 4)
        torch.compiler.reset()
        compiled = torch.compile(tiny.model, fullgraph=True, backend="eager")
        tiny.close(compiled(ids, use_cache=False).logits, tiny.logits(tiny.twin, ids))


@check("compile")
def test_export(subject: Subject) -> None:
    """An exported layer gives the eager result at another length."""
    for spec in subject.families(limit=2):
        bench = Bench(subject, spec)
        layer = nn.Sequential(bench.linear())
        subject.case(f"{spec}, torch.export", 4)
        shapes = ({0: torch.export.Dim("rows")},)
        program = torch.export.export(layer, (bench.input(3),), dynamic_shapes=shapes)
        x = bench.input(9)
        identical(program.module()(x), layer(x), "the eager result")
