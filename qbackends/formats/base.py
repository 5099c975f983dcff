"""What every format is made of: its settings, its tensors' names and two pure functions."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..errors import CheckpointError, QuantWarning
from ..scheme import Scheme
from ..weight import QuantWeight

Tensors = Mapping[str, Tensor]
"""One layer's tensors, by what follows the layer's name: "qweight", "weight.absmax"."""

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)


def _warn(message: str) -> None:
    warnings.warn(message, QuantWarning, stacklevel=3)


@dataclass(frozen=True)
class Settings:
    """A ``quantization_config``. It is often stale or silent, so tensors outrank it.

    Attributes:
        note: hears of what can be read but looks damaged or mislabelled.
        layer: the name of the layer that is being read, if it is known.
    """

    values: Mapping[str, Any] = field(default_factory=dict)
    note: Callable[[str], None] = _warn
    layer: str = ""

    def get(self, *spellings: str) -> Any:
        """The first of these keys that has a value, or None."""
        return next((v for key in spellings if (v := self.values.get(key)) is not None), None)

    def typed(self, kind: type, *spellings: str) -> Any:
        """Like ``get``, for a value that must be an int, a bool or a str (given in lower case)."""
        value = self.get(*spellings)
        if kind is bool and value in (0, 1):
            return bool(value)
        if kind is int and isinstance(value, float) and value.is_integer():
            return int(value)
        if value is not None and (not isinstance(value, kind) or isinstance(value, bool)):
            key = next(key for key in spellings if self.values.get(key) is not None)
            raise CheckpointError(f"the setting '{key}' is {value!r}, not {kind.__name__}")
        return value.strip().lower() if isinstance(value, str) else value


@dataclass(frozen=True)
class Contents:
    """What a writer's settings describe: the linear layers of a model, by their stored names."""

    schemes: Mapping[str, Scheme]
    floats: tuple[str, ...] = ()
    act_order: bool = False
    heads: tuple[str, ...] = ()


@dataclass(frozen=True)
class Format:
    """A checkpoint layout. Its functions raise CheckpointError with a bare cause.

    Attributes:
        marks: tensor names that only a quantized layer has.
        shares: its other tensor names, which float modules may use too.
        check: refuses the settings of a variant that we do not read.
        outputs: counts a layer's outputs, without reading its codes.
        decode: takes ``in_features`` too, where the model knows it.
        describe: the ``quantization_config`` to write.
    """

    name: str
    marks: tuple[str, ...]
    shares: tuple[str, ...]
    outputs: Callable[[Tensors], int]
    decode: Callable[[Tensors, Settings, int | None], QuantWeight]
    check: Callable[[Settings], None] = lambda settings: None
    encode: Callable[[QuantWeight], dict[str, Tensor]] | None = None
    describe: Callable[[Contents], dict[str, Any]] | None = None


def take(
    tensors: Tensors, name: str, dtypes: tuple[torch.dtype, ...], *shape: int | None
) -> Tensor:
    """The tensor ``name``, which must have one of ``dtypes`` and ``shape``. None is any size."""
    if name not in tensors:
        raise CheckpointError(f"'{name}' is missing")
    tensor = tensors[name]
    if tensor.dtype not in dtypes:
        raise CheckpointError(f"'{name}' has the dtype {tensor.dtype}, not {dtypes[0]}")
    if tensor.ndim != len(shape) or any(
        size == 0 or want not in (None, size)
        for size, want in zip(tensor.shape, shape, strict=True)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise CheckpointError(f"'{name}' has the shape {list(tensor.shape)}, not [{wanted}]")
    return tensor


def take_scales(tensors: Tensors, name: str, *shape: int | None) -> Tensor:
    """Like ``take``, for finite floats."""
    scales = take(tensors, name, FLOATS, *shape)
    scales = scales.float() if scales.dtype == torch.float64 else scales
    if not bool(scales.isfinite().all()):
        raise CheckpointError(f"'{name}' holds NaN or inf")
    return scales
