"""GPTQ files, from GPTQ-for-LLaMa, MOSS, auto-gptq and gptqmodel.

``qweight`` is [in * bits / 32, out], ``qzeros`` [groups, out * bits / 32], ``scales``
[groups, out] and ``g_idx`` [in]. The first format stores each zero point less one; "gptq_v2"
stores it as it is.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from qbackends import CheckpointError, QuantWeight, __version__, toolkit
from qbackends.formats import (
    Contents,
    LayerInfo,
    Settings,
    Shapes,
    Tensors,
    split_block,
    take,
    take_scales,
)
from qbackends.toolkit import FLOATS, narrowed, row_blocks

from . import groups, shared
from .groups import COMMON_BITS, INTEGERS, to_words

_BITS = ("bits", "wbits", "w_bit")
_GROUP_SIZE = ("group_size", "groupsize", "q_group_size")
_LABEL = ("checkpoint_format", "format")


def decode(tensors: Tensors, settings: Settings, in_features: int | None = None) -> QuantWeight:
    """A layer's weight. Its bits and groups come from the shapes, and its order from ``g_idx``."""
    qweight = take(tensors, "qweight", INTEGERS, None, None)
    rows = qweight.shape[1]
    if "zeros" in tensors and "qzeros" not in tensors:
        return _decode_float_zeros(tensors, settings, qweight, in_features)
    if "zeros" in tensors:
        raise CheckpointError("'zeros' is surplus beside 'qzeros'")
    scales = take_scales(tensors, "scales", None, rows)
    qzeros = take(tensors, "qzeros", INTEGERS, len(scales), None)
    g_idx = take(tensors, "g_idx", INTEGERS, in_features) if "g_idx" in tensors else None
    size = settings.typed(int, *_GROUP_SIZE)
    # Early files were quantized in act-order with one group a row, which needs no g_idx.
    if g_idx is None and len(scales) > 1 and _shuffles(settings):
        raise CheckpointError("'g_idx' is missing, and act-order (desc_act) needs it")
    bits, width = _fit(settings, qweight, qzeros, in_features if g_idx is None else len(g_idx))
    words = qweight.T if qweight.dtype == torch.int32 else to_words(qweight.T)
    packed = words[:, : toolkit.words(width, bits)]
    zeros = _zero_points(qzeros, bits, rows, settings)
    return groups.assemble(
        bits, width, packed, scales.T, zeros.T, claimed_size=size, g_idx=g_idx, settings=settings
    )


def _shuffles(settings: Settings) -> bool:
    return bool(settings.typed(bool, "desc_act") and not settings.typed(bool, "static_groups"))


