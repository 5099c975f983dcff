"""Copies and offload: a layer's whole state is its spec and its registered tensors."""

import copy
import io
import pickle
import tempfile
from dataclasses import replace
from functools import partial
from itertools import chain
from multiprocessing.connection import Connection
from typing import Any

import pytest
import torch
from torch import Tensor

from qbackends import registry
from qbackends.errors import describe

from ..bench import Bench, identical, raw_bytes, unpacks_to
from ..catalog import check
from ..subject import DTYPES, Failure, Subject, require
from ..tiny import models


def _installed(subject: Subject) -> bool:
    """A pickle names its backend, so only one that is installed can come back from it."""
    return subject.backend.name in registry.discover().backends


def _saved(layer: Any) -> Any:
    torch.save(layer, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


def _reloaded(other: Bench, layer: Any) -> Any:
    target = other.linear()
    target(other.input(3))
    target.load_state_dict(layer.state_dict())
    return target


@check("copies")
def test_copied_layers(subject: Subject) -> None:
    """deepcopy, pickle, ``torch.save`` and ``state_dict`` give a layer with the same results."""
    for spec in subject.some(subject.families(limit=3), 1):
        bench = Bench(subject, spec)
        layer, x = bench.linear(), bench.input(3)
        wanted = layer(x).clone()
        ways: dict[str, Any] = {"deepcopy": copy.deepcopy}
        ways["load_state_dict"] = partial(_reloaded, Bench(subject, spec, seed=1))
        if _installed(subject):
            ways |= {"pickle": lambda m: pickle.loads(pickle.dumps(m)), "torch.save": _saved}
        for what, way in ways.items():
            twin = way(layer)
            subject.case(f"{spec}, {what}")
            require(twin.backend == layer.backend, f"the copy runs on {twin.backend}")
            identical(twin(x), wanted, "the original's result")
            identical(layer(x), wanted, "the original's result before it was copied")


@check("copies")
def test_moves(subject: Subject) -> None:
    """``to`` another dtype and back loses nothing."""
    for spec in subject.some(subject.families(limit=3), 1):
        bench = Bench(subject, spec)
        layer = bench.linear()
        for dtype in (*DTYPES[::-1], spec.dtype):
            if subject.accepts(replace(spec, dtype=dtype)):
                subject.case(f"{spec}, moved to {dtype}")
                x = bench.exact(3).to(dtype)
                bench.compare(layer.to(dtype)(x), x)
                unpacks_to(layer.kernel, bench.weight)


@check("copies", kernel=True)
def test_moved_memory(subject: Subject) -> None:
    """A kernel's tensors move, as ``share_memory`` moves them, and their old place is wiped."""
    for spec in subject.families(limit=4):
        bench = Bench(subject, spec)
        x = bench.input(3)
        bench.verify(x)
        old = []
        for tensor in chain(bench.kernel.buffers(), bench.kernel.parameters()):
            old.append(tensor.data)
            tensor.data = tensor.data.clone()
        for tensor in old:
            raw_bytes(tensor).fill_(0x55)
        bench.verify(x, "after its tensors moved (is a pointer or a view of them kept?)")
        unpacks_to(bench.kernel, bench.weight)


@check("copies")
def test_spawned_worker(subject: Subject) -> None:
    """After ``share_memory``, this process and a spawned one get the same results as before."""
    if not _installed(subject):
        pytest.skip("a spawned process can find only an installed backend")
    work, wanted = [], []
    for spec in subject.families(limit=3):
        bench = Bench(subject, spec)
        layer, x = bench.linear(), bench.input(3)
        subject.case(f"{spec}, after share_memory")
        wanted.append(layer(x).float().cpu())
        identical(layer.share_memory()(x).float().cpu(), wanted[-1], "the result before it")
        work.append((layer, x))
    if not work:
        return
    subject.case("a spawned worker", 4)
    context = torch.multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    worker = context.Process(target=_answer, args=(work, writer), daemon=True)
    worker.start()
    writer.close()
    try:
        answer = reader.recv()
    except EOFError:
        raise Failure("it died without an answer") from None
    finally:
        worker.join()
    require(not isinstance(answer, str), f"it raised {answer}")
    for values, y in zip(answer, wanted, strict=True):
        identical(torch.tensor(values), y, "this process's result")


def _answer(work: list[tuple[Any, Tensor]], writer: Connection) -> None:
    torch.set_num_threads(1)
    try:
        writer.send([layer(x).float().tolist() for layer, x in work])
    except Exception as error:
        writer.send(describe(error))


@check("offload")
def test_accelerate(subject: Subject) -> None:
    """A model whose layers accelerate keeps on disk, and packs anew for each call."""
    subject.doing("importing accelerate", 4)
    try:
        from accelerate import dispatch_model
    except ImportError:
        pytest.skip("it needs accelerate: pip install accelerate")
    for tiny in models(subject, turn=1):
        ids, device = tiny.ids(1, 5), str(subject.device)
        subject.case(f"{tiny.name}, offloaded to disk", 2)
        wanted = tiny.logits(tiny.model, ids)
        tiny.close(wanted, tiny.logits(tiny.twin, ids))
        places = {f"model.{name}": device for name, _ in tiny.model.model.named_children()}
        places |= {"model.layers": "disk", "lm_head": device}
        with tempfile.TemporaryDirectory() as folder:
            model = dispatch_model(tiny.model, places, main_device=device, offload_dir=folder)
            for _ in range(2):
                identical(tiny.logits(model, ids), wanted, "the logits before it was offloaded")
