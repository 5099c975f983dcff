"""Seeded weights and inputs for trying a backend. They leave torch's global generator alone."""

import torch
from torch import Tensor

from . import bitpack
from .codebooks import MULTIPLIERS, largest
from .interface import LayerSpec
from .scheme import Scheme
from .weight import QuantWeight

_MOST_FROM_THE_HOST = 1 << 24
"""CUDA draws the codes of a larger weight itself: the CPU would take seconds for an output layer.
Up to this size, a seed gives the same weight on every device."""


def random_weight(spec: LayerSpec, seed: int = 0) -> QuantWeight:
    """Uniform codes and zero points on ``spec.device``, with weights of the order of 0.05.

    The scales are as wide as rounding makes them, since a backend may have a kernel for each
    width: float32 for plain int8 and for code books in float32, and float16 otherwise.
    """
    scheme, rows, width = spec.scheme, spec.out_features, spec.in_features
    generator = torch.Generator().manual_seed(seed)
    source = generator
    if spec.device.type == "cuda" and rows * width > _MOST_FROM_THE_HOST:
        source = torch.Generator(spec.device).manual_seed(seed)
    words = bitpack.words(width, scheme.bits)
    packed = torch.empty(rows, words, dtype=torch.int32, device=source.device)
    packed.random_(-(2**31), 2**31, generator=source)
    if used := width * scheme.bits % 32:
        packed[:, -1] &= (1 << used) - 1
    if scheme.codebook == "e4m3":
        codes = packed.view(torch.uint8)
        codes -= ((codes & 127) == 127).to(torch.uint8)  # which is NaN
    scales = torch.empty(rows, scheme.blocks(width), dtype=torch.float32, device="cpu")
    scales.uniform_(0.05, 0.15, generator=generator)
    scales /= largest(scheme.levels) if scheme.levels else 1 << scheme.bits - 1
    tensors = {}
    if scheme.has_zeros:
        tensors["zeros"] = torch.empty_like(scales, dtype=torch.uint8)
        tensors["zeros"].random_(0, 1 << scheme.bits, generator=generator)
    floats = {"scales": scales}
    if scheme.offsets:
        floats["offsets"] = torch.empty_like(scales).uniform_(-0.15, -0.05, generator=generator)
    for name, codes_name in zip(floats, ("multipliers", "offset_multipliers"), strict=False):
        if scheme.multipliers is not None:
            tensors[codes_name], size = _multipliers(spec, scheme.multipliers, generator)
            floats[name] = floats[name] / size
    if not (scheme == Scheme(8) or (scheme.codebook and spec.dtype.itemsize > 2)):
        floats = {name: tensor.half() for name, tensor in floats.items()}
    return QuantWeight(scheme, width, packed, **floats, **tensors).to(spec.device)


def _multipliers(spec: LayerSpec, name: str, generator: torch.Generator) -> tuple[Tensor, float]:
    """Packed codes of every level from 1/256 of the largest on, and that largest. For the float
    types it is 1, which keeps the scales within float16."""
    kind = MULTIPLIERS[name]
    top = 1 if kind.block_size is None else largest(kind.levels)
    usable = [code for code, level in enumerate(kind.levels) if top / 256 <= abs(level) <= top]
    shape = (spec.out_features, spec.scheme.groups(spec.in_features))
    picks = torch.randint(len(usable), shape, generator=generator, device="cpu")
    return bitpack.pack(torch.tensor(usable, device="cpu")[picks], kind.bits), top


def exact_input(spec: LayerSpec, rows: int, seed: int = 0) -> Tensor:
    """[rows, in] that every float dtype, and 8-bit rounding in any blocks, holds exactly.

    The values are whole steps of 1/1024. Every fourth one, and the last, is 127 steps, so each
    block of a row has the same scale. All are below 1/8, so that none counts as an outlier.
    """
    generator = torch.Generator().manual_seed(seed)
    steps = torch.randint(-127, 128, (rows, spec.in_features), generator=generator, device="cpu")
    for columns in (slice(None, None, 4), slice(-1, None)):
        steps[:, columns] = torch.where(steps[:, columns] < 0, -127, 127)
    return (steps / 1024).to(spec.device, spec.dtype)
