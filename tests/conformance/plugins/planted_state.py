"""Backends that are right on their own, and wrong beside another call, layer or copy."""

import ctypes
import itertools
import threading
from typing import ClassVar

import torch
from planted_base import Right, caught_by

from qbackends_bitsandbytes import BitsAndBytesLinear


@caught_by("concurrency/interleaved-warm", "concurrency/layer-untouched")
class SharedOutlierColumns(Right):
    """Basaran 181: a call's outlier columns are kept on the layer."""

    def matmul(self, x):
        self.outliers = (x.abs() >= 6).any(0).nonzero().flatten()
        large = x[:, self.outliers].float()
        rest = self.product(x.float().index_fill(1, self.outliers, 0))
        return (rest + large @ self.dense()[:, self.outliers].T).to(x.dtype)


@caught_by("concurrency/interleaved-cold", "concurrency/interleaved-warm")
class StockModule(BitsAndBytesLinear):
    """bitsandbytes' own module. Its first call races, and it borrows a float16 input."""

    @classmethod
    def decline(cls, spec):
        fits = spec.dtype == torch.float16 and not spec.scheme.codebook
        return super().decline(spec) if fits else "use int8 in float16"

    def __init__(self, weight, spec):
        from bitsandbytes.nn import Int8Params, Linear8bitLt

        super().__init__(weight, spec)
        self.stock = Linear8bitLt(1, 1, bias=False, has_fp16_weights=False, threshold=6.0).eval()
        self.stock.weight = Int8Params(self.codes, False, CB=self.codes, SCB=self.absmax)

    def matmul(self, x):
        return self.stock(x)


@caught_by("concurrency/interleaved-warm", "concurrency/interleaved-paths")
class GlobalScratchOnOneLine(Right):
    scratch = torch.empty(2**20)

    def matmul(self, x):
        weight = self.dense().T
        return (self.scratch[: x.numel()].view(x.shape).copy_(x) @ weight).to(x.dtype)


@caught_by("concurrency/interleaved-warm")
class BorrowsItsInput(Right):
    def matmul(self, x):
        y = self.product(x.neg_())
        x.neg_()
        return -y


@caught_by("concurrency/real-threads")
class KeepsAGlobalStack(Right):
    """Right whenever one call ends inside another, so no single pause can find it."""

    stack: ClassVar = []

    def matmul(self, x):
        self.stack.append(x)
        weight = self.dense()
        return self.product(self.stack.pop(), weight)


@caught_by("concurrency/interleaved-cold")
class PacksOnFirstUse(Right):
    ready = False

    def matmul(self, x):
        if not self.ready:
            self.ready = True
            self.values = self.dense()
        return self.product(x, self.values)


@caught_by("concurrency/first-call")
class FillsAGlobalTableOnFirstUse(Right):
    table: ClassVar = {}

    def matmul(self, x):
        if not self.table:
            self.table["gain"] = torch.zeros(())
            self.table["gain"] += 1
        return self.product(x) * self.table["gain"]


@caught_by("concurrency/interleaved-layers")
class PacksThroughAGlobal(Right):
    def __init__(self, weight, spec):
        PacksThroughAGlobal.staged = weight
        super().__init__(PacksThroughAGlobal.staged, spec)


@caught_by("concurrency/event-loop", "concurrency/real-threads")
class WorksOnOneThreadOnly(Right):
    def __init__(self, weight, spec):
        super().__init__(weight, spec)
        self.local = threading.local()
        self.local.handle = 1

    def matmul(self, x):
        return self.product(x) * self.local.handle


@caught_by("concurrency/soak")
class FailsOnCall5000(Right):
    calls = itertools.count(1)

    def matmul(self, x):
        if next(self.calls) % 5000 == 0:
            raise RuntimeError("launch failed")
        return self.product(x)


@caught_by("concurrency/soak")
class CompilesForEachLength(Right):
    compiled: ClassVar = {}

    def matmul(self, x):
        self.compiled.setdefault(len(x), torch.empty(4096))
        return self.product(x)


