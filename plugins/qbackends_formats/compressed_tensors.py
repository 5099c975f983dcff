"""compressed-tensors' files. We write "pack-quantized", whose codes are laid out as ours are, and
also read its int8, FP8 and FP4 layouts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qbackends import CheckpointError, QuantWeight, Scheme, toolkit
from qbackends.formats import (
    Contents,
    LayerInfo,
    Settings,
    Shapes,
    Tensors,
    WritableFormat,
    ending_in,
    take,
    take_scales,
)
from qbackends.toolkit import FLOATS, narrowed

from . import groups, shared, small_floats
from .groups import COMMON_BITS, INTEGERS

_LAYOUT = "pack-quantized"
_READABLE = (
    *(_LAYOUT, "int-quantized", "float-quantized", "naive-quantized"),
    *("mxfp4-pack-quantized", "nvfp4-pack-quantized", "mixed-precision"),
)
_STRATEGIES = (None, "group", "channel", "tensor", "block", "tensor_group")
_FUSED_IN_VLLM = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
"""Sibling layers that vLLM runs as one matmul, and so in one scheme."""


def _table(value: object, name: str) -> Settings:
    if value is not None and not isinstance(value, Mapping):
        raise CheckpointError(f"the setting '{name}' is {value!r}, not a table")
    return Settings(value or {})


def _config_groups(settings: Settings) -> list[Settings]:
    table = _table(settings.get("config_groups"), "config_groups")
    return [_table(group, name) for name, group in table.values.items()]


def _check(settings: Settings) -> None:
    """Refuse other layouts, and what changes the model's arithmetic beyond its weights."""
    config_groups = _config_groups(settings)
    for group in config_groups or [settings]:
        layout = group.typed(str, "format") or settings.typed(str, "format") or _LAYOUT
        weights = _table(group.get("weights"), "weights")
        if layout not in _READABLE:
            raise CheckpointError(
                f"its compressed-tensors layout is {layout!r}; we read {', '.join(_READABLE)}"
            )
        if layout == _LAYOUT and (kind := weights.typed(str, "type")) not in (None, "int"):
            raise CheckpointError(f"its layout {layout!r} holds integers, not the type {kind!r}")
        if (bits := weights.typed(int, "num_bits")) not in (None, *COMMON_BITS):
            raise CheckpointError(f"it has 'num_bits: {bits}'; we read 2, 3, 4 and 8")
        if weights.typed(str, "strategy") not in _STRATEGIES:
            raise CheckpointError(f"it has the strategy {weights.get('strategy')!r}")
        if group.get("input_activations") or group.get("output_activations"):
            settings.note_rounded_activations()
    sparsity = _table(settings.get("sparsity_config"), "sparsity_config")
    if sparsity.typed(str, "format") not in (None, "dense"):
        raise CheckpointError("it has a 'sparsity_config', and we do not read sparse weights")
    if any(_table(settings.get("transform_config"), "transform_config").values.values()):
        raise CheckpointError("it has a 'transform_config', and we do not run transforms")


def decode(tensors: Tensors, settings: Settings, in_features: int | None = None) -> QuantWeight:
    """A layer's weight. The dtype of its codes says which layout it is in."""
    if "weight" in tensors and "weight_packed" in tensors:
        raise CheckpointError("'weight' is surplus beside 'weight_packed'")
    if "weight" in tensors and tensors["weight"].dtype == torch.int8:
        return _integers(_as_packed(tensors, settings), settings, in_features)
    if "weight" not in tensors and (
        "weight_packed" not in tensors or tensors["weight_packed"].dtype != torch.uint8
    ):
        return _integers(tensors, settings, in_features)
    if "weight_g_idx" in tensors or (
        "weight_zero_point" in tensors and bool(tensors["weight_zero_point"].float().any())
    ):
        raise CheckpointError("it is FP8 or FP4 with zero points or a 'weight_g_idx'")
    if "weight" in tensors:
        return small_floats.fp8(tensors, "weight_scale", _tile(settings))
    if "weight_scale" in tensors and tensors["weight_scale"].dtype == torch.uint8:
        return small_floats.mxfp4(tensors, "weight_packed", "weight_scale")
    factor = small_floats.one_scale(tensors, "weight_global_scale").reciprocal()
    return small_floats.nvfp4(tensors, "weight_packed", "weight_scale", factor)


def _tile(settings: Settings) -> object:
    return next(filter(None, (claim.get("block_structure") for claim in _claims(settings))), None)


