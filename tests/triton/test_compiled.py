"""The compiled kernels, and their way to the driver. Conformance compiles for every target."""

import shutil
from pathlib import Path

import pytest
import torch

import qbackends
from qbackends_triton import TritonLinear, tiles
from qbackends_triton.layout import Layout

pytest.importorskip("triton")
STUB = Path(__file__).with_name("stub_driver.py")


@pytest.mark.slow
@pytest.mark.parametrize("target", tiles.CARDS)
def test_each_regime_compiles_cleanly(target):
    kernels = {line.split()[0] for line in TritonLinear.compile_for(target, full=False)}
    dot = set() if target in ("sm_70", "sm_75") else {"mma"}
    few = "skinny" if dot and target.startswith("sm_") else "gemv"
    assert kernels == {few, "reduce", "dequantize", "gather"} | dot


def test_a_failed_compilation_raises():
    with pytest.raises(qbackends.BackendError, match="sm_10"):
        list(TritonLinear.compile_for("sm_10", full=False))


@pytest.mark.usefixtures("interpreter")
@pytest.mark.parametrize(
    ("code", "shared", "spilled", "fault"),
    [
        ("mma.sync cp.async.cg.shared", 1 << 20, 0, "shared memory"),
        ("mma.sync cp.async.cg.shared", 0, 8, "spills 8"),
        ("fma.rn.f32 ld.global.v4.b32", 0, 0, "no tensor cores"),
        ("mma.sync ld.global.v2.b32", 0, 0, "no 16-byte load"),
        ("ld.global.v4.b32 shfl.sync mma.sync", 0, 0, "between threads"),
        ("mma.sync ld.global.v4.b32 atom.global.add", 0, 0, "atomics"),
    ],
)
def test_inspection_finds_each_fault(code, shared, spilled, fault):
    from qbackends_triton import inspection

    card = tiles.CARDS["sm_80"]
    variant = tiles.fused(card, Layout(4, 128), torch.float16, 16, 4096)
    (found,) = inspection.faults(variant, card, inspection.Binary(code, 64, shared, spilled))
    assert fault in found


@pytest.mark.skipif(not shutil.which("gcc"), reason="Triton's launcher needs a C compiler")
@pytest.mark.skipif(torch.cuda.is_available(), reason="a real driver would be found first")
def test_launches_reach_the_driver_with_the_right_arguments(python, tmp_path):
    paths = {"TRITON_LIBCUDA_PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    lines = python(STUB, tmp_path, **paths).splitlines()
    products = ["skinny", "skinny", "mma reduce", "dequantize"]
    assert lines == ["no libcuda", "no compiler", *products, "dequantize", "gather"]
