"""One 4096 x 4096 layer whose weights are not in cache, at each number of rows."""

import copy
import mmap
from importlib.util import find_spec

import pytest
import torch

import qbackends
from qbackends.selection import Selector

SIZE = 4096
# Emptying the cache evicts Python too. So a turn calls layer after layer, as a model does, and at
# one row int4 reads about as many bytes as the test of bandwidth.
COPIES = 24
SCHEMES = ("int4", "int8", "nf4", "fp4", "int3", "int2")
BANDWIDTH = "reading memory"
NO_BITSANDBYTES = None if find_spec("bitsandbytes") else "bitsandbytes is not installed"


def held_bytes(layer):
    return sum(tensor.nbytes for tensor in (*layer.parameters(), *layer.buffers()))


def torch_int4():
    codes = torch.randint(16, (SIZE, SIZE), dtype=torch.int32)
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    grid = torch.rand(SIZE // 128, SIZE, 2, dtype=torch.bfloat16)
    return lambda x: torch._weight_int4pack_mm_for_cpu(x, packed, 128, grid)


def torch_int8():
    codes = torch.randint(-127, 128, (SIZE, SIZE), dtype=torch.int8)
    scales = torch.rand(SIZE, dtype=torch.bfloat16)
    return lambda x: torch._weight_int8pack_mm(x, codes, scales)


def bitsandbytes(dense):
    import bitsandbytes as bnb

    int8 = bnb.nn.Linear8bitLt(SIZE, SIZE, bias=False, has_fp16_weights=False, threshold=6.0)
    nf4 = bnb.nn.Linear4bit(SIZE, SIZE, bias=False, quant_type="nf4")
    for name, layer in (("bitsandbytes int8", int8), ("bitsandbytes NF4", nf4)):
        layer.load_state_dict(dense.state_dict())
        yield name, ([layer.to("cpu").eval()], torch.float32)


@pytest.fixture(scope="module")
def layers():
    """name -> (layers with weights of their own, the dtype of their input)."""
    dense, selector = torch.nn.Linear(SIZE, SIZE, bias=False), Selector.of("cpu")
    found = {}
    for scheme in SCHEMES:
        layer = qbackends.Linear.from_float(dense, scheme, backend=selector)
        copies = [qbackends.Linear(layer.unpack(), backend=selector) for _ in range(COPIES)]
        found[f"qbackends {scheme}"] = copies, torch.float32
    found["float32"] = [dense, copy.deepcopy(dense)], torch.float32
    found["torch int4, bf16"] = [torch_int4() for _ in range(COPIES)], torch.bfloat16
    found["torch int8, bf16"] = [torch_int8() for _ in range(COPIES)], torch.bfloat16
    if not NO_BITSANDBYTES:
        found.update(bitsandbytes(dense))
    return found


@pytest.fixture(scope="module")
def memory():
    """Two buffers, each too large for a cache, on huge pages where the system has them."""
    region = mmap.mmap(-1, 512 << 20, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=torch.float32).fill_(1).chunk(2)


def turn(copies, x):
    def run():
        for layer in copies:
            layer(x)
        return len(copies)

    return run


@pytest.mark.parametrize("rows", [1, 2, 4, 8, 16, 32, 64, 256])
def test_rows(race, layers, memory, rows):
    x, (flush, stream) = torch.randn(rows, SIZE), memory
    count = max(1, COPIES // rows)
    contenders = {
        name: turn(copies[:count], x.to(dtype)) for name, (copies, dtype) in layers.items()
    }
    if rows == 1:
        contenders[BANDWIDTH] = lambda: stream.sum().numel() * stream.nbytes
    work = f"{rows} row{'s' * (rows > 1)}"
    rounds = {1: 21, 256: 7}.get(rows, 5)
    seconds = race.run(f"{work}, ms", contenders, rounds, before=flush.sum)
    race.show(work, {name: seconds[name] * 1e3 for name in layers})
    if rows == 256:
        race.against(work, "qbackends int4", "float32", 4)
    if rows in (1, 256):
        slowest = min(race.ratio(f"qbackends {scheme}", "float32") for scheme in SCHEMES)
        race.target(f"{work}: the slowest scheme over float32", slowest, least=1)
    if rows == 1:
        race.against(work, "qbackends int4", "torch int4, bf16", 2.5)
        race.against(work, "qbackends nf4", "bitsandbytes NF4", 10, NO_BITSANDBYTES)
        int4, int8 = (held_bytes(layers[f"qbackends int{bits}"][0][0]) for bits in (4, 8))
        share = race.ratio("qbackends int4", BANDWIDTH) * int4
        race.target(f"{work}: int4's share of the read bandwidth", share, least=0.9)
        share = race.ratio("qbackends int8", "qbackends int4") * int8 / int4
        race.target(f"{work}: int8's bytes a second over int4's", share, least=1)
        race.target("bits a weight that int4 holds, in groups of 128", int4 * 8 / SIZE**2, most=4.6)
        race.note(f"The machine read memory at {1e-9 / seconds[BANDWIDTH]:.1f} GB/s.")
