"""Spread a quantized model that is already loaded, as ``from_pretrained`` was asked to."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ..errors import UsageError
from ..model import swap
from ..model.plan import Target, module_names
from ..nn import sharded
from ..nn.embedding import Embedding
from ..nn.experts import Experts
from ..nn.joined import Joined
from ..nn.linear import Linear


def is_offloaded(name: str, device_map: dict[str, Any]) -> bool:
    """Whether accelerate keeps ``name`` away from the device that runs it."""
    owners = [key for key in device_map if not key or f"{name}.".startswith(f"{key}.")]
    place = str(device_map[max(owners, key=len)]) if owners else None
    has_accelerator = any(str(other) not in ("cpu", "disk") for other in device_map.values())
    return place == "disk" or (place == "cpu" and has_accelerator)


def dispatch(model: Any, device_map: Any, max_memory: Any) -> None:
    """Place ``model`` by a device map, or by one that is inferred from its quantized sizes."""
    import accelerate
    from accelerate.utils import get_balanced_memory

    if isinstance(device_map, str):
        options = {"no_split_module_classes": list(model._no_split_modules or ())}
        if device_map != "sequential":
            low_zero = device_map == "balanced_low_0"
            max_memory = get_balanced_memory(model, max_memory, low_zero=low_zero, **options)
        with _without_advice_to_tie():
            # Packed weights are buffers, and they do leave the card with their layer.
            device_map = accelerate.infer_auto_device_map(
                model, max_memory, offload_buffers=True, **options
            )
    # transformers does not tell a quantizer its offload_folder. This one goes with the model.
    folder = tempfile.TemporaryDirectory(prefix="qbackends-")
    skip_keys = model._skip_keys_device_placement
    accelerate.dispatch_model(model, device_map, offload_dir=folder.name, skip_keys=skip_keys)
    if "disk" in device_map.values():
        model._offload_folder = folder


@contextmanager
def _without_advice_to_tie() -> Iterator[None]:
    """Our tied layers share no parameter, so accelerate would wrongly say that they are untied."""

    def keep(record: logging.LogRecord) -> bool:
        return "weights are not tied" not in record.getMessage()

    logger = logging.getLogger("accelerate.utils.modeling")
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)


def shard(model: Any, distributed_config: Any, mesh_manager: Any) -> None:
    """Keep only this rank's share of each layer in the model's tensor-parallel plan.

    transformers splits float layers only. So it gets empty ones, and the parts that it gives each
    rank are then cut from the quantized weights.
    """
    modules = module_names(model)
    for module, names in modules.items():
        if isinstance(module, Experts | Joined):
            raise UsageError(
                f"Tensor parallelism cannot split {names[0]!r}, which is stored as several "
                "quantized layers. Load the float model with quantization_config= instead."
            )
    layers = {module: names for module, names in modules.items() if isinstance(module, Linear)}
    targets = {
        layer: Target(names, _empty(layer), layer.spec, layer._tied)
        for layer, names in layers.items()
    }
    for module, names in modules.items():
        if isinstance(module, Embedding):
            targets[module.head].tied.append(names)
            swap.replace(model, names, module._as_float())
    for target in targets.values():
        swap.replace(model, target.names, target.module)
    model.maybe_distribute_model(model, distributed_config, mesh_manager)
    del modules, layers
    with sharded.together(True):
        while targets:
            layer, target = targets.popitem()
            swap.install(model, target, layer.unpack(), layer._selector)


def _empty(layer: Linear) -> nn.Linear:
    empty = nn.Linear(layer.in_features, layer.out_features, False, "meta", layer.spec.dtype)
    empty.bias = layer.bias
    return empty.train(layer.training)
