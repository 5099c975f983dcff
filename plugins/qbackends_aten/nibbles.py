"""torch's packed int4 layout, and its inverse.

The layout is private, and differs between AVX2, AVX-512, NVIDIA, AMD and Apple. In all of them
a tile of 64 rows is contiguous. So the order within a tile is learned by asking torch to pack
each code's own position.
"""

import functools
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

TILE = 64
aten = torch.ops.aten


def pack(codes: Tensor) -> Tensor:
    """uint8 [rows, width], with width a multiple of 32 -> torch's layout, in whole tiles."""
    codes = pad(codes, (0, 0, 0, -len(codes) % TILE))
    if codes.is_cpu:
        return cast(Tensor, aten._convert_weight_to_int4pack_for_cpu(codes.int().contiguous(), 1))
    inner_tiles = next(count for count in (8, 4, 2) if codes.shape[1] % (16 * count) == 0)
    pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).contiguous()
    return cast(Tensor, aten._convert_weight_to_int4pack(pairs, inner_tiles))


def unpack(packed: Tensor, width: int, rows: slice | Tensor) -> Tensor:
    """uint8 [rows, width]. A slice must begin at the start of a tile."""
    tiles = _tiles(packed, width)
    places = positions(width, packed.device)
    if isinstance(rows, slice):
        nibbles = _nibbles(tiles[rows.start // TILE : -(-rows.stop // TILE)])
        codes = nibbles.gather(1, places.view(1, -1).expand(len(nibbles), -1))
        return codes.view(-1, width)[: rows.stop - rows.start]
    places, size = places[rows % TILE], tiles.shape[1]
    pairs = tiles[(rows // TILE).unsqueeze(1), places % size]
    return torch.where(places < size, pairs & 15, pairs >> 4)


@functools.cache
def positions(width: int, device: torch.device) -> Tensor:
    """int64 [TILE, width]: where each code of a tile lies among that tile's ``_nibbles``."""
    with torch.inference_mode(False):
        own = torch.arange(TILE * width, device=device)
        sources = torch.zeros_like(own)
        for shift in range(0, len(own).bit_length(), 4):
            digits = (own >> shift & 15).to(torch.uint8).view(TILE, width)
            sources |= _nibbles(_tiles(pack(digits), width))[0].long() << shift
        return sources.argsort().view(TILE, width)


def _tiles(packed: Tensor, width: int) -> Tensor:
    return packed.view(-1).view(torch.uint8).view(-1, TILE * width // 2)


def _nibbles(tiles: Tensor) -> Tensor:
    return torch.cat([tiles & 15, tiles >> 4], dim=1)
