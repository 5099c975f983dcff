"""Ways to multiply by one layer. Each builder gives a module and the dtype of its input."""

import torch

import qbackends
from qbackends import samples

GROUP = 128


def _weight(k, n, device, dtype=torch.float16):
    scheme = qbackends.Scheme(4, GROUP, symmetric=False)
    spec = qbackends.LayerSpec(scheme, k, n, device, dtype)
    return samples.random_weight(spec), spec


def fp16(k, n, device):
    return torch.nn.Linear(k, n, bias=False, device=device, dtype=torch.float16), torch.float16


def triton(k, n, device):
    weight, spec = _weight(k, n, device)
    return qbackends.Linear(weight, backend="triton", dtype=spec.dtype), spec.dtype


class TorchInt4(torch.nn.Module):
    """torch's kernel alone, without the aten backend's correction or its path for many rows."""

    def __init__(self, codes, grids):
        super().__init__()
        self.codes, self.grids = codes, grids
        aten = torch.ops.aten
        self.kernel = aten._weight_int4pack_mm_for_cpu if codes.is_cpu else aten._weight_int4pack_mm

    def forward(self, x):
        return self.kernel.default(x, self.codes, GROUP, self.grids)

    def __deepcopy__(self, memo):
        return TorchInt4(self.codes.clone(), self.grids.clone())


def torch_int4(k, n, device):
    from qbackends_aten import AtenLinear

    weight, spec = _weight(k, n, device, torch.bfloat16)
    if reason := AtenLinear.decline(spec):
        raise NotImplementedError(reason)
    packed = AtenLinear(weight, spec)
    return TorchInt4(packed.codes, packed.grids), spec.dtype


def bitsandbytes(k, n, device):
    from bitsandbytes.nn import Linear4bit

    layer = Linear4bit(k, n, False, torch.float16, False, "nf4", device="meta")
    values = torch.randn(n, k, device=device, dtype=torch.float16)
    layer.weight = type(layer.weight)(
        values, requires_grad=False, compress_statistics=False, quant_type="nf4", module=layer
    )
    return layer.to(device), torch.float16


def gemlite(k, n, device):
    from gemlite import DType, GemLiteLinear, set_autotune

    set_autotune("fast")
    weight, _ = _weight(k, n, device)
    layer = GemLiteLinear(4, GROUP, k, n, DType.FP16, DType.FP16)
    layer.pack(weight.codes(), weight.scales, weight.zeros.half(), None)
    return layer, torch.float16


CONTENDERS = {build.__name__: build for build in (fp16, triton, torch_int4, bitsandbytes, gemlite)}
