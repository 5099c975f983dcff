"""Whatever keeps Triton from launching is declined, with its remedy."""

import sys
import sysconfig

import pytest
import torch

import qbackends
from qbackends_conformance.subject import SCHEMES
from qbackends_triton import TritonLinear, toolchain

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")


def decline(scheme="int4-g64", device="cpu", dtype=torch.float16):
    scheme = qbackends.Scheme.parse(scheme)
    return TritonLinear.decline(qbackends.LayerSpec(scheme, 256, 64, torch.device(device), dtype))


@pytest.fixture(autouse=True)
def _not_interpreted(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@without_gpu
def test_a_cpu_model_does_not_import_triton(python):
    code = (
        "import sys, torch, qbackends;"
        "qbackends.Linear.from_float(torch.nn.Linear(8, 8), backend=['triton', 'reference']);"
        "print('triton' in sys.modules)"
    )
    assert python("-c", code) == "False\n"


@without_gpu
def test_a_missing_libcuda_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(tmp_path))
    assert "set TRITON_LIBCUDA_PATH" in decline()
    (tmp_path / "libcuda.so.1").touch()
    assert "libcuda" not in decline()


@without_gpu
def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "install gcc, or set CC" in decline()
    monkeypatch.setenv("CC", sys.executable)
    assert "compiler" not in decline()


@without_gpu
def test_missing_headers_are_named(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    assert "install python3-dev" in decline()
    (tmp_path / "Python.h").touch()
    assert "headers" not in decline()


def test_a_triton_that_will_not_import_is_named_and_the_next_backend_serves(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "pip install 'triton>=3.6'" in decline(device="cuda")
    assert "Triton does not import" in TritonLinear.describe()
    assert TritonLinear.compile_targets() == ()
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    model = torch.nn.Sequential(torch.nn.Linear(64, 64))
    qbackends.apply(model, "int4", backend=["triton", "reference"])
    assert model[0].backend == "reference"
    assert "Triton does not import" in str(qbackends.report(model))


@pytest.mark.parametrize(("capability", "refused"), [((6, 1), True), ((7, 0), False)])
def test_an_old_card_is_declined_before_anything_compiles(monkeypatch, capability, refused):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert (toolchain.card_problem(torch.device("cuda")) is not None) == refused
    if refused:
        assert "compute capability 6.1" in decline(device="cuda")


@pytest.mark.usefixtures("interpreter")
@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ({"dtype": torch.float64}, "use float16"),
        ({"device": "cuda"}, "unset it"),
    ],
)
def test_other_refusals(arguments, remedy):
    assert remedy in decline(**arguments)


@pytest.mark.usefixtures("interpreter")
def test_every_scheme_is_accepted():
    assert {decline(scheme=str(scheme)) for scheme in SCHEMES} == {None}
