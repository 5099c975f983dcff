"""Rows of small integers as little-endian bit streams in int32 words, lowest bits first."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def words(count: int, bits: int) -> int:
    """The int32 words that hold ``count`` fields."""
    return -(-count * bits // 32)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Integers [rows, count] in [0, 2**bits) -> int32 [rows, words]. Spare bits are zero."""
    rows, count = codes.shape
    padded = -(-count // 32) * 32
    stream = torch.zeros(rows, padded, dtype=torch.uint8, device=codes.device)
    stream[:, :count] = codes
    if bits < 8:
        # Eight codes lie in an int64, a byte each. Close the gaps between pairs, then between
        # pairs of pairs, and so on, until they fill its lowest `bits` bytes.
        lanes = stream.view(torch.int64)
        for step in (1, 2, 4):
            low = _mask(bits * step, 16 * step)
            lanes = (lanes & low) | ((lanes >> (8 - bits) * step) & (low << bits * step))
        stream = lanes.view(torch.uint8).view(rows, padded // 8, 8)[..., :bits]
    stream = stream.contiguous().view(rows, padded * bits // 8)
    return stream.view(torch.int32)[:, : words(count, bits)].contiguous()


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """The inverse of ``pack``: int32 [rows, words] -> new uint8 [rows, count]."""
    rows, length = packed.shape
    if bits == 4:
        lanes = packed.to(torch.int64)
    else:
        stream = packed.new_empty(rows, length).copy_(packed).view(torch.uint8)
        if bits == 8:
            return stream[:, :count]
        stream = pad(stream, (0, -4 * length % bits)).unflatten(1, (-1, bits))
        lanes = pad(stream, (0, 8 - bits)).view(torch.int64).squeeze(2)
    for step in (4, 2, 1):
        low = _mask(bits * step, 16 * step)
        high = (lanes & (low << bits * step)).bitwise_left_shift_((8 - bits) * step)
        lanes = lanes.bitwise_and_(low).bitwise_or_(high)
    return lanes.reshape(-1).view(torch.uint8).view(rows, lanes.shape[1] * 8)[:, :count]


def _mask(ones: int, period: int) -> int:
    """A 64-bit mask with ``ones`` set bits at the bottom of every ``period``."""
    return sum(((1 << ones) - 1) << shift for shift in range(0, 64, period))
