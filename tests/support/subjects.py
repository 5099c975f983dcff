"""Every backend that runs on a CPU, with a scheme and a dtype that it takes."""

import pytest
import torch

import qbackends
from helpers import layers
from qbackends import registry

EVERY_BACKEND = [
    pytest.param(("reference", "int4-g32", torch.float32), id="reference"),
    pytest.param(("cpu", "int8", torch.float32), id="cpu-int8"),
    pytest.param(("cpu", "int4-g32", torch.float32), id="cpu-int4"),
    pytest.param(("aten", "int4-g32", torch.bfloat16), id="aten"),
    pytest.param(("bitsandbytes", "int8", torch.float32), id="bitsandbytes-int8"),
    pytest.param(("bitsandbytes", "nf4", torch.float32), id="bitsandbytes-nf4"),
    pytest.param(("triton", "int4-g32", torch.float32), id="triton", marks=pytest.mark.slow),
]


def interpret_triton(monkeypatch):
    """Interpret the kernels in this process. They stay so, and compiling takes a subprocess."""
    pytest.importorskip("triton")  # first, so that Triton's own library stays compilable
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    from qbackends_triton import kernels

    if not kernels.INTERPRETED:
        pytest.skip("an earlier test ran the kernels on a GPU; run this one alone")


def quantize(model, subject, monkeypatch):
    """``model`` on one of EVERY_BACKEND, head included. Skips if this machine cannot run it."""
    backend, scheme, dtype = subject
    if backend == "triton":
        interpret_triton(monkeypatch)
    spec = qbackends.LayerSpec(qbackends.Scheme.parse(scheme), 64, 64, torch.device("cpu"), dtype)
    if reason := registry.find(backend).decline(spec):
        pytest.skip(reason)
    qbackends.apply(model.to(dtype), scheme, backend=backend, head=scheme)
    assert {layer.backend for layer in layers(model).values()} == {backend}
    return model
