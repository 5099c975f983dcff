"""The layers that torch's packed kernels multiply correctly, and faster than the reference."""

import math
import platform

import torch

import qbackends

_INT4 = "_weight_int4pack_mm"
_INT8 = "_weight_int8pack_mm"


def kernel_group(spec: qbackends.LayerSpec) -> int:
    """The group size that torch is told. It has no partial groups, and none above 256."""
    return math.gcd(spec.scheme.group_width(spec.in_features), spec.in_features, 256)


def has_tensor_cores(x: torch.Tensor) -> bool:
    """Whether torch multiplies ``x``'s dtype on tensor cores, and can keep the sums in float32."""
    if not x.is_cuda or torch.version.hip or "dtype" not in torch.ops.aten.mm.overloads():
        return False
    return x.dtype == torch.float16 or torch.cuda.get_device_capability(x.device) >= (8, 0)


def refusal(spec: qbackends.LayerSpec) -> str | None:
    scheme, width = spec.scheme, spec.in_features
    int4 = scheme.bits == 4 and not scheme.codebook
    if not int4 and not (scheme.bits == 8 and scheme.symmetric and scheme.groups(width) == 1):
        return f"torch has no kernel for {scheme}; use int4, or int8 without groups"
    if reason := _cpu(spec, int4) if spec.device.type == "cpu" else _accelerator(spec, int4):
        return reason
    if int4 and kernel_group(spec) < 32:
        return (
            "torch needs the inputs and the group size to be multiples of 32; use another backend"
        )
    if width % 16:
        return (
            "torch's int8 kernel reads past the end of a row, and is wrong or crashes, unless the "
            "inputs are a multiple of 16; use another backend"
        )
    if not 0 < width * spec.out_features < 1 << 30:
        return "torch indexes the weight with 32 bits, so this size is unsafe; use another backend"
    return None


def _cpu(spec: qbackends.LayerSpec, int4: bool) -> str | None:
    if spec.dtype != torch.bfloat16:
        return (
            "on the CPU, torch's kernels beat the reference only in bfloat16; "
            "load the model in bfloat16, or use the cpu backend"
        )
    neon = not int4 and platform.machine().lower() in ("arm64", "aarch64")
    if not neon and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return "torch's kernel is not vectorized for this CPU; use the cpu backend or the reference"
    return None


def _accelerator(spec: qbackends.LayerSpec, int4: bool) -> str | None:
    device, operator = spec.device, _INT4 if int4 else _INT8
    if device.type not in ("cuda", "mps", "xpu") or not (
        torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", device.type.upper())
    ):
        return f"this torch has no {operator} for {device.type}; upgrade it, or use another backend"
    if spec.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return f"torch has no kernel for {spec.dtype}; use bfloat16"
    if int4 and device.type == "xpu":
        return "torch's int4 kernel for xpu takes a layout that is not supported; use int8"
    if int4 and spec.dtype != torch.bfloat16:
        return "torch's int4 kernel is for bfloat16; load the model in it, or use another backend"
    if int4 and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return "torch's int4 kernel needs compute capability 8.0; use the triton backend"
    return None