def _fit(
    settings: Settings, qweight: Tensor, qzeros: Tensor | None, width: int | None
) -> tuple[int, int]:
    """The bits and the inputs that the packed shapes imply."""
    claimed = settings.typed(int, *_BITS)
    word = 8 * qweight.element_size()
    # A narrow layer may fit several widths. Take the claimed one, then one that leaves no padding.
    for bits in sorted(
        COMMON_BITS, key=lambda bits: (bits != claimed, qweight.shape[1] * bits % 32)
    ):
        inputs = width or len(qweight) * word // bits
        if -(-inputs * bits // word) == len(qweight) and (
            qzeros is None
            or -(-qweight.shape[1] * bits // (8 * qzeros.element_size())) == qzeros.shape[1]
        ):
            if claimed not in (None, bits) and not settings.get("dynamic", "lm_head"):
                key = next(key for key in _BITS if settings.get(key) is not None)
                settings.note(
                    f"The settings say '{key}: {claimed}', but the tensors hold {bits} bits. "
                    "They are read as the tensors say."
                )
            return bits, inputs
    raise CheckpointError(
        "the shapes of 'qweight' and 'qzeros' fit none of 2, 3, 4 and 8 bits"
        + (f" for {width} inputs" if width else "")
    )


def _zero_points(qzeros: Tensor, bits: int, count: int, settings: Settings) -> Tensor:
    top, middle = (1 << bits) - 1, 1 << bits - 1
    fields = toolkit.unpack(to_words(qzeros), bits, count)
    true_zeros = settings.typed(str, *_LABEL) == "gptq_v2"
    overridden = "'sym'" in str(settings.get("dynamic"))
    if settings.typed(bool, "sym") is not False and not overridden:
        misfit = middle - 1 if true_zeros else middle
        if bool((fields == misfit).all()):
            said, real = ("gptq_v2", "gptq") if true_zeros else ("gptq", "gptq_v2")
            settings.note(
                f"A symmetric layer is labelled '{said}', but its stored zero points are all "
                f"{misfit}, as in '{real}'. It is read as '{real}'."
            )
            return torch.full_like(fields, middle)
    if true_zeros:
        return fields
    if "gptqmodel" in str(settings.get("meta")).lower():
        if bits != 3:
            # It subtracts from whole words, so a zero point of 0 borrows from its neighbour.
            ones = sum(1 << shift for shift in range(0, 8 * qzeros.element_size(), bits))
            return toolkit.unpack(to_words(qzeros + ones), bits, count)
    elif bool((fields == top).any()):
        settings.note(
            "'qzeros' holds a zero point of 0. auto-gptq overwrites the neighbours of such a zero "
            "point when it saves, so some weights may be damaged; they are read as auto-gptq "
            "reads them. Quantize the float model again to be sure."
        )
    return (fields + 1) & top


def _decode_float_zeros(
    tensors: Tensors, settings: Settings, qweight: Tensor, width: int | None
) -> QuantWeight:
    """The first GPTQ-for-LLaMa files: one group a row, and W = scales * q - zeros."""
    if "g_idx" in tensors:
        raise CheckpointError("'qzeros' is missing")
    scales = take_scales(tensors, "scales", qweight.shape[1], 1)
    offsets = take_scales(tensors, "zeros", qweight.shape[1], 1)
    if width is None and settings.get(*_BITS) is None:
        settings = Settings({"bits": 4}, settings.note)
    bits, width = _fit(settings, qweight, None, width)
    steps = offsets.float() / torch.where(scales == 0, 1, scales.float())
    zeros = steps.round().clamp(0, (1 << bits) - 1)
    slack = 2 * torch.finfo(offsets.dtype).eps * zeros + 1e-3
    if bool((((steps - zeros).abs() > slack) | ((scales == 0) & (offsets != 0))).any()):
        raise CheckpointError(f"'zeros' is not a {bits}-bit multiple of 'scales'")
    packed = to_words(qweight.T)[:, : toolkit.words(width, bits)]
    return groups.assemble(
        bits, width, packed, scales, zeros.byte(), claimed_size=None, settings=settings
    )


def encode(weight: QuantWeight) -> dict[str, Tensor]:
    """A layer's tensors in the first format, which every reader knows."""
    bits, width = weight.scheme.bits, weight.in_features
    packed, scales, zeros = weight.packed, weight.scales, groups.zero_points(weight)
    g_idx = groups.column_groups(weight)
    if bool((mirrored := zeros == 0).any()):
        # Zero less one does not fit a field. But s * (q - 0) is -s * ((top - q) - top).
        top = (1 << bits) - 1
        packed = packed.clone()
        for rows in row_blocks(weight.out_features, width, weight.device):
            packed[rows] ^= toolkit.pack(mirrored[rows][:, g_idx].byte() * top, bits)
        scales, zeros = torch.where(mirrored, -scales, scales), zeros.masked_fill(mirrored, top)
    if weight.perm is not None:
        order = weight.perm.argsort()
        packed, g_idx = groups.gather_columns(packed, bits, order), g_idx[order]
    return {
        "qweight": packed.T,
        "qzeros": toolkit.pack(zeros.T - 1, bits),
        "scales": narrowed(scales).T,
        "g_idx": g_idx.int(),
    }


class GPTQ(shared.BlockFormat):
    name = "gptq"
    marks = ("qweight", "qzeros", "g_idx")
    shares = ("scales", "zeros")
    all_or_none = ("g_idx",)
    settings_file = "quantize_config.json"
    repeats_tied_weights = True  # auto-gptq unties a head as it loads the embedding
    decode = staticmethod(decode)
    encode = staticmethod(encode)

    def check(self, settings: Settings) -> None:
        """Refuse the layouts that kernels such as Marlin and BitBLAS save under GPTQ's name."""
        label = settings.typed(str, *_LABEL) or "gptq"
        if settings.typed(bool, "is_marlin_format"):
            label = "marlin"
        if label not in ("gptq", "gptq_v2"):
            raise CheckpointError(f"its GPTQ layout is {label!r}; we read 'gptq' and 'gptq_v2'")
        if settings.get("rotation") or settings.get("adapter"):
            raise CheckpointError("it needs a rotation or an adapter at run time, which we lack")
        settings.typed(int, *_BITS)
        settings.typed(int, *_GROUP_SIZE)

    def detect(self, stored: Shapes, settings: Settings) -> bool:
        return shared.packed_axis(stored) == "inputs"

    def outputs(self, tensors: Tensors) -> int:
        return take(tensors, "scales", FLOATS, None, None).shape[0 if "zeros" in tensors else 1]

    def priority(self, contents: Contents) -> int:
        """The most tools read it, but it holds several schemes only by repeating scales."""
        return 50 if len(contents.schemes) == 1 else 30

    def layer_refusal(self, layer: LayerInfo) -> str | None:
        bits, inputs, outputs = layer.scheme.bits, layer.in_features, layer.out_features
        if inputs * bits % 32 or outputs * bits % 32:
            return (
                f"it packs whole 32-bit words, which {inputs} inputs and {outputs} outputs of "
                f"{bits} bits do not fill"
            )
        return shared.no_codebook(layer)

    def vllm_refusal(self, contents: Contents) -> str | None:
        scheme = self.common_scheme(contents)
        if scheme.bits not in (4, 8) or not scheme.symmetric:
            return f"it reads GPTQ in symmetric 4 or 8 bits only, and this is {scheme}"
        if scheme.group_size is None:
            return None
        if scheme.group_size not in (32, 64, 128):
            return f"it reads GPTQ in groups of 32, 64, 128 or a row, and this is {scheme}"
        for layer in contents.layers:
            if layer.act_order:
                return f"it does not run act-order, which '{layer.name}' has"
            if layer.in_features % scheme.group_size:
                return (
                    f"it needs whole groups, and {scheme} does not divide the inputs of "
                    f"'{layer.name}'"
                )
        return None

    def describe(self, contents: Contents) -> dict[str, Any]:
        scheme = self.common_scheme(contents)
        settings = {
            "quant_method": self.name,
            "checkpoint_format": "gptq",
            "bits": scheme.bits,
            "group_size": scheme.group_size or -1,
            "sym": scheme.symmetric,
            "desc_act": any(layer.act_order for layer in contents.layers),
            # gptqmodel opens an asymmetric file only if it names a gptqmodel of 0.9 or later, the
            # first whose zero points are sound. Ours are the same, bit for bit.
            "meta": {"quantizer": [f"qbackends:{__version__}", "gptqmodel:0.9.0"]},
        }
        stack = split_block(contents.layers[0].name)[0]
        if contents.experts or any(split_block(name)[0] == stack for name in contents.floats):
            inner = (split_block(name)[2] for layer in contents.layers for name in layer.names)
            settings["modules_in_block_to_quantize"] = [list(dict.fromkeys(inner))]
        return settings
