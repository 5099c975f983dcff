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

STREAM, MAGIC = 0x5EED, 0x4B000000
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
    char *kinds = name[0] == 'r' ? "ppii" : name[0] == 'd' ? "pppppiiiiiii" :
                  name[0] == 'm' ? "pppppppiiiii" : "ppppppiiiii";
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
    torch.mm = lambda a, b, **_: a.new_zeros(len(a), b.shape[1])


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
    tensors = (codes, grids, None, None)
    prepared = product.Product(spec, layout.Layout.of(spec), tiles.CARDS["sm_90"], 128 << 20)
    prepared.device = on_cpu.device
    count, launches = ctypes.c_int.in_dll(driver, "count"), (Launch * 8).in_dll(driver, "launches")

    def sent(call, x):
        count.value = 0
        y = call(x, tensors)
        found = launches[: count.value]
        assert all(launch.stream == STREAM for launch in found)
        assert found[0].values[:4] == [codes.data_ptr(), grids.data_ptr(), 0, 0]
        print(*(launch.name.decode() for launch in found))
        return x.data_ptr(), y.data_ptr(), *found

    for m in (1, 16, 17):
        x, y, first, *rest = sent(prepared.multiply, torch.zeros(m, k, dtype=torch.float16))
        plan = prepared.fused[m - 1][1]
        assert first.grid[:] == [plan.tiles, plan.splits, 1]
        assert first.threads == 32 * plan.variant.warps
        assert first.values[4:6] == [x, y]
        assert first.values[6 + len(rest) :][:5] == [n, k, MAGIC, m, plan.steps]
        for last in rest:
            assert last.values[:4] == [first.values[6], y, m * n, plan.splits]
    for call, width in ((prepared.multiply, k), (prepared.input_gradient, n)):
        *_, only = sent(call, torch.zeros(5000, width, dtype=torch.float16))
        assert (only.grid[:], only.values[5:]) == ([8 * 2, 1, 1], [n, k, MAGIC, 0, 0, n, k])
    index, rows, only = sent(prepared.rows, torch.arange(3))
    assert only.values[4:10] == [index, rows, n, k, MAGIC, 3]


@contextlib.contextmanager
def broken_compiler():
    path = os.environ["PATH"]
    os.environ.pop("CC", None)
    os.environ["PATH"] = "/nonexistent"
    yield
    os.environ["PATH"] = path


if __name__ == "__main__":
    main(Path(sys.argv[1]))
