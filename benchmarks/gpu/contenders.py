"""Ways to multiply by one layer. Each builder gives a module and the dtype of its input."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import qbackends
from qbackends import samples

from .machine import DEVICE

GROUP = 128
INT4 = f"int4-g{GROUP}"
Layer = tuple[nn.Module, torch.dtype]


def _spec(k: int, n: int, scheme: str, dtype: torch.dtype) -> qbackends.LayerSpec:
    return qbackends.LayerSpec(qbackends.Scheme.parse(scheme), k, n, DEVICE, dtype)


def fp16(k: int, n: int) -> Layer:
    layer = nn.Linear(k, n, bias=False, device=DEVICE, dtype=torch.float16)
    return layer.requires_grad_(False), torch.float16


def triton(k: int, n: int, scheme: str = INT4, dtype: torch.dtype = torch.float16) -> Layer:
    weight = samples.random_weight(_spec(k, n, scheme, dtype))
    return qbackends.Linear(weight, backend="triton", dtype=dtype), dtype


class TorchInt4(nn.Module):
    """torch's kernel alone, without the aten backend's correction or its path for many rows."""

    def __init__(self, codes: Tensor, grids: Tensor) -> None:
        super().__init__()
        self.codes, self.grids = codes, grids
        aten = torch.ops.aten
        self.kernel = aten._weight_int4pack_mm_for_cpu if codes.is_cpu else aten._weight_int4pack_mm

    def forward(self, x: Tensor) -> Tensor:
        return self.kernel.default(x, self.codes, GROUP, self.grids)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TorchInt4":
        return TorchInt4(self.codes.clone(), self.grids.clone())


def torch_int4(k: int, n: int) -> Layer:
    from qbackends_aten import AtenLinear

    spec = _spec(k, n, INT4, torch.bfloat16)
    if reason := AtenLinear.decline(spec):
        raise NotImplementedError(reason)
    packed = AtenLinear(samples.random_weight(spec), spec)
    return TorchInt4(packed.codes, packed.grids), spec.dtype


def linear4bit(values: Tensor) -> nn.Module:
    """bitsandbytes' own NF4 layer for a float16 matrix [out, in]."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    n, k = values.shape
    layer = Linear4bit(k, n, False, torch.float16, False, "nf4", device="meta")
    layer.weight = Params4bit(
        values, requires_grad=False, compress_statistics=False, quant_type="nf4", module=layer
    )
    return layer.to(DEVICE)


def bitsandbytes(k: int, n: int) -> Layer:
    return linear4bit(0.02 * torch.randn(n, k, device=DEVICE, dtype=torch.float16)), torch.float16


CONTENDERS: dict[str, Callable[[int, int], Layer]] = {
    build.__name__: build for build in (fp16, triton, torch_int4, bitsandbytes)
}
VARIANTS: dict[str, Callable[[int, int], Layer]] = {
    **{s: partial(triton, scheme=s) for s in ("int8", "int4-g32", "int3-g64", "int2-g32", "nf4")},
    **{s: partial(triton, scheme=s) for s in ("q4_k", "q6_k", "fp8", "nvfp4")},
    "int4-bfloat16": partial(triton, dtype=torch.bfloat16),
}
"""The triton backend in its other schemes and dtypes."""
