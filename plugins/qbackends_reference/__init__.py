"""The reference backend: pure torch, for every scheme, dtype and device."""

from collections.abc import Iterable

import torch
from torch import Tensor

import qbackends
from qbackends.decode import Decoder

from .decoder import ReferenceDecoder


class ReferenceLinear(qbackends.QuantLinear):
    """Dequantizes a block of rows at a time, and multiplies in float32 or wider."""

    name = "reference"
    features = frozenset({"5 bits", "6 bits", "offsets", "multipliers", "iq4", "e2m1", "e4m3"})
    mixed_dtypes = True
    capturable = True

    def matmul(self, x: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        y = x.new_empty(x.shape[0], self.spec.out_features)
        for rows, block in self.unpack().blocks():
            y[:, rows] = wide @ block.dequantize().to(wide.dtype).T
        return y

    @classmethod
    def describe(cls) -> str:
        return f"torch {torch.__version__}"


@qbackends.hookimpl
def qbackends_quant_linears() -> Iterable[type[qbackends.QuantLinear]]:
    return [ReferenceLinear]


@qbackends.hookimpl
def qbackends_decoders() -> Iterable[type[Decoder]]:
    return [ReferenceDecoder]
