"""auto-round's checkpoints, which hold GPTQ's or AWQ's tensors under a label of their own."""

from __future__ import annotations

from dataclasses import replace

from qbackends import CheckpointError
from qbackends.formats import Format, Settings

_FIRST = {"quant_method": "gptq", "checkpoint_format": "gptq"}
_TRUE_ZEROS = {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}
_AWQ = {"quant_method": "awq", "version": "gemm"}
_PACKINGS = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto"), _FIRST),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), _TRUE_ZEROS),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), _AWQ),
}


class AutoRound(Format):
    name = "auto-round"

    def translate(self, settings: Settings) -> Settings:
        method = settings.typed(str, "quant_method") or ""
        if method.removeprefix("intel/").replace("_", "-") != self.name:
            return settings
        values = dict(settings.values)
        packing = settings.typed(str, "packing_format", "backend") or "auto"
        kind = settings.typed(str, "data_type") or "int"
        if packing not in _PACKINGS or not kind.startswith("int") or settings.get("super_bits"):
            raise CheckpointError(
                f"auto-round packed it as {packing!r}, in {kind!r}; we read its integers in "
                "GPTQ's and AWQ's packings"
            )
        if any(value for key, value in values.items() if "rotation" in key or "hadamard" in key):
            raise CheckpointError("it needs a rotation at run time, which we lack")
        # Its `extra_config` gives single layers other settings, as GPTQ's `dynamic` does.
        values |= _PACKINGS[packing] | {"backend": None, "dynamic": values.get("extra_config")}
        return replace(settings, values=values)
