"""The bitsandbytes backend: LLM.int8(), NF4 and FP4, on the CPU and CUDA.

It calls bitsandbytes' functions, which hold no state, and never its modules, which do.
"""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

import qbackends

from . import codebook, int8, library


class BitsAndBytesLinear(qbackends.QuantLinear):
    """Holds ``codes`` in bitsandbytes' layout, with ``absmax``, its form of the scales."""

    name = "bitsandbytes"
    # Mostly by name: LLM.int8() is less accurate than the reference on the same weights, and a
    # row's result moves with the outliers of the other rows in its batch.
    priority = -1
    activation_bits = 8
    mixed_dtypes = True
    settings = ("threshold",)
    threshold: ClassVar[float] = 6.0
    """Input columns that reach this size are multiplied in float. 0 rounds every column."""

    @classmethod
    def decline(cls, spec: qbackends.LayerSpec) -> str | None:
        scheme = spec.scheme
        if scheme != int8.SCHEME and not scheme.codebook:
            return "it has kernels for int8, nf4 and fp4 only; use one of those schemes"
        if scheme.codebook and scheme.group_size not in codebook.GROUP_SIZES:
            return "its 4-bit groups are powers of two from 64 to 4096; use 'nf4' or 'fp4'"
        if spec.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            return "it takes float32, float16 and bfloat16 only; convert the model to one of them"
        if spec.device.type not in ("cpu", "cuda"):
            return "it runs on the CPU and CUDA only; move the model there"
        if not cls.threshold >= 0:
            return f"the outlier threshold is {cls.threshold}; give a positive one, or 0 for none"
        if not scheme.codebook and spec.in_features > int8.MAX_INPUTS:
            return f"its int32 sums can overflow past {int8.MAX_INPUTS} inputs; use another backend"
        return library.problem(spec.device)

    @classmethod
    def priority_for(cls, spec: qbackends.LayerSpec) -> int:
        # Its 4-bit kernels round no input, and on CUDA only Triton's are a match for them.
        return 50 if spec.scheme.codebook and spec.device.type == "cuda" else cls.priority

    @property
    def capturable(self) -> bool:  # type: ignore[override]
        """LLM.int8() reads its outliers back to the host."""
        return self.spec.scheme.codebook is not None

    def __init__(self, weight: qbackends.QuantWeight, spec: qbackends.LayerSpec) -> None:
        super().__init__(weight, spec)
        del self.packed
        self.codes: Tensor
        self.absmax: Tensor
        if spec.scheme.codebook:
            self.register_buffer("codes", codebook.pack(weight))
            self.scales = weight.scales.float().contiguous()
        else:
            self.register_buffer("codes", int8.pack(weight))
            self.register_buffer("absmax", weight.scales.float().flatten() * 127)

    def unpack(self) -> qbackends.QuantWeight:
        return self._canonical(self.codes, self.scales)

    def rows(self, index: Tensor) -> Tensor:
        return self._canonical(self.codes[index], self.scales[index]).dequantize()

    def _canonical(self, codes: Tensor, scales: Tensor) -> qbackends.QuantWeight:
        scheme, width = self.spec.scheme, self.spec.in_features
        packed = codebook.unpack(codes, width) if scheme.codebook else int8.unpack(codes)
        return qbackends.QuantWeight(scheme, width, packed, scales)

    def matmul(self, x: Tensor) -> Tensor:
        tensors: Any = self._buffers  # a module's attributes are slow to read
        if self.spec.scheme.codebook:
            return codebook.matmul(x, tensors["codes"], tensors["scales"], self.spec.scheme)
        return int8.matmul(x, tensors["codes"], tensors["absmax"], self.threshold)

    def input_gradient(self, grad: Tensor) -> Tensor | None:
        if grad.is_cpu or not self.spec.scheme.codebook:
            return None
        return codebook.input_gradient(grad, self.codes, self.scales, self.spec)

    @classmethod
    def describe(cls) -> str:
        return f"bitsandbytes {library.version() or 'missing'}, outlier threshold {cls.threshold:g}"


@qbackends.hookimpl
def qbackends_quant_linears() -> Iterable[type[qbackends.QuantLinear]]:
    return [BitsAndBytesLinear]
