"""Shard a quantized model that is already loaded, for ``from_pretrained`` with ``tp_size``."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..errors import UsageError
from ..model import swap
from ..model.plan import Plan, Target, module_names
from ..nn.embedding import Embedding
from ..nn.experts import Experts
from ..nn.joined import Joined
from ..nn.linear import Linear


def is_requested(config: Any) -> bool:
    """Whether ``config`` asks for tensor parallelism. Any other kind is refused."""
    wanted = getattr(config, "distributed_config", None)
    for kind in ("dp_size", "pp_size", "ep_size"):
        if (getattr(wanted, kind, None) or 1) > 1:
            raise UsageError(f"A quantized model can be split by tp_size only, not by {kind}.")
    return (getattr(wanted, "tp_size", None) or 1) > 1


def distribute(model: Any) -> Plan:
    """Have transformers shard ``model``, and return the plan that installs this rank's weights.

    transformers shards float layers only. So it is given empty ones, and the rows and columns that
    it assigns to this rank are then cut from the quantized weights.
    """
    modules = module_names(model)
    for module, names in modules.items():
        if isinstance(module, Experts | Joined):
            raise UsageError(
                f"Tensor parallelism cannot split {names[0]!r}, which is stored as several "
                "quantized layers. Load the float model with quantization_config= instead."
            )
    targets = {
        layer: Target(names, _empty(layer), layer.spec, layer._tied, weight=layer.unpack())
        for layer, names in modules.items()
        if isinstance(layer, Linear)
    }
    for module, names in modules.items():
        if isinstance(module, Embedding):
            targets[module.head].tied.append(names)
            swap.replace(model, names, module._as_float())
    for target in targets.values():
        swap.replace(model, target.names, target.module)
    model.maybe_distribute_model(model, model.config.distributed_config, model._mesh_manager)
    return Plan(model, list(targets.values()))


def _empty(layer: Linear) -> nn.Linear:
    empty = nn.Linear(layer.in_features, layer.out_features, False, "meta", layer.spec.dtype)
    empty.bias = layer.bias
    return empty.train(layer.training)
