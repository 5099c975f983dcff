"""Our own format: a model's ``state_dict``, under the names that its modules have in memory."""

from __future__ import annotations

import torch

from ..errors import CheckpointError, WeightError
from ..formats import Format, Settings, Tensors
from ..formats.base import take, take_scales
from ..nn import state
from ..weight import QuantWeight
from .containers.tensor_files import Entry

NAME = "qbackends"


def is_marker(entry: Entry) -> bool:
    """Whether ``entry`` could be a header, which stands where a float model has its weight."""
    return entry.dtype == torch.int32 and len(entry.shape) == 1


def _check(settings: Settings) -> None:
    version = settings.typed(int, "version")
    if version not in (None, state.VERSION):
        raise CheckpointError(
            f"it is in version {version} of our format, and this qbackends reads version "
            f"{state.VERSION}. Upgrade qbackends"
        )


def _decode(tensors: Tensors, settings: Settings, in_features: int | None) -> QuantWeight:
    take_scales(tensors, "scales", None, None)
    try:
        return state.read(tensors)
    except WeightError as error:
        cause = str(error).partition(": ")[2] or str(error)
        lost = "'zeros' is missing: " * ("zero points" in cause and "zeros" not in tensors)
        raise CheckpointError(lost + cause) from None


FORMAT = Format(
    NAME,
    marks=("packed",),
    shares=tuple(key for key in state.KEYS if key != "packed"),
    outputs=lambda tensors: len(take(tensors, "packed", (torch.int32,), None, None)),
    decode=_decode,
    check=_check,
    encode=state.entries,
    describe=lambda contents: {"quant_method": NAME, "version": state.VERSION},
)
