"""FP8 and FP4 weights, which several formats store alike under different names."""

from __future__ import annotations

import torch
from torch import Tensor

from qbackends import CheckpointError, QuantWeight, Scheme
from qbackends.formats import Tensors, take, take_scales
from qbackends.toolkit import narrowed

from . import groups

E4M3 = torch.float8_e4m3fn


def fp8(tensors: Tensors, scale_name: str, tile: object = None) -> QuantWeight:
    """E4M3 codes in ``weight``, with a scale for the whole tensor, each row, or each tile.

    ``tile`` is the rows and columns that the settings claim for a tile, if they do.
    """
    if "weight" in tensors and tensors["weight"].dtype == torch.float8_e5m2:
        raise CheckpointError("'weight' is FP8 in E5M2, and we read E4M3")
    codes = take(tensors, "weight", (E4M3,), None, None)
    scales, size = by_row(tensors, scale_name, codes.shape, tile)
    packed = groups.to_words(codes.view(torch.uint8))
    return _checked(QuantWeight(Scheme(8, size, True, "e4m3"), codes.shape[1], packed, scales))


def by_row(
    tensors: Tensors, name: str, shape: torch.Size, tile: object
) -> tuple[Tensor, int | None]:
    """Scales [rows, groups], with a tile's repeated for each of its rows, and the group size."""
    rows, width = shape
    if name in tensors and tensors[name].ndim < 2:
        tensors = {name: tensors[name].reshape(-1, 1)}
    scales = take_scales(tensors, name, None, None)
    if tile is None:
        tile = (None, None)
    elif not (isinstance(tile, list) and len(tile) == 2 and all(type(n) is int for n in tile)):
        raise CheckpointError(f"its settings give a block of {tile!r}, which is not two integers")
    if len(scales) > rows or scales.shape[1] > width:
        raise CheckpointError(f"'{name}' has the shape {list(scales.shape)}, for {[rows, width]}")
    sizes = zip((rows, width), scales.shape, tile, strict=True)
    height, size = (groups.infer_size(*each) for each in sizes)
    source = torch.arange(rows, device=scales.device) // (height or rows)
    return narrowed(scales)[source], size


def mxfp4(tensors: Tensors, codes_name: str, scale_name: str) -> QuantWeight:
    """Pairs of E2M1 codes, the even column in the low nibble, with a power of two for each 32."""
    codes = take(tensors, codes_name, (torch.uint8,), None, None)
    exponents = take(tensors, scale_name, (torch.uint8,), len(codes), -(-codes.shape[1] // 16))
    return _fp4("mxfp4", codes, exponents, torch.ones(1, device=codes.device))


def nvfp4(tensors: Tensors, codes_name: str, scale_name: str, factor: Tensor) -> QuantWeight:
    """The same codes, with an E4M3 scale for each 16, and ``factor`` for the whole tensor."""
    codes = take(tensors, codes_name, (torch.uint8,), None, None)
    scales = take(tensors, scale_name, (E4M3,), len(codes), -(-codes.shape[1] // 8))
    return _fp4("nvfp4", codes, scales.view(torch.uint8), factor)


def one_scale(tensors: Tensors, name: str) -> Tensor:
    """A single finite float, of any rank, as float32 [1]."""
    flat = {name: tensors[name].flatten()} if name in tensors else {}
    return take_scales(flat, name, 1).float()


def _fp4(name: str, codes: Tensor, multipliers: Tensor, factor: Tensor) -> QuantWeight:
    packed, scales = groups.to_words(codes), narrowed(factor.repeat(len(codes), 1))
    scheme, width = Scheme.parse(name), 2 * codes.shape[1]
    weight = QuantWeight(scheme, width, packed, scales, multipliers=groups.to_words(multipliers))
    return _checked(weight)


def _checked(weight: QuantWeight) -> QuantWeight:
    weight.check_values()
    return weight
