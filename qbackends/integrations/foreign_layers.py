"""Read the live layers of bitsandbytes, ChatGLM, and the GPTQ and AWQ libraries, exactly."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn

from .. import bitpack
from ..errors import WeightError, describe
from ..formats import Settings, Tensors, registry
from ..weight import QuantWeight, row_blocks

_GPTQ_TENSORS = ("qweight", "qzeros", "scales", "g_idx", "zeros")
# The kernels of auto-gptq and gptqmodel that leave `qweight` as the file has it.
_PLAIN_KERNELS = {"cuda", "cuda-old", "triton"}
_PLAIN_CLASSES = ("Torch", "Triton")
_PLAIN_AWQ = ("WQLinear_GEMM", "AwqTorch", "AwqGEMM", "TorchAtenAwq", "TorchFusedAwq")


def is_foreign(module: nn.Module) -> bool:
    """Whether ``module`` is a linear layer of bitsandbytes, ChatGLM, or a GPTQ or AWQ library."""
    if _from(module, "bitsandbytes") and isinstance(module, nn.Linear):
        weight = module.weight
        return weight.dtype == torch.int8 or getattr(weight, "quant_state", None) is not None
    if "Embedding" in type(module).__name__:
        return False
    tensors = {*module._parameters, *module._buffers, *vars(module)}
    return {"qweight", "scales"} <= tensors or {"weight_scale", "weight_bit_width"} <= tensors


def read(module: nn.Module, name: str) -> QuantWeight:
    """The weight of a foreign layer."""
    try:
        with torch.no_grad():
            weight = _read(module)
        weight.check_values()
    except Exception as error:
        raise WeightError(
            f"Cannot take over layer {name!r}, a {type(module).__name__} ({describe(error)}). "
            "Open its checkpoint with qbackends.load instead."
        ) from error
    return weight


def _from(module: nn.Module, package: str) -> bool:
    return any(cls.__module__.partition(".")[0] == package for cls in type(module).__mro__)


def _first(module: nn.Module, *names: str) -> Any:
    return next((v for name in names if (v := getattr(module, name, None)) is not None), None)


def _decode(tensors: Tensors, values: dict[str, Any], width: int) -> QuantWeight:
    """Decode a layer's tensors as if they came from a checkpoint with the settings ``values``."""
    settings = Settings(values)
    if (format := registry.detect(tensors, settings)) is None:
        raise WeightError("it has no scales for its codes")
    return format.decode(tensors, settings, width)


def _read(module: Any) -> QuantWeight:
    width = _first(module, "in_features", "infeatures")
    if _from(module, "bitsandbytes"):
        return _decode(_bitsandbytes_tensors(module), {}, width)
    if hasattr(module, "weight_bit_width"):
        width = module.weight.shape[1] * 8 // module.weight_bit_width
        return _decode(module.state_dict(), {"quantization_bit": module.weight_bit_width}, width)
    if _first(module, "adapter", "had_K") is not None:
        raise WeightError("it applies an adapter or a rotation of its own")
    tensors = {k: t for k in _GPTQ_TENSORS if (t := getattr(module, k, None)) is not None}
    values = {
        "bits": _first(module, "bits", "w_bit"),
        "group_size": _first(module, "group_size", "groupsize"),
        "sym": False,  # a live layer computes with the zero points that it has, whatever its label
    }
    kernel = type(module).__name__
    repacked = getattr(module, "linear_mode", None) == "inference"
    if kernel.startswith(_PLAIN_AWQ) and not repacked:
        return _decode(tensors, values, width)
    if _from(module, "gptqmodel"):
        is_gptq = hasattr(module, "qzero_format")
        values["checkpoint_format"] = "gptq" if is_gptq and _is_gptq_v1(module) else "gptq_v2"
        values["meta"] = {"quantizer": ["gptqmodel"]}
        plain = is_gptq and kernel.startswith(_PLAIN_CLASSES) and not repacked
        plain &= module.qweight.dtype != torch.uint8 and not getattr(module, "planar", False)
    else:
        plain = getattr(module, "QUANT_TYPE", "cuda") in _PLAIN_KERNELS
    if plain:
        return _decode(tensors, values, width)
    return _measure(module, tensors, values, width)


def _bitsandbytes_tensors(module: Any) -> Tensors:
    """A bitsandbytes layer's tensors, as its checkpoints have them.

    On a CPU with AVX512-BF16, a 4-bit layer repacks itself at its first call. Its ``state_dict``
    then changes the layer, and either rounds the scales again or leaves them transposed.
    """
    state: Any = getattr(module.weight, "quant_state", None)
    if not getattr(state, "packing_format_for_cpu", False):
        return dict(module.state_dict())
    from bitsandbytes.functional import _convert_weight_packed_for_cpu_inverse as restore

    state = copy.copy(state)
    state.absmax, state.original_nested = state.absmax.T.flatten().float(), False
    codes, state = restore(module.weight.data, state)
    return {"weight": codes} | {f"weight.{k}": t for k, t in state.as_dict(packed=True).items()}


def _is_gptq_v1(module: Any) -> bool:
    """Whether a gptqmodel layer stores its zero points less one, as GPTQ's first format does."""
    # qzero_format() says 1 until a layer is converted, even one that came with true zero points.
    if module.qzero_format() != 1:
        return False
    if (stored := getattr(module, "format", None)) is not None:
        return bool(stored == "gptq")
    return not getattr(module, "REQUIRES_FORMAT_V2", False)


def _measure(
    module: Any, tensors: dict[str, Tensor], values: dict[str, Any], width: int
) -> QuantWeight:
    """Read a layer whose kernel has shuffled its codes, by running it on the identity matrix."""
    scales, bits = tensors["scales"], values["bits"]
    if tensors["qzeros"].is_floating_point():  # torch's own kernel keeps (8 - zero) * scale
        steps = tensors["qzeros"].float() / scales.float().masked_fill(scales == 0, 1)
        zeros = bitpack.pack(((1 << bits - 1) - steps).round().clamp(0, (1 << bits) - 1), bits)
        tensors, values = tensors | {"qzeros": zeros}, values | {"checkpoint_format": "gptq_v2"}
    blank = scales.new_zeros(bitpack.words(width, bits), scales.shape[1], dtype=torch.int32)
    grid = _decode(tensors | {"qweight": blank}, values, width)
    size = grid.scheme.group_width(width)
    columns = torch.arange(width, device=grid.device)
    inputs = columns if grid.perm is None else grid.perm
    codes = blank.new_empty(grid.out_features, width, dtype=torch.uint8)
    # A large input keeps the bias, which is rounded with the output, from blurring the codes.
    gain, offset = 256, module.forward(scales.new_zeros(1, width)).float()
    for block in row_blocks(width, max(width, grid.out_features), grid.device):
        probe = nn.functional.one_hot(inputs[block], width).to(scales.dtype) * gain
        group = columns[block] // size
        scale = grid.scales[:, group].float()
        steps = (module.forward(probe).float() - offset).T / (
            gain * scale.masked_fill(scale == 0, 1)
        )
        exact = steps + (1 << bits - 1 if grid.zeros is None else grid.zeros[:, group])
        codes[:, block] = exact.round().clamp(0, (1 << bits) - 1)
        if not bool(((exact - codes[:, block]).abs() < 0.25).all()):
            raise WeightError("its kernel has repacked the weight in a way that we cannot read")
    return QuantWeight.from_codes(grid.scheme, codes, grid.scales, grid.zeros, grid.perm)