def _as_packed(tensors: Tensors, settings: Settings) -> Tensors:
    """Signed bytes as "pack-quantized" would hold them at 8 bits."""
    codes = take(tensors, "weight", (torch.int8,), None, None)
    scales, _ = small_floats.by_row(tensors, "weight_scale", codes.shape, _tile(settings))
    packed = groups.to_words(codes.view(torch.uint8) ^ 128)
    found = {"weight_packed": packed, "weight_shape": torch.tensor(codes.shape)}
    is_one_grid = tensors["weight_scale"].shape in ((), (1,))
    return {**tensors, **found, "weight_scale": tensors["weight_scale"] if is_one_grid else scales}


def _integers(tensors: Tensors, settings: Settings, in_features: int | None) -> QuantWeight:
    """The shapes give the bits and groups, and the settings what the layer must have."""
    packed = take(tensors, "weight_packed", (torch.int32,), None, None)
    rows, width = take(tensors, "weight_shape", INTEGERS, 2).tolist()
    fitting = [bits for bits in COMMON_BITS if toolkit.words(width, bits) == packed.shape[1]]
    fitting = [8] if "weight" in tensors else fitting
    if rows != len(packed) or not fitting or in_features not in (None, width):
        raise CheckpointError(
            f"'weight_shape' is {[rows, width]}, which does not fit 'weight_packed'"
            + (f" and {in_features} inputs" if in_features else "")
        )
    claims = [claim for claim in _claims(settings) if claim.typed(int, "num_bits") in fitting]
    bits = claims[0].typed(int, "num_bits") if claims else fitting[0]
    is_one_grid = "weight_scale" in tensors and tensors["weight_scale"].shape in ((), (1,))
    if is_one_grid:
        tensors = {**tensors, "weight_scale": tensors["weight_scale"].expand(rows, 1)}
    scales = take_scales(tensors, "weight_scale", rows, None)
    count = scales.shape[1]
    agreeing = [claim for claim in claims if _group_count(claim, width) == count]
    if claims and not agreeing:
        settings.note(
            "The settings give another group size than 'weight_scale' has. It is read as the "
            "tensors say; if the model answers badly, fetch the checkpoint again."
        )
    claims = agreeing or claims
    zeros = g_idx = None
    if "weight_zero_point" in tensors:
        zeros = _zero_points(tensors, bits, rows, count, is_one_grid)
    elif claims and all(claim.typed(bool, "symmetric") is False for claim in claims):
        raise CheckpointError("'weight_zero_point' is missing, and the scheme is asymmetric")
    if "weight_g_idx" in tensors:
        g_idx = take(tensors, "weight_g_idx", INTEGERS, width)
        g_idx = None if bool((g_idx == -1).all()) else g_idx  # -1 marks one that was never set
    if g_idx is None and count > 1 and claims and all(map(_shuffles, claims)):
        raise CheckpointError("'weight_g_idx' is missing, and act-order needs it")
    size = claims[0].typed(int, "group_size") if claims else None
    return groups.assemble(
        bits, width, packed, scales, zeros, claimed_size=size, g_idx=g_idx, settings=settings
    )


def _claims(settings: Settings) -> list[Settings]:
    """The weight settings that may be this layer's. Patterns in a file are never run."""
    named, others = [], []
    for group in _config_groups(settings):
        targets = group.get("targets")
        targets = targets if isinstance(targets, list) else [targets]
        weights = _table(group.get("weights"), "weights")
        if settings.layer in targets:
            named.append(weights)
        elif any("." not in str(target) or str(target).startswith("re:") for target in targets):
            others.append(weights)
    return named or others


