"""bitsandbytes' files: LLM.int8() rows, and NF4 or FP4 blocks over the flattened matrix."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from qbackends import CheckpointError, QuantWeight, Scheme, toolkit
from qbackends.formats import (
    Contents,
    LayerInfo,
    Settings,
    Tensors,
    WritableFormat,
    take,
    take_scales,
)
from qbackends.toolkit import FLOATS, divide, narrowed

from . import groups, shared
from .groups import INTEGERS, swap_nibbles, to_words

_STATE = "weight.quant_state.bitsandbytes__"
_BLOCK_SIZES = (64, 128, 256, 512, 1024, 2048, 4096, 32)
_INT8 = ("SCB", "weight_format")
_NESTED = ("weight.nested_absmax", "weight.nested_quant_map")
_BOOKS = ("nf4", "fp4")
_4BIT = ("weight.absmax", "weight.quant_map", *_NESTED, *(_STATE + book for book in _BOOKS))


def _is_int8(tensors: Tensors) -> bool:
    if not any(name in tensors for name in _4BIT):
        return True
    if surplus := [name for name in _INT8 if name in tensors]:
        raise CheckpointError(f"'{surplus[0]}' is surplus in a 4-bit layer")
    return False


def _state(tensors: Tensors) -> tuple[str, dict[str, Any]]:
    """The code book's name, and the JSON text that the layer carries in a tensor."""
    books = [book for book in _BOOKS if _STATE + book in tensors]
    if len(books) != 1:
        raise CheckpointError(f"'{_STATE}nf4' (or fp4) is {'surplus' if books else 'missing'}")
    name = _STATE + books[0]
    text = take(tensors, name, (torch.uint8,), None).cpu().numpy().tobytes()
    try:
        state = json.loads(text)
        rows, width = state["shape"]
        sizes = (rows, width, state["blocksize"], state.get("nested_blocksize", 1))
        valid = all(type(size) is int and 0 < size < 1 << 31 for size in sizes)
        valid &= math.isfinite(state.get("nested_offset", 0.0))
    except (ValueError, TypeError, KeyError, RecursionError, OverflowError):
        valid = False
    if not valid:
        raise CheckpointError(f"'{name}' is not JSON with a matrix's shape and a block size")
    return books[0], state


def decode(tensors: Tensors, settings: Settings, in_features: int | None = None) -> QuantWeight:
    """A layer's weight, in 8 bits or in 4, as its tensors show."""
    if not _is_int8(tensors):
        return _decode_4bit(tensors, in_features)
    codes = take(tensors, "weight", (torch.int8,), None, in_features)
    absmax = take_scales(tensors, "SCB", len(codes))
    if "weight_format" in tensors and bool(tensors["weight_format"].any()):
        raise CheckpointError("'weight_format' names a GPU's tiled layout; we read plain rows")
    packed = to_words(codes.view(torch.uint8) ^ 0x80)
    return QuantWeight(Scheme(8), codes.shape[1], packed, divide(absmax.float().unsqueeze(1), 127))


