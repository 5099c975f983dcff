"""Describe a model to the formats, and check that a reader could rebuild it."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import CheckpointError, Error, describe
from ..formats import Contents, LayerInfo
from ..integrations import pretrained_saving, skeleton
from ..integrations.pretrained import is_pretrained
from ..model.mark import is_quantized
from ..model.plan import find_heads, make_plan, module_names
from ..model.request import matches
from ..nn import float_layers
from ..nn.embedding import Embedding
from ..nn.experts import Experts, arrangement, is_experts
from ..nn.joined import Joined
from ..nn.linear import Linear
from ..nn.scaled import Scaled
from .checkpoint import Checkpoint
from .config import check_limits, make_config
from .containers import CONFIG, Entry
from .containers.jsonfile import json_table
from .matching import Match
from .stored_model import StoredModel


def contents_of(stored_model: StoredModel, for_shared: bool) -> Contents:
    """What the model holds. ``for_shared`` adds the fields that only shared formats read."""
    model: Any = stored_model.model
    modules, heads = stored_model.modules, find_heads(module_names(model))
    ties = {*stored_model.ties, *stored_model.ties.values()}
    fp32 = pretrained_saving.fp32_modules(model)
    layers = tuple(
        LayerInfo(
            name,
            name,
            layer.scheme,
            layer.in_features,
            layer.out_features,
            partial(stored_model.unpack, name, slice(None)),
            act_order=layer.perm is not None,
            is_head=layer in heads,
            is_tied=layer._tied or f"{name}.weight" in ties,
            is_expert=name in stored_model.expert_layers,
            is_conv1d=float_layers.is_transposed(layer),
            kept_in_fp32=next((pattern for pattern in fp32 if matches(pattern, name)), None),
        )
        for name, layer in modules.items()
        if isinstance(layer, Linear)
    )
    contents = Contents(
        layers,
        is_pretrained=is_pretrained(model),
        is_encoder=is_pretrained(model) and not model.can_generate(),
        has_our_modules=is_quantized(model),
        tables=tuple(m.head.scheme for m in modules.values() if isinstance(m, Embedding)),
        float_obstacle=stored_model.float_obstacle(),
    )
    if not for_shared or not layers:
        return contents
    experts = tuple(name for name, m in modules.items() if isinstance(m, Experts))
    plan = make_plan(model, head=None).targets if contents.is_pretrained else []
    contents = replace(
        contents,
        skipped=tuple(target.name for target in plan),
        experts=experts,
        irregular_experts=tuple(name for name in experts if _is_irregular(modules[name])),
        float_experts=tuple(name for name, m in modules.items() if is_experts(m)),
        scaled_activations=tuple(
            name for name, m in modules.items() if isinstance(m, Scaled) and (m.scales != 1).any()
        ),
    )
    try:
        _check_modules(modules, heads)
        return contents if contents.irregular_experts else _as_stored(stored_model, contents)
    except CheckpointError as error:
        return replace(contents, shared_obstacle=str(error))


def _is_irregular(experts: nn.Module) -> bool:
    return arrangement(experts).has_bias or any(map(_is_float_layer, experts.modules()))


def _is_float_layer(module: nn.Module) -> bool:
    return float_layers.is_linear(module) and not isinstance(module, Linear)


def _check_modules(modules: Mapping[str, nn.Module], heads: set[nn.Module]) -> None:
    for name, module in modules.items():
        # A table that is tied to the head is refused with the head, and freed with it.
        if isinstance(module, Embedding) and module.head not in heads:
            raise CheckpointError(
                f"its readers keep '{name}' in float. Call qbackends.dequantize on that embedding"
            )
        if isinstance(module, Joined):
            raise CheckpointError(f"'{name}' is made of parts in different schemes or orders")


def _as_stored(stored_model: StoredModel, contents: Contents) -> Contents:
    """``contents`` with its layers named and cut as the family stores them, in their order."""
    layers = stored_model.stored_layers({layer.name: layer for layer in contents.layers})
    floats = {
        name: stored_model.stored_names(name)
        for block in stored_model.blocks.values()
        for name in block
        if _is_float_layer(stored_model.modules[name])
    }
    if pretrained_saving.can_rebuild(stored_model.model):
        settings = pretrained_saving.model_settings(
            stored_model.model, None, stored_model.is_untied()
        )
        outline = _Outline(_as_read(settings[CONFIG]), stored_model.outline(layers))
        built = rebuild(stored_model.model, outline, settings.get("generation_config.json"))
        subclasses = {
            name: type(module).__name__
            for name, module in built.named_modules()
            if type(module) is not nn.Linear and not float_layers.is_conv1d(module)
        }
        layers = [replace(layer, subclass=subclasses.get(layer.name)) for layer in layers]
    return replace(contents, layers=tuple(layers), floats=floats)


class _Outline(Checkpoint):
    """A float checkpoint that has not been written: a config, and tensors that read as zeros."""

    def __init__(self, config: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self.location, self.config_file, self.config = Path(), Path(CONFIG), config
        self.format, self.layers, self.notes = None, {}, []
        self.entries = self.floats = {
            name: Entry(Path("the weights"), name, t.dtype, tuple(t.shape), _zeros)
            for name, t in tensors.items()
        }


def _zeros(entry: Entry, rows: slice | None) -> Tensor:
    return torch.zeros((), dtype=entry.dtype, device="cpu").expand(entry.shape)[rows or ...]


def _as_read(settings: dict[str, Any]) -> Any:
    return json.loads(json.dumps(settings), object_pairs_hook=json_table)


def rebuild(model: Any, checkpoint: Checkpoint, generation: dict[str, Any] | None) -> nn.Module:
    """The empty model that a reader would build. Raises a bare cause if the tensors do not fit."""
    try:
        config = make_config(checkpoint.config, checkpoint.config_file)
        check_limits(config.to_dict(), checkpoint.config_file)
        built: Any = skeleton.build(type(model), config, model.dtype, len(checkpoint.entries))
        Match(checkpoint, built)
        if generation is not None:
            type(built.generation_config).from_dict(_as_read(generation))
    except Exception as error:  # a family's constructor may raise anything at an edited config
        text = str(error) if isinstance(error, Error) else describe(error)
        cause = text.replace(f"{checkpoint.location}{os.sep}", "").split(". ")[0].rstrip(".")
        raise CheckpointError(f"the files would not reopen ({cause})") from None
    return built  # type: ignore[no-any-return]