@caught_by("concurrency/soak")
class LeaksNativeMemory(Right):
    def matmul(self, x):
        ctypes.memset(_malloc(32768), 1, 32768)
        return self.product(x)


def _malloc(size):
    malloc = ctypes.CDLL(None).malloc
    malloc.restype = ctypes.c_void_p
    return malloc(size)


@caught_by("concurrency/layers-freed")
class RemembersEveryLayer(Right):
    layers: ClassVar = set()

    def matmul(self, x):
        self.layers.add(self)
        return self.product(x)


@caught_by("tolerance/random-inputs")
class WritesToItsInput(Right):
    def matmul(self, x):
        return self.product(x.mul_(2)) / 2


@caught_by("tolerance/unpack")
class WritesToTheWeight(Right):
    def __init__(self, weight, spec):
        super().__init__(weight, spec)
        self.packed = weight.packed.clone()
        weight.packed.zero_()


@caught_by("tolerance/earlier-results")
class RecyclesItsResults(Right):
    pool: ClassVar = {}
    turns = itertools.count()

    def matmul(self, x):
        y = self.product(x)
        return self.pool.setdefault((y.shape, y.dtype, next(self.turns) % 8), y).copy_(y)


@caught_by("tolerance/reused-memory")
class CachesByAddress(Right):
    last = (None, None)

    def matmul(self, x):
        if self.last[0] != (key := (x.data_ptr(), x.shape, x._version)):
            self.last = key, x.clone()
        return self.product(self.last[1])


@caught_by("tolerance/reused-memory")
class CachesTheWeightBySpec(Right):
    weights: ClassVar = {}

    def matmul(self, x):
        return self.product(x, self.weights.setdefault(self.spec, self.dense()))


@caught_by("tolerance/global-state")
class DrawsRandomNumbers(Right):
    def __init__(self, weight, spec):
        super().__init__(weight, spec)
        self.matmul(torch.randn(1, spec.in_features))


@caught_by("copies/moved-memory")
class CachesAPointer(Right):
    def __init__(self, weight, spec):
        super().__init__(weight, spec)
        self.address = self.packed.data_ptr()

    def dense(self):
        weight = self.unpack()
        packed = torch.empty_like(weight.packed)
        ctypes.memmove(packed.data_ptr(), self.address, packed.nbytes)
        return type(weight)(**{**vars(weight), "packed": packed}).dequantize()


@caught_by("modes/inference-mode")
class ReadsTheVersionCounter(Right):
    def matmul(self, x):
        assert x._version >= 0
        return self.product(x)


@caught_by("concurrency/interleaved-paths")
class SharesScratchOnOnePath(Right):
    """Only one scheme, in one dtype, for a middling batch; and the scratch holds the weight."""

    scratch: ClassVar = {}

    def matmul(self, x):
        if self.zeros is not None and x.dtype == torch.bfloat16 and 16 < len(x) <= 32:
            self.scratch["weight"] = self.dense()
            return self.product(x, self.scratch["weight"])
        return self.product(x)


@caught_by("concurrency/layer-untouched", "concurrency/interleaved-paths")
class PadsOddLayersInItsOwnBuffer(Right):
    def __init__(self, weight, spec):
        super().__init__(weight, spec)
        self.register_buffer("staging", torch.zeros(8, spec.in_features))

    def matmul(self, x):
        if x.shape[1] % 32 and len(x) <= 8:
            return self.product(self.staging[: len(x)].copy_(x)).to(x.dtype)
        return self.product(x)


@caught_by("tolerance/random-inputs")
class PutsItsInputBack(BorrowsItsInput):
    pass


@caught_by("tolerance/mixed-dtypes")
class LowersTheMatmulPrecision(Right):
    """Left alone, this would also widen the tolerance."""

    def __init__(self, weight, spec):
        super().__init__(weight, spec)
        torch.set_float32_matmul_precision("high")
