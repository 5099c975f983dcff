"""HQQ's safetensors checkpoints as a format. It reads and writes them without the hqq package.

A weight is ``(code - zero) * scale``, with a float zero point for each group. The groups are the
rows of a matrix [groups, size], whose top, middle and bottom parts share each word of ``W_q``.
"""

from typing import Any

import torch
from torch import Tensor

import qbackends
from qbackends import CheckpointError, QuantWeight, Scheme
from qbackends.formats import (
    Contents,
    Format,
    LayerInfo,
    Settings,
    Tensors,
    WritableFormat,
    take,
    take_scales,
)
from qbackends.toolkit import narrowed

PACKINGS = {2: "2bit_u8", 3: "3bit_32", 4: "4bit_u8", 5: "8bit_u8", 6: "8bit_u8", 8: "8bit_u8"}
FLAGS = {"channel_wise": 1, "encoded_state_dict": 1, "stores_quant_config": 1}
FLAGS |= dict.fromkeys(("offload_meta", "optimize", "quant_scale", "quant_zero"), 0)
FLAGS |= dict.fromkeys(("round_zero", "view_as_float"), 0)


def fields(bits: int) -> tuple[torch.dtype, list[int]]:
    """The dtype of ``W_q``, and the shift of each code in a word."""
    if bits == 3:
        return torch.int32, list(range(27, -1, -3))
    return torch.uint8, list(range(8 - bits, -1, -bits)) if bits < 5 else [0]


def grids(weight: QuantWeight) -> Tensor:
    """The scales and the float zero points, as [2, groups, 1] in one dtype."""
    scales = weight.scales.float()
    if weight.offsets is not None:
        zeros = (-weight.offsets.float() / scales).nan_to_num(0, 0, 0)
    elif weight.zeros is not None:
        zeros = weight.zeros.float()
    else:
        zeros = torch.full_like(scales, 1 << weight.scheme.bits - 1)
    return narrowed(torch.stack([scales, zeros])).reshape(2, -1, 1)


class Hqq(WritableFormat):
    name = "hqq"
    marks = ("W_q",)
    shares = (
        *("scale", "zero", "shape", "nbits", "group_size", "axis"),
        *("packing", "compute_dtype", "unpack_view_dtype", *FLAGS),
    )
    features = frozenset({"5 bits", "6 bits", "offsets"})

    def decode(self, tensors: Tensors, settings: Settings, in_features: int | None) -> QuantWeight:
        rows, width = take(tensors, "shape", (torch.int64,), 2).tolist()
        bits, size, axis = (
            take(tensors, name, (torch.int32, torch.float32)).item()
            for name in ("nbits", "group_size", "axis")
        )
        if bits not in PACKINGS or axis != 1 or size < 1 or width % size:
            raise CheckpointError(
                f"it has {bits:g} bits in groups of {size} along axis {axis}. This plugin reads 2 "
                "to 8 bits, in groups along axis 1 that divide the rows"
            )
        bits, size = int(bits), int(size)
        (dtype, shifts), groups = fields(bits), rows * width // size
        if take(tensors, "view_as_float", (torch.uint8,)) and "W_q" in tensors:
            tensors = {**tensors, "W_q": tensors["W_q"].view(dtype)}
        words = take(tensors, "W_q", (dtype,), -(-groups // len(shifts)), size)
        codes = torch.cat([(words >> shift).byte() & (1 << bits) - 1 for shift in shifts])
        codes = codes[:groups].view(rows, width)
        scales, zeros = (
            take_scales(tensors, n, groups, 1).view(rows, -1) for n in ("scale", "zero")
        )
        if torch.equal(zeros, zeros.round().clamp(0, (1 << bits) - 1)):
            return QuantWeight.from_codes(Scheme(bits, size, False), codes, scales, zeros.byte())
        # The product of two 16-bit floats is exact in float32.
        scheme, offsets = Scheme(bits, size, False, offsets=True), -zeros.float() * scales.float()
        return QuantWeight.from_codes(scheme, codes, scales, offsets=offsets)

    def outputs(self, tensors: Tensors) -> int:
        return int(take(tensors, "shape", (torch.int64,), 2)[0])

    def layer_refusal(self, layer: LayerInfo) -> str | None:
        scheme, width = layer.scheme, layer.in_features
        if scheme.codebook or layer.act_order or layer.is_conv1d:
            return "it holds no code book, act-order or Conv1D. Use the format 'qbackends'"
        groups = layer.out_features * scheme.groups(width)
        if width % scheme.group_width(width) or (
            scheme.bits in (2, 4) and groups % (8 // scheme.bits)
        ):
            return f"its groups must fill whole rows and bytes, and those of {scheme} do not"
        if scheme.offsets:
            weight = layer.unpack()
            back = self.decode(self.encode(weight), Settings(), width)
            if not torch.equal(back.dequantize(), weight.dequantize()):
                return "it stores each offset over its scale, which would round these. Use 'int4'"
        return None

    def encode(self, weight: QuantWeight) -> dict[str, Tensor]:
        bits, size = weight.scheme.bits, weight.scheme.group_width(weight.in_features)
        (dtype, shifts), (scales, zeros) = fields(bits), grids(weight)
        codes = weight.codes().reshape(-1, size).to(dtype)
        codes = torch.nn.functional.pad(codes, (0, 0, 0, -len(codes) % len(shifts)))
        parts = zip(codes.chunk(len(shifts)), shifts, strict=True)
        numbers = {"nbits": bits, "group_size": size, "axis": 1}
        texts = {
            "packing": PACKINGS[bits],
            "compute_dtype": scales.dtype,
            "unpack_view_dtype": dtype,
        }
        return {
            "W_q": torch.stack([part << shift for part, shift in parts]).sum(0, dtype=dtype),
            "scale": scales.clone(),
            "zero": zeros.clone(),
            "shape": torch.tensor([weight.out_features, weight.in_features]),
            **{name: torch.tensor(value, dtype=torch.int32) for name, value in numbers.items()},
            **{name: torch.tensor(value, dtype=torch.uint8) for name, value in FLAGS.items()},
            **{name: torch.tensor([*str(text).encode()]).byte() for name, text in texts.items()},
        }

    def describe(self, contents: Contents) -> dict[str, Any]:
        """Each layer carries its own settings, so these need only be typical."""
        scheme = contents.layers[0].scheme
        layer = {"nbits": scheme.bits, "group_size": scheme.group_size, "axis": 1}
        return {"quant_method": self.name, **layer, "skip_modules": contents.float_names}


@qbackends.hookimpl
def qbackends_formats() -> list[type[Format]]:
    return [Hqq]