def _group_count(claim: Settings, width: int) -> int:
    size: int = claim.typed(int, "group_size") or -1
    return -(-width // size) if size > 0 else 1


def _shuffles(claim: Settings) -> bool:
    return str(claim.get("actorder")).lower() in ("group", "dynamic", "true")


def _zero_points(tensors: Tensors, bits: int, rows: int, count: int, is_one_grid: bool) -> Tensor:
    name = "weight_zero_point"
    stored = tensors[name]
    if stored.dtype == torch.int32 and stored.ndim > 1:
        words = take(tensors, name, (torch.int32,), toolkit.words(rows, bits), count)
        return toolkit.unpack(words.T, bits, rows).T
    # Older releases, and the strategy "tensor", leave them signed and unpacked.
    if is_one_grid and stored.shape in ((), (1,)):
        tensors = {name: stored.expand(rows, count)}
    zeros = take(tensors, name, INTEGERS + FLOATS, rows, count).long() + (1 << bits - 1)
    if not 0 <= int(zeros.min()) <= int(zeros.max()) < 1 << bits:
        raise CheckpointError(f"'{name}' holds a value that does not fit {bits} bits")
    return zeros.byte()


def encode(weight: QuantWeight) -> dict[str, Tensor]:
    """A layer's tensors. The packed codes are stored as they are."""
    tensors = {
        "weight_packed": weight.packed,
        "weight_scale": narrowed(weight.scales),
        "weight_shape": torch.tensor([weight.out_features, weight.in_features]),
    }
    if weight.zeros is not None:
        tensors["weight_zero_point"] = toolkit.pack(weight.zeros.T, weight.scheme.bits).T
    return tensors


def _describe(contents: Contents) -> dict[str, Any]:
    named = {name: layer for layer in contents.layers for name in layer.names}
    layers: dict[Scheme, list[str]] = {}
    for name, layer in named.items():
        layers.setdefault(layer.scheme, []).append(name)
    # A name outranks a class, so the commonest scheme needs no list of its layers. But a head
    # is no "Linear" to vLLM, so it is always named.
    ordered = sorted(layers, key=lambda scheme: -len(layers[scheme]))
    heads = [name for name in layers[ordered[0]] if named[name].is_head]
    config_groups = {
        f"group_{index}": {
            "format": _LAYOUT,
            "targets": layers[scheme] if index else ["Linear", *heads],
            "weights": {
                "type": "int",
                "num_bits": scheme.bits,
                "symmetric": scheme.symmetric,
                "strategy": "group" if scheme.group_size else "channel",
                "group_size": scheme.group_size,
                "dynamic": False,
            },
        }
        for index, scheme in enumerate(ordered)
    }
    settings = {
        "quant_method": "compressed-tensors",
        "format": _LAYOUT,
        "quantization_status": "compressed",
        "config_groups": config_groups,
        "ignore": contents.float_names,
    }
    # transformers would unpack in a hook on the model, which sentence-transformers skips.
    unpack_on_load = {"dequantize": True, "run_compressed": False}
    return settings | unpack_on_load if contents.is_encoder else settings


class CompressedTensors(WritableFormat):
    name = "compressed-tensors"
    aliases = ("compressed_tensors", "sparseml")
    marks = (
        *("weight_packed", "weight_scale", "weight_shape"),
        *("weight_zero_point", "weight_g_idx", "weight_global_scale"),
    )
    shares = row_tensors = ("weight",)
    check = staticmethod(_check)
    decode = staticmethod(decode)
    encode = staticmethod(encode)
    describe = staticmethod(_describe)

    def detect(self, stored: Shapes, settings: Settings) -> bool:
        return bool(ending_in(stored, "weight_packed"))

    def outputs(self, tensors: Tensors) -> int:
        if "weight_scale" in tensors and tensors["weight_scale"].numel() > 1:
            return len(tensors["weight_scale"])
        return len(take(tensors, "weight_packed", (torch.int32, torch.uint8), None, None))

    def priority(self, contents: Contents) -> int:
        return 40

    def budget_schemes(self, is_expert: bool) -> Sequence[str]:
        schemes = super().budget_schemes(is_expert)
        return [f"{scheme}-sym" for scheme in schemes] if is_expert else schemes

    def alike(self, name: str, is_expert: bool) -> str:
        parent, _, part = name.rpartition(".")
        fused = next((parts[0] for parts in _FUSED_IN_VLLM if part in parts), part)
        return "experts" if is_expert else f"{parent}.{fused}"

    def model_refusal(self, contents: Contents) -> str | None:
        schemes = {layer.scheme for layer in contents.layers if layer.is_expert}
        if len(schemes) > 1 or not all(scheme.symmetric for scheme in schemes):
            return (
                "transformers reads its experts in one symmetric scheme, and these are in "
                f"{', '.join(sorted(map(str, schemes)))}. Quantize with one such as 'int4-g32-sym'"
            )
        return None

    def layer_refusal(self, layer: LayerInfo) -> str | None:
        return (
            shared.no_conv1d(layer)
            or shared.no_codebook(layer)
            or shared.no_act_order(layer)
            or shared.no_partial_group(layer)
        )

    def vllm_refusal(self, contents: Contents) -> str | None:
        schemes = dict.fromkeys(contents.floats, "float")
        schemes |= {layer.name: str(layer.scheme) for layer in contents.layers}
        for parent in dict.fromkeys(name.rpartition(".")[0] for name in schemes):
            for parts in _FUSED_IN_VLLM:
                kinds = {schemes[key]: p for p in parts if (key := f"{parent}.{p}") in schemes}
                if len(kinds) > 1:
                    found = " and ".join(f"'{part}' is {kind}" for kind, part in kinds.items())
                    return f"it runs the layers of '{parent}' as one, in one scheme, but {found}"
        return shared.no_float_experts(contents)
