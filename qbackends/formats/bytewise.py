"""Helpers for formats that pack codes into bytes instead of words."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def swap_nibbles(stream: Tensor) -> Tensor:
    """uint8 with the first code in the high nibble -> new uint8 with it in the low one."""
    return (stream << 4).bitwise_or_(stream >> 4)


def to_words(rows: Tensor) -> Tensor:
    """Rows of integers of any width -> the same bit streams in int32, zero-padded."""
    stream = rows.contiguous().flatten().view(torch.uint8).view(len(rows), -1)
    if spare := -stream.shape[1] % 4:
        stream = pad(stream, (0, spare))
    return stream.view(torch.int32)
