"""The ``cpu`` backend's kernel: checks what the C code cannot, and hands it addresses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, get_num_threads

from qbackends import BackendError, InputError, LayerSpec, QuantLinear, QuantWeight, WeightError

from .extension import ISAS, MISSING, native
from .layout import DTYPES, Layout


class CpuLinear(QuantLinear):
    """Native kernels for every scheme. Its one buffer is ``packed``: see ``Layout``."""

    name = "cpu"
    features = frozenset({"5 bits", "6 bits", "offsets", "multipliers", "iq4", "e2m1", "e4m3"})
    priority = 100
    activation_bits = 8
    mixed_dtypes = True
    settings = ("isa", "turns")
    isa: ClassVar[str] = "auto"
    """The instruction set: "auto" for the fastest, or one that ``variants`` lists."""
    turns: ClassVar[int] = 1
    """Accepted, and without effect: the decoder batches concurrent callers."""

    @classmethod
    def decline(cls, spec: LayerSpec) -> str | None:
        if spec.device.type != "cpu":
            return f"it runs on the CPU, not on {spec.device}. Move the model there"
        if MISSING is not None:
            return MISSING
        if spec.dtype not in DTYPES:
            return f"it does not take {spec.dtype}. Use float32, bfloat16 or float16"
        if cls.isa != "auto" and cls.isa not in ISAS:
            return f"this machine cannot run isa={cls.isa}. Use auto, {', '.join(ISAS)}"
        return None

    def __init__(self, weight: QuantWeight, spec: LayerSpec) -> None:
        if (reason := self.decline(spec)) is not None:
            raise BackendError(f"The cpu backend cannot serve {spec}: {reason}.")
        if weight.perm is not None or not all(t.is_cpu for t in weight.tensors().values()):
            raise WeightError("The cpu backend needs a weight on the CPU, with no permutation.")
        weight.check_values()  # the kernels' overflow bounds need zero points in range
        super().__init__(weight, spec)
        for name in self._buffers.keys() - {"packed"}:
            delattr(self, name)
        sizes = (weight.in_features, weight.out_features)
        dtypes = [floats.dtype for floats in (weight.scales, weight.offsets) if floats is not None]
        self._layout = Layout(weight.scheme, *sizes, *dtypes)
        isa = 0 if self.isa == "auto" else ISAS.index(self.isa)
        self._call = (self._layout.to_bytes(), isa)
        self.packed = self._layout.pack(weight)

    def unpack(self) -> QuantWeight:
        return self._layout.unpack(self.packed)

    def matmul(self, x: Tensor) -> Tensor:
        if (y := self._multiply(x)) is None:
            raise InputError(
                f"The cpu backend needs [rows, {self._layout.inputs}] in float32, bfloat16 or "
                f"float16 on the CPU, not {x.dtype} {list(x.shape)} on {x.device}."
            )
        return y

    def shortcut(self, x: Tensor) -> Tensor | None:
        return self._multiply(x) if self.is_unchanged() else None

    def is_unchanged(self) -> bool:
        """Whoever replaces ``matmul``, in a subclass or on a layer, expects it to be called."""
        return getattr(self.matmul, "__func__", None) is _MATMUL

    def _multiply(self, x: Tensor) -> Tensor | None:
        layout, panels, dtype = self._layout, self._panels(), DTYPES.get(x.dtype)
        size = [*x.shape]
        if not size or size[-1] != layout.inputs or dtype is None or not x.is_cpu:
            return None
        if not x.is_contiguous() or x.is_neg():
            x = x.resolve_neg().contiguous()
        size[-1] = layout.outputs
        y = x.new_empty(*size)  # torch reads loose integers twice as fast as a list
        native.matmul(
            self._call[0], panels.data_ptr(), panels.nbytes, self._call[1],
            dtype, x.numel() // layout.inputs, x.data_ptr(), y.data_ptr(), get_num_threads(),
        )  # fmt: skip
        return y

    def rows(self, index: Tensor) -> Tensor:
        layout, panels = self._layout, self._panels()
        if index.ndim != 1 or index.dtype not in (torch.int64, torch.int32) or not index.is_cpu:
            raise InputError(
                "The cpu backend needs a 1-D integer index on the CPU, "
                f"not {index.dtype} {list(index.shape)} on {index.device}."
            )
        index = index.long().contiguous()
        out = index.new_empty(len(index), layout.inputs, dtype=torch.float32)
        weight = (self._call[0], panels.data_ptr(), panels.nbytes)
        if not native.rows(*weight, len(index), index.data_ptr(), out.data_ptr()):
            raise InputError(f"A row index lies outside 0..{layout.outputs - 1}.")
        return out

    def _panels(self) -> Tensor:
        panels = self._buffers["packed"]  # far quicker than Module.__getattr__
        if panels is None or not panels.is_cpu or not panels.is_contiguous():
            raise BackendError("The cpu backend's weight has left the CPU. Move it back.")
        return panels

    @classmethod
    def describe(cls) -> str:
        if MISSING is not None:
            return "no C extension"
        isa = ISAS[0] if cls.isa == "auto" else cls.isa
        threads = native.THREADS or "one thread, since no OpenMP library was found"
        return f"{isa}, {threads}, compiler {native.COMPILER}"

    @classmethod
    def variants(cls) -> Sequence[str]:
        return [f"isa={isa}" for isa in ISAS]


_MATMUL = CpuLinear.matmul
