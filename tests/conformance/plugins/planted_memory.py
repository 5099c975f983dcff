"""Backends that touch memory that is not theirs, or count on a layout that they are not owed."""

import ctypes
import threading

import torch
from planted_base import Right, caught_by


@caught_by("shapes/stores-in-bounds")
class StoresAWholeLastTile(Right):
    """The values are right. It spills only where there is room, so that pytest survives."""

    def matmul(self, x):
        y = x.new_empty(len(x), self.spec.out_features).copy_(self.product(x))
        spill = -y.shape[1] % 8 * y.element_size()
        if y.untyped_storage().nbytes() >= y.nbytes + spill:
            ctypes.memset(y.data_ptr() + y.nbytes, 0, spill)
        return y


class LoadsAWholeLastTile(Right):
    """An unmasked load of the weight, whose spare rows are thrown away."""

    name = "overreads"

    def matmul(self, x):
        rows, words = self.packed.shape
        ctypes.string_at(self.packed.data_ptr(), 4 * words * (rows + -rows % 8))
        return self.product(x)


class BorrowsItsInputNatively(Right):
    """torch cannot see this write, and it is undone before the call ends."""

    name = "scribbles"

    def matmul(self, x):
        ctypes.memmove(x.data_ptr(), ctypes.string_at(x.data_ptr(), x.nbytes), x.nbytes)
        return self.product(x)


@caught_by("tolerance/stale-scratch")
class LeavesOldPadding(Right):
    """Zero weights hide what earlier calls left in the padding, unless that is NaN."""

    local = threading.local()

    def matmul(self, x):
        width = x.shape[1] + -x.shape[1] % 32
        scratch = vars(self.local).setdefault("scratch", torch.zeros(2**18))
        padded = scratch[: len(x) * width].view(-1, width)
        padded[:, : x.shape[1]] = x
        weight = torch.nn.functional.pad(self.dense(), (0, width - x.shape[1]))
        return self.product(padded, weight).to(x.dtype)


@caught_by("sharding/output-slices")
class IgnoresTheStorageOffset(Right):
    def __init__(self, weight, spec):
        super().__init__(weight, spec)
        self.packed = weight.packed.as_strided(weight.packed.shape, weight.packed.stride(), 0)


@caught_by("sharding/input-slices", "shapes/generated")
class TakesAnyGroupForAPowerOfTwo(Right):
    @classmethod
    def decline(cls, spec):
        fits = spec.scheme.bits == 4 and (spec.scheme.group_size or 0) >= 32
        return None if fits else "use int4 in groups of 32 or more"

    def matmul(self, x):
        size = self.spec.scheme.group_size
        return self.product(x) * (2 if size & size - 1 else 1)


@caught_by("shapes/prompts")
class OverrunsAFixedWorkspace(Right):
    schemes = ("int8",)

    def matmul(self, x):
        y = self.product(x)
        if min(x.shape) > 1024:
            y[1024:, 1024:] = 0
        return y


@caught_by("shapes/inputs")
class IndexesInputsIn16Bits(Right):
    schemes = ("int8",)

    def matmul(self, x):
        return self.product(x[:, torch.arange(x.shape[1]).short().long()])
