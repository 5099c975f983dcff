"""auto-round's own label, under which it stores GPTQ's or AWQ's tensors."""

from __future__ import annotations

from typing import Any

from ..errors import CheckpointError
from .base import Settings

_FIRST = {"quant_method": "gptq", "checkpoint_format": "gptq"}
_TRUE_ZEROS = {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}
_AWQ = {"quant_method": "awq", "version": "gemm"}
_PACKINGS = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto"), _FIRST),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), _TRUE_ZEROS),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), _AWQ),
}


def translate(settings: Settings) -> dict[str, Any]:
    """The settings as GPTQ or AWQ would spell them, if they are auto-round's; else unchanged."""
    values = dict(settings.values)
    method = settings.typed(str, "quant_method") or ""
    if method.removeprefix("intel/").replace("_", "-") != "auto-round":
        return values
    packing = settings.typed(str, "packing_format", "backend") or "auto"
    kind = settings.typed(str, "data_type") or "int"
    if packing not in _PACKINGS or not kind.startswith("int") or settings.get("super_bits"):
        raise CheckpointError(
            f"auto-round packed it as {packing!r}, in {kind!r}; we read its integers in GPTQ's and "
            "AWQ's packings"
        )
    if any(value for key, value in values.items() if "rotation" in key or "hadamard" in key):
        raise CheckpointError("it needs a rotation at run time, which we lack")
    # Its `extra_config` gives single layers other settings, as GPTQ's `dynamic` does.
    return values | _PACKINGS[packing] | {"backend": None, "dynamic": values.get("extra_config")}
