"""NF4 and FP4. The inputs are not rounded."""

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

import qbackends

from .library import by_blocks, ops

GROUP_SIZES = (64, 128, 256, 512, 1024, 2048, 4096)


def pack(weight: qbackends.QuantWeight) -> Tensor:
    """uint8 [out, padded in / 2], the first code of each pair in the high nibble.

    bitsandbytes' groups run on from one row into the next, so rows are padded to whole groups.
    """
    words = weight.scales.shape[1] * (weight.scheme.group_size or 0) // 8
    packed = pad(weight.packed, (0, words - weight.packed.shape[1]))
    return _swap_nibbles(packed.flatten().view(torch.uint8)).view(-1, 4 * words)


def unpack(codes: Tensor, in_features: int) -> Tensor:
    """The inverse of ``pack``: canonical int32 [out, words]."""
    return _swap_nibbles(codes).view(torch.int32)[:, : -(-in_features // 8)].contiguous()


def matmul(x: Tensor, codes: Tensor, scales: Tensor, scheme: qbackends.Scheme) -> Tensor:
    """[m, in] -> [m, out]."""
    width = 2 * codes.shape[1]
    # Most CPUs multiply float32 several times faster than either 16-bit type.
    inputs = x.float() if x.is_cpu else x
    if width != x.shape[1] or inputs.data_ptr() % 16:  # CUDA loads 16 aligned bytes at a time
        inputs = pad(inputs, (0, width - x.shape[1]))
    grid = (scheme.group_size, scheme.codebook)

    def product(block: Tensor, absmax: Tensor) -> Tensor:
        shape = (block.shape[0], width)
        if x.is_cpu:  # there gemm_4bit is these two steps, behind one more dispatch in Python
            values = ops().dequantize_4bit.default(block, absmax, *grid, shape, torch.float32)
            return linear(inputs, values)
        y: Tensor = ops().gemm_4bit.default(
            inputs, block.view(-1, 1), shape, absmax.view(-1), *grid
        )
        return y

    result = by_blocks(product, inputs, codes, scales)
    return result if inputs is x else result.to(x.dtype)


def input_gradient(
    grad: Tensor, codes: Tensor, scales: Tensor, spec: qbackends.LayerSpec
) -> Tensor:
    """[m, out] -> [m, in], through the whole weight in floats, as bitsandbytes' own layer does."""
    grid, shape = (spec.scheme.group_size, spec.scheme.codebook), (len(codes), 2 * codes.shape[1])
    dequantize = ops().dequantize_4bit.default
    values: Tensor = dequantize(codes.view(-1, 1), scales.view(-1), *grid, shape, grad.dtype)
    return grad @ values[:, : spec.in_features]


def _swap_nibbles(data: Tensor) -> Tensor:
    return (data << 4).bitwise_or_(data >> 4)