def _absmax(tensors: Tensors, state: dict[str, Any]) -> Tensor:
    blocks = -(-math.prod(state["shape"]) // state["blocksize"])
    if not any(name in tensors for name in _NESTED) and "nested_offset" not in state:
        return take_scales(tensors, "weight.absmax", blocks).float()
    if "nested_offset" not in state or "nested_blocksize" not in state:
        raise CheckpointError(f"'{_NESTED[0]}' is there, but the quant_state does not describe it")
    codes = take(tensors, "weight.absmax", (torch.uint8,), blocks)
    size = state["nested_blocksize"]
    outer = take_scales(tensors, _NESTED[0], -(-blocks // size)).float()
    levels = take_scales(tensors, _NESTED[1], 256).float()
    block = torch.arange(blocks, device=codes.device) // size
    absmax: Tensor = levels[codes.long()] * outer[block] + state["nested_offset"]
    return take_scales({"weight.absmax": absmax}, "weight.absmax", blocks)


def _decode_4bit(tensors: Tensors, in_features: int | None) -> QuantWeight:
    book, state = _state(tensors)
    (rows, width), block = state["shape"], state["blocksize"]
    stored = take(tensors, "weight", INTEGERS + FLOATS, None, None)
    stream = stored.reshape(-1).view(torch.uint8)
    if len(stream) != (rows * width + 1) // 2 or in_features not in (None, width):
        raise CheckpointError(
            f"the quant_state gives the shape {[rows, width]}, which does not fit the "
            f"{len(stream)} bytes of 'weight'"
            + (f" and {in_features} inputs" if in_features else "")
        )
    levels = take_scales(tensors, "weight.quant_map", 16).float()
    if not torch.allclose(levels, levels.new_tensor(Scheme.parse(book).levels), rtol=0, atol=1e-4):
        raise CheckpointError(f"'weight.quant_map' is not the code book of {book}")
    if width % 2:
        codes = torch.stack((stream >> 4, stream & 15), 1).flatten()[: rows * width]
        packed = toolkit.pack(codes.view(rows, width), 4)
    else:
        packed = to_words(swap_nibbles(stream).view(rows, -1))
    # A block may span rows. Groups of this size never cross the edge of a block or of a row.
    size = math.gcd(width, block)
    scales = _absmax(tensors, state)
    if size != block:
        scales = scales[torch.arange(0, rows * width, size, device=scales.device) // block]
    return QuantWeight(Scheme(4, size, True, book), width, packed, narrowed(scales.view(rows, -1)))


def encode(weight: QuantWeight) -> dict[str, Tensor]:
    """A layer's tensors. It raises for scales that the format would have to round."""
    scheme = weight.scheme
    if scheme.codebook is None:
        return {
            "weight": (weight.codes() ^ 0x80).view(torch.int8),
            "SCB": _times_127(weight.scales.float().flatten()),
            "weight_format": torch.tensor(0, dtype=torch.uint8),
        }
    block, absmax = _blocks(weight)
    codes = weight.codes().flatten()
    codes = pad(codes, (0, len(codes) % 2))
    state = {
        "quant_type": scheme.codebook,
        "blocksize": block,
        "dtype": "float32",
        "shape": [weight.out_features, weight.in_features],
    }
    text = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    return {
        "weight": (codes[::2] << 4 | codes[1::2]).unsqueeze(1),
        "weight.absmax": absmax,
        "weight.quant_map": torch.tensor(scheme.levels, dtype=torch.float32),
        _STATE + scheme.codebook: text,
    }


def _times_127(scales: Tensor) -> Tensor:
    """Values that give ``scales`` back when divided by 127."""
    near = best = scales * 127
    for direction in (-math.inf, math.inf):
        other = near.nextafter(torch.full_like(near, direction))
        best = torch.where(divide(best, 127) == scales, best, other)
    if not torch.equal(divide(best, 127), scales):
        raise CheckpointError("it stores 127 times each scale, which would round these")
    return best


def _blocks(weight: QuantWeight) -> tuple[int, Tensor]:
    """A block size of bitsandbytes' on which the scales are constant, and each block's scale."""
    width = weight.in_features
    own = weight.scheme.group_width(width)
    for block in sorted(_BLOCK_SIZES, key=lambda block: block != own):
        size = math.gcd(block, own, width)
        fine = weight.scales[:, groups.column_groups(weight)[::size]].flatten().float()
        absmax = fine[:: block // size]
        if torch.equal(absmax.repeat_interleave(block // size)[: len(fine)], fine):
            return block, absmax
    raise CheckpointError(
        f"its blocks run on across rows, and groups of {own} in rows of {width} do not. "
        "Quantize with a group size of 32, 64 or 128 that divides the rows"
    )


class BitsAndBytes(WritableFormat):
    name = "bitsandbytes"
    marks = _INT8 + _4BIT
    shares = ("weight",)
    spare_bytes = 8  # it stores the shape as text
    decode = staticmethod(decode)
    encode = staticmethod(encode)

    def outputs(self, tensors: Tensors) -> int:
        if _is_int8(tensors):
            return len(take(tensors, "SCB", FLOATS, None))
        return int(_state(tensors)[1]["shape"][0])

    def priority(self, contents: Contents) -> int:
        return 20

    def default_scheme(self, calibrated: bool) -> str:
        return "nf4" if calibrated else "int8"

    def budget_schemes(self, is_expert: bool) -> Sequence[str]:
        return ("nf4", "int8")

    def model_refusal(self, contents: Contents) -> str | None:
        cause = shared.no_experts(contents.experts)
        return cause or shared.one_width(contents, lambda scheme: scheme.codebook)

    def layer_refusal(self, layer: LayerInfo) -> str | None:
        scheme = layer.scheme
        if scheme.codebook is None and scheme != Scheme(8):
            return f"it holds 'int8', 'nf4' and 'fp4', not {scheme}. Use one of those"
        if layer.subclass:
            return f"its readers pass over a {layer.subclass}"
        if cause := shared.no_fp32_layer(layer) or shared.no_act_order(layer):
            return cause
        if scheme.group_size in _BLOCK_SIZES and not shared.no_partial_group(layer):
            return None
        try:  # in every other case it depends on the values of the scales
            weight = layer.unpack()
            _blocks(weight) if scheme.codebook else _times_127(weight.scales.float())
        except CheckpointError as error:
            return str(error)
        return None

    def vllm_refusal(self, contents: Contents) -> str | None:
        return "it needs a plugin for this format"

    def describe(self, contents: Contents) -> dict[str, Any]:
        book = contents.layers[0].scheme.codebook
        return {
            "quant_method": self.name,
            "load_in_8bit": book is None,
            "load_in_4bit": book is not None,
            "llm_int8_threshold": 6.0,
            "llm_int8_has_fp16_weight": False,
            "llm_int8_skip_modules": contents.float_names,
            "bnb_4bit_quant_type": book or "fp4",
            "bnb_4bit_compute_dtype": "float32",
            "bnb_4bit_quant_storage": "uint8",
            "bnb_4bit_use_double_quant": False,
        }
