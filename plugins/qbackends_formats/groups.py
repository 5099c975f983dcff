"""Tensor operations that several formats need: building groups, and moving packed codes."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from qbackends import CheckpointError, QuantWeight, Scheme, toolkit
from qbackends.formats import Settings
from qbackends.toolkit import row_blocks

INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)
COMMON_BITS = (2, 3, 4, 8)


def swap_nibbles(stream: Tensor) -> Tensor:
    """New bytes with their nibbles exchanged, so that the first code is in the low one."""
    return (stream << 4).bitwise_or_(stream >> 4)


def to_words(rows: Tensor) -> Tensor:
    """Rows of integers of any width as the same bit streams in int32, padded with zeros."""
    stream = rows.contiguous().flatten().view(torch.uint8).view(len(rows), -1)
    if spare := -stream.shape[1] % 4:
        stream = pad(stream, (0, spare))
    return stream.view(torch.int32)


def infer_size(width: int, groups: int, claimed: int | None) -> int | None:
    """The group size that cuts ``width`` inputs into ``groups``: the claimed one, if it fits."""
    if claimed is not None and claimed > 0 and -(-width // claimed) == groups:
        return claimed
    if groups == 1:
        return None
    least = -(-width // groups)
    for size in (1 << (least - 1).bit_length(), width // groups):
        if size and -(-width // size) == groups and (size & size - 1 == 0 or width % size == 0):
            return size
    raise CheckpointError(f"the scales have {groups} groups, which do not fit {width} inputs")


def assemble(
    bits: int,
    width: int,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    *,
    claimed_size: int | None,
    g_idx: Tensor | None = None,
    settings: Settings,
) -> QuantWeight:
    """A weight from codes [out, words] in input order, and scales and zeros [out, groups]."""
    groups, perm = scales.shape[1], None
    if g_idx is None:
        size = infer_size(width, groups, claimed_size)
    else:
        g_idx = g_idx.long()
        low, high = int(g_idx.min()), int(g_idx.max())
        if low < 0 or high >= groups:
            raise CheckpointError(
                f"its g_idx is out of range: it runs from {low} to {high}, for {groups} groups"
            )
        counts = g_idx.bincount(minlength=groups).tolist()
        size = counts[0] if groups > 1 else infer_size(width, 1, claimed_size)
        if bool((g_idx.diff() < 0).any()):
            g_idx, perm = g_idx.sort(stable=True)
            packed = gather_columns(packed, bits, perm)
        if len(set(counts[:-1])) > 1 or not 0 < counts[-1] <= counts[0]:
            settings.note("A g_idx has groups of unequal sizes, which no known tool writes.")
            size = math.gcd(*counts)
            scales = scales[:, g_idx[::size]]
            zeros = None if zeros is None else zeros[:, g_idx[::size]]
    if perm is None and (used := width * bits % 32):
        packed = packed.clone()
        packed[:, -1] &= (1 << used) - 1
    if zeros is not None:
        zeros = None if bool((zeros == 1 << bits - 1).all()) else zeros.contiguous()
    scheme = Scheme(bits, size, symmetric=zeros is None)
    return QuantWeight(scheme, width, packed.contiguous(), scales.contiguous(), zeros, perm)


def gather_columns(packed: Tensor, bits: int, order: Tensor) -> Tensor:
    """Packed rows whose field ``j`` is field ``order[j]`` of ``packed``, with any strides."""
    if 32 % bits:
        result = torch.empty(packed.shape, dtype=torch.int32, device=packed.device)
        for rows in row_blocks(len(packed), len(order), packed.device):
            codes = toolkit.unpack(packed[rows], bits, len(order))
            result[rows] = toolkit.pack(codes.gather(1, order.expand(len(codes), -1)), bits)
        return result
    # No field straddles words. Once a word holds one column of several rows, whole words move.
    (count, length), per_word = packed.shape, 32 // bits
    places = pad(order % per_word * length + order // per_word, (0, -len(order) % per_word))
    places = places.view(length, per_word).T.flatten()
    result = packed.new_empty(count + -count % per_word, length)
    # On a CPU this is 1 MiB, so each pass stays in the cache.
    step = next(row_blocks(count, 4 * length * per_word, packed.device)).stop * per_word
    for block, target in zip(packed.split(step), result.split(step), strict=True):
        if len(block) % per_word:
            block = pad(block, (0, 0, 0, -len(block) % per_word))
        planes = block.view(per_word, -1, length).mT.clone(memory_format=torch.contiguous_format)
        moved = _transpose_fields(planes).flatten(0, 1).index_select(0, places).view_as(planes)
        target.view(per_word, -1, length).copy_(_transpose_fields(moved).mT)
    if used := len(order) * bits % 32:
        result[:, -1] &= (1 << used) - 1
    return result[:count]


def _transpose_fields(planes: Tensor) -> Tensor:
    """In place, swap field ``i`` of each word in plane ``j`` with field ``j`` in plane ``i``."""
    half = len(planes) // 2
    while half:
        shift = 32 * half // len(planes)
        low = sum(((1 << shift) - 1) << start for start in range(0, 32, 2 * shift))
        upper, lower = planes.view(len(planes) // (2 * half), 2, -1).unbind(1)
        change = (upper >> shift).bitwise_xor_(lower).bitwise_and_(low)
        lower.bitwise_xor_(change)
        upper.bitwise_xor_(change.bitwise_left_shift_(shift))
        half //= 2
    return planes


def zero_points(weight: QuantWeight) -> Tensor:
    """The zero points as uint8 [out, groups], even for a symmetric weight, which stores none."""
    if weight.zeros is not None:
        return weight.zeros
    return torch.full_like(weight.scales, 1 << weight.scheme.bits - 1, dtype=torch.uint8)


def column_groups(weight: QuantWeight) -> Tensor:
    """The group of each stored column."""
    width = weight.in_features
    return torch.arange(width, device=weight.device) // weight.scheme.group_width(width)
