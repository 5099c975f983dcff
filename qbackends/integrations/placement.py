"""Device maps, by which accelerate spreads a model over accelerators, the CPU and the disk."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from .accelerate import offloading_hook


def is_spread(device_map: Any) -> bool:
    """Whether a device map may name the disk or more than one device."""
    if not isinstance(device_map, dict):
        return device_map is not None
    return len(set(device_map.values())) > 1 or "disk" in device_map.values()


def is_offloaded(name: str, device_map: dict[str, Any]) -> bool:
    """Whether accelerate keeps ``name`` away from the device that runs it."""
    owners = [key for key in device_map if not key or f"{name}.".startswith(f"{key}.")]
    place = str(device_map[max(owners, key=len)]) if owners else None
    has_accelerator = any(str(other) not in ("cpu", "disk") for other in device_map.values())
    return place == "disk" or (place == "cpu" and has_accelerator)


def bias_of(layer: nn.Module, like: Tensor) -> Tensor | None:
    """The bias of ``layer``. One that is offloaded is fetched to the device of ``like``."""
    bias: Tensor | None = getattr(layer, "bias", None)
    if bias is not None and bias.is_meta and (hook := offloading_hook(layer)) is not None:
        bias = hook.weights_map["bias"].to(like)
    return bias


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
    # A quantizer is not told the offload_folder. This one is deleted with the model.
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
