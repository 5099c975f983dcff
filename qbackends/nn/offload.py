"""Layers that accelerate offloads to the CPU or the disk.

accelerate moves a module's parameters by name, and a packed weight is not one. So an offloaded
layer fetches its own canonical tensors for each call, and packs them once they are on its device.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor, nn

from ..interface import LayerSpec, QuantLinear
from ..weight import QuantWeight


class Offloaded(QuantLinear):
    """A stand-in for a backend's kernel, which it builds anew for each call."""

    name = "offloaded"

    def __init__(
        self, weight: QuantWeight, spec: LayerSpec, build: Callable[..., QuantLinear], name: str
    ) -> None:
        nn.Module.__init__(self)
        self.spec, self._weight, self._build = spec, replace(weight, perm=None), build
        vars(self)["name"] = name

    def unpack(self) -> QuantWeight:
        return self._weight.to(self.spec.device)

    def rows(self, index: Tensor) -> Tensor:
        return self._weight.select(index.cpu()).to(self.spec.device).dequantize()

    def matmul(self, x: Tensor) -> Tensor:
        return self._build(self.unpack(), self.spec).matmul(x)
