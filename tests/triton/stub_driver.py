"""Run the GPU path against a libcuda that only records launches, and check what it is sent.

Triton's compiler, its C launcher and our host code are all real. The tensors are on the CPU.
"""

import contextlib
import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import torch
import triton

import qbackends
from qbackends import samples
from qbackends_triton import TritonLinear, layout, product, tiles, toolchain

STREAM = 0x5EED
SOURCE = r"""
#include <string.h>
typedef struct { unsigned grid[3], block[3], shared; void *stream; } Config;
struct { char name[16]; long grid[3], threads, stream, values[12]; } launches[8];
int count;
int cuCtxGetCurrent(void **context) { *context = &count; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) { *value = 227 << 10; return 0; }
int cuFuncGetAttribute(int *value, int which, void *f) { *value = which ? 0 : 1024; return 0; }
int cuModuleLoadData(void **module, void *image) { *module = image; return 0; }
int cuModuleGetFunction(char **f, void *module, char *name) { *f = strdup(name); return 0; }
int cuLaunchKernelEx(Config *config, char *name, void **parameters, void **extra) {
    char *kinds = name[0] == 'r' ? "ppii" : name[0] == 'd' ? "pppiiipii" : "pppiiipppii";
    strcpy(launches[count].name, name);
    for (int i = 0; i < 3; i++) launches[count].grid[i] = config->grid[i];
    launches[count].threads = config->block[0];
    launches[count].stream = (long)config->stream;
    long *values = launches[count].values;
    for (int i = 0; kinds[i]; i++)
        values[i] = kinds[i] == 'p' ? *(long *)parameters[i] : *(int *)parameters[i];
    count++;
    return 0;
}
"""


class Launch(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 16),
        ("grid", ctypes.c_long * 3),
        ("threads", ctypes.c_long),
        ("stream", ctypes.c_long),
        ("values", ctypes.c_long * 12),
    )


def build_stub(folder):
    header = Path(triton.__file__).parent / "backends/nvidia/include/cuda.h"
    names = set(re.findall(r"\bcu[A-Z]\w+", header.read_text()))
    names |= {f"{name}_v2" for name in names}
    idle = "".join(f"int {name}() {{ return 0; }}\n" for name in names if f"{name}(" not in SOURCE)
    library = folder / "libcuda.so.1"
    command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-xc", "-"]
    subprocess.run(command, input=SOURCE + idle, text=True, check=True)
    return ctypes.CDLL(str(library))


def pretend_there_is_an_h100():
    torch.cuda.is_available = lambda: True
    torch.cuda.current_device = lambda: 0
    torch.cuda.device = lambda device: contextlib.nullcontext()
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch._C._cuda_getCurrentRawStream = lambda index: STREAM
    toolchain.card_of = lambda device: tiles.CARDS["sm_90"]
    real = torch.mm
    torch.mm = lambda a, b, out_dtype: real(a.to(out_dtype), b.to(out_dtype))


def main(folder):
    pretend_there_is_an_h100()
    k, n = 1024, 200
    scheme = qbackends.Scheme.parse("int4-g128")
    spec, on_cpu = (
        qbackends.LayerSpec(scheme, k, n, torch.device(name), torch.float16)
        for name in ("cuda:0", "cpu")
    )
    assert "libcuda.so.1 was not found" in TritonLinear.decline(spec)
    print("no libcuda")
    driver = build_stub(folder)
    with broken_compiler():
        assert "no C compiler" in TritonLinear.decline(spec)
    print("no compiler")
    assert TritonLinear.decline(spec) is None

    weight = samples.random_weight(on_cpu)
    codes, (grids, _) = layout.pack_codes(weight, layout.Layout.of(spec)), layout.pack_grids(weight)
    multiply = product.prepared(spec, False, "", 128.0)
    count, launches = ctypes.c_int.in_dll(driver, "count"), (Launch * 8).in_dll(driver, "launches")
    for m in (1, 16, 200):
        count.value = 0
        x = torch.zeros(m, k, dtype=torch.float16)
        y = multiply(x, codes, grids, None)
        first, *rest = sent = launches[: count.value]
        assert all(launch.stream == STREAM for launch in sent)
        assert first.values[:6] == [codes.data_ptr(), grids.data_ptr(), 0, n, k, 0x4B000000]
        if m == 200:
            assert (first.grid[:], first.values[7:9]) == ([8 * 2, 1, 1], [0, n])
        else:
            plan = multiply.fused[m - 1][1]
            assert first.grid[:] == [plan.tiles, plan.splits, 1]
            assert first.threads == 32 * plan.variant.warps
            assert first.values[6:8] == [x.data_ptr(), y.data_ptr()]
            assert first.values[9:11] == [m, plan.steps]
            for last in rest:
                assert last.values[:4] == [first.values[8], y.data_ptr(), m * n, plan.splits]
        print(*(launch.name.decode() for launch in sent))


@contextlib.contextmanager
def broken_compiler():
    path = os.environ["PATH"]
    os.environ.pop("CC", None)
    os.environ["PATH"] = "/nonexistent"
    yield
    os.environ["PATH"] = path


if __name__ == "__main__":
    main(Path(sys.argv[1]))
