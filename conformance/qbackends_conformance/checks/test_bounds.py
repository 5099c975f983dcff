"""Shapes: a kernel touches only its own memory, and no offset overflows.

An unmasked load or store often gives the right result, until the day that a tensor lies at the
end of a mapping or beside live data.
"""

import ctypes
import mmap
import os
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import psutil
import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..bench import Bench, raw_bytes, within
from ..catalog import check
from ..settings import threads
from ..subject import Subject, require

HUGE = 2**31
_ALIGNMENT = 64
"""torch aligns and pads its allocations to this, and a kernel may count on it."""
_MARGIN, _CANARY = 1 << 16, 0xA5
_ALLOCATORS = (
    *(torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty),
    *(torch.zeros, torch.zeros_like, Tensor.new_zeros),
)


def _on(storage: Tensor, like: Tensor) -> Tensor:
    place = (like.storage_offset(), like.shape, like.stride())
    return like.new_empty(0).set_(storage.untyped_storage(), *place)


def _fenced(tensor: Tensor, *, writable: bool) -> Tensor:
    """A copy of a CPU tensor that ends where its mapping does, so that going further is fatal."""
    page, data = mmap.PAGESIZE, raw_bytes(tensor)
    length = -(-len(data) // page) * page
    area = mmap.mmap(-1, length + 2 * page, flags=mmap.MAP_PRIVATE)
    start = (page + length - len(data)) // _ALIGNMENT * _ALIGNMENT
    base = torch.frombuffer(area, dtype=torch.uint8).fill_(0xFF).data_ptr()
    copy = torch.frombuffer(area, dtype=torch.uint8, offset=start, count=len(data)).copy_(data)
    protect = ctypes.CDLL(None, use_errno=True).mprotect
    protect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    access = mmap.PROT_READ | mmap.PROT_WRITE * writable
    if protect(base, len(area), 0) or protect(base + page, length, access):
        pytest.skip(f"memory cannot be protected here ({os.strerror(ctypes.get_errno())})")
    return _on(copy, tensor)


class _Margins(TorchFunctionMode):
    """Follows each tensor that the backend allocates with bytes that must stay as they are."""

    def __init__(self) -> None:
        super().__init__()
        self._watched: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func not in _ALLOCATORS or "out" in (kwargs or {}) or not result.numel():
            return result
        data = raw_bytes(result)
        wider = torch.cat([data, data.new_full((_MARGIN,), _CANARY)])
        self._watched.append((result, wider[len(data) :]))
        return _on(wider, result)

    def require_intact(self) -> None:
        for tensor, margin in self._watched:
            spoiled = int((margin != _CANARY).sum())
            what = f"{tensor.dtype} {list(tensor.shape)}"
            require(not spoiled, f"it wrote {spoiled} bytes past the end of its own {what}")


def _benches(subject: Subject) -> list[Bench]:
    specs = subject.families(100, 37, dtypes=True) + subject.families(33, 17)
    specs += subject.families(192, 100) + subject.families(256, 16)
    return [Bench(subject, spec) for spec in subject.some(list(dict.fromkeys(specs)), 3)]


@check("shapes", kernel=True)
def test_stores_in_bounds(subject: Subject) -> None:
    """Nothing is written past the end of the result, or of scratch."""
    for bench in _benches(subject):
        for count in subject.pick((1, 5, 35, 131), (1, 5)):
            x = bench.input(count)
            subject.case(f"{bench.spec}, {count} rows")
            with _Margins() as margins:
                y = bench.kernel.matmul(x)
            margins.require_intact()
            bench.compare(y, x)


@check("shapes", kernel=True)
def test_loads_in_bounds(subject: Subject) -> None:
    """The input is read-only, and it and the layer's tensors end at a page that is not mapped."""
    if os.name != "posix" or subject.device.type != "cpu" or subject.backend.interpreted:
        pytest.skip("it protects pages, which needs POSIX and a native CPU kernel")
    for bench in _benches(subject):
        tensors = [t for t in chain(bench.kernel.buffers(), bench.kernel.parameters()) if t.numel()]
        originals = [tensor.data for tensor in tensors]  # alive, in case of a cached pointer
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.data = _fenced(original, writable=True)
        for count in (1, 5, 35, 131):
            x = bench.input(count)
            x[0, 0] = 60 if count == 5 else x[0, 0]
            hint = "a crash here is a write to the input, or a read past a tensor's end"
            subject.case(f"{bench.spec}, {count} rows in protected memory ({hint})")
            bench.compare(bench.kernel.matmul(_fenced(x, writable=False)), x, wide=count == 5)


@check("shapes")
def test_huge(subject: Subject) -> None:
    """More than 2**31 values in, then out, where 32-bit offsets wrap: right, or refused."""
    if not subject.full or subject.backend.interpreted:
        pytest.skip("it needs --full, and kernels that are not interpreted")
    on_cuda = subject.device.type == "cuda"
    free = torch.cuda.mem_get_info(subject.device)[0] if on_cuda else psutil.virtual_memory()[1]
    if free < 16 * HUGE:  # a 16-bit tensor, and a few float32 copies of it
        pytest.skip(f"it needs {16 * HUGE >> 30} GiB of free memory")
    for sizes in ((4096, 16), (64, 4096)):
        for spec in subject.families(*sizes, limit=1, dtypes=True)[-1:]:
            bench, period = Bench(subject, spec), 61
            pool = bench.input(period)
            x = pool.repeat(HUGE // max(spec.in_features, spec.out_features) // period + 2, 1)
            subject.case(f"{spec}, {len(x)} rows", 10)
            try:
                with threads(os.cpu_count() or 1):
                    y = bench.kernel.matmul(x)
            except Exception as error:
                subject.notes.append(f"it refused {len(x)} rows of {spec}: {error}")
                continue
            for start in (0, len(x) // period // 2 * period, len(x) - period):
                within(y[start : start + period], *bench.expected(pool))
            del x, y
