"""Faults that Python cannot see: a race inside C, and offsets that wrap."""

import ctypes
import shutil
import subprocess

import pytest
import torch
from planted_base import Right

from qbackends_conformance.checks import test_bounds as bounds

KERNEL = """
void matmul(const float *x, const float *w, float *y, int m, int k, int n) {
    STORAGE volatile float row[16384];
    for (int j = 0; j < n; j++) {
        for (int p = 0; p < k; p++) row[p] = w[j * k + p];
        for (int i = 0; i < m; i++) {
            float sum = 0;
            for (int p = 0; p < k; p++) sum += x[i * k + p] * row[p];
            y[i * n + j] = sum;
        }
    }
}
"""


def native(tmp_path, storage):
    if not shutil.which("cc"):
        pytest.skip("it needs a C compiler")
    command = ["cc", "-O2", "-shared", "-fPIC", f"-DSTORAGE={storage}", "-xc", "-", "-o", "k.so"]
    subprocess.run(command, input=KERNEL, text=True, cwd=tmp_path, check=True)
    library = ctypes.CDLL(str(tmp_path / "k.so"))

    class Native(Right):
        schemes = ("int8",)

        def matmul(self, x):
            tensors = x.float(), self.dense(), torch.empty(len(x), self.spec.out_features)
            pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors)
            library.matmul(*pointers, *x.shape, self.spec.out_features)
            return tensors[2].to(x.dtype)

    return Native


@pytest.mark.parametrize(("storage", "status"), [("static", "failed"), ("auto", "passed")])
def test_static_scratch_in_native_code(run_check, tmp_path, storage, status):
    assert run_check(native(tmp_path, storage), "concurrency/real-threads").status == status


@pytest.mark.parametrize("name", ["long-sums", "saturation"])
def test_a_plain_float32_loop_is_accurate_enough(run_check, tmp_path, name):
    result = run_check(native(tmp_path, "auto"), f"tolerance/{name}")
    assert (result.status, result.message) == ("passed", "")


LIMIT = 2**20
"""Stands in for 2**31, which takes tens of gigabytes to reach."""


class WrapsInputOffsets(Right):
    def matmul(self, x):
        return self.product(x.flatten()[torch.arange(x.numel()) % LIMIT].view(x.shape))


class WrapsOutputOffsets(Right):
    def matmul(self, x):
        y = self.product(x)
        y.view(-1)[LIMIT:] = 0
        return y


class Refuses(Right):
    def matmul(self, x):
        if len(x) * max(x.shape[1], self.spec.out_features) > LIMIT:
            raise ValueError("too many rows; split the batch")
        return self.product(x)


@pytest.mark.parametrize(
    ("backend", "status"),
    [
        (WrapsInputOffsets, "failed"),
        (WrapsOutputOffsets, "failed"),
        (Refuses, "passed"),
        (Right, "passed"),
    ],
)
def test_a_huge_product_is_right_or_refused(run_check, monkeypatch, backend, status):
    monkeypatch.setattr(bounds, "HUGE", LIMIT)
    result = run_check(backend, "shapes/huge", full=True)
    assert result.status == status, result.message
    assert bool(result.notes) == (backend is Refuses)
