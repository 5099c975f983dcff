"""The ``Format`` class, the settings that it is given, and checked access to stored tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from ..errors import CheckpointError, warn
from ..scheme import Scheme
from ..weight import FLOATS, QuantWeight
from .contents import Contents, LayerInfo


class Shaped(Protocol):
    """A stored tensor that has not been read."""

    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def shape(self) -> tuple[int, ...]: ...


Shapes = Mapping[str, Shaped]
"""A checkpoint's tensors, by their full names."""

Tensors = Mapping[str, Tensor]
"""One layer's tensors, by what follows the layer's name: "qweight", "weight.absmax"."""

INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)

# Code books and two-level scales are left out, because they decode more slowly.
_INTEGER_SCHEMES = (
    *(f"int{bits}-g{size}" for bits in (2, 3, 4, 5, 6) for size in (128, 64, 32)),
    *("int8", "int8-g64"),
)

ACTIVATIONS = "It asks for rounded activations, and only its weights are quantized here."
"""The note for a checkpoint that quantizes activations too."""


@dataclass(frozen=True)
class Settings:
    """A ``quantization_config``. It is often stale or incomplete, so the tensors outrank it.

    Attributes:
        note: called with a message for whatever can be read but looks damaged or mislabelled.
        layer: the name of the layer that is being read, if it is known.
        model_type: the ``model_type`` in the model's config, if it is known.
    """

    values: Mapping[str, Any] = field(default_factory=dict)
    note: Callable[[str], None] = warn
    layer: str = ""
    model_type: object = None

    @property
    def label(self) -> str | None:
        """The name that the settings give their format, in lower case."""
        return self.typed(str, "quant_method", "method")  # type: ignore[no-any-return]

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


class Format:
    """A way to store quantized layers. Each format subclasses this in a file of its own.

    Reading raises CheckpointError with a bare cause, to which the caller adds the file and the
    layer. A refusal to write is returned, as a cause and a remedy with no final full stop.
    """

    name: str
    aliases: tuple[str, ...] = ()
    features: frozenset[str] = frozenset()
    """The ``Scheme.features`` that it knows. It is never asked about a scheme that has others."""
    marks: tuple[str, ...] = ()
    """The names of the tensors that only a quantized layer has."""
    shares: tuple[str, ...] = ()
    """The names of a layer's other tensors, which float modules may use too."""
    row_tensors: tuple[str, ...] = ()
    """The tensors whose first dimension is the layer's outputs. ``outputs`` is then not asked."""
    all_or_none: tuple[str, ...] = ()
    """The optional tensors that every layer of a checkpoint must have if one layer does."""
    has_activation_scales = False
    """Whether it stores the scales by which some activations' outputs are divided."""
    writes: Literal["layers", "state_dict", "floats", "file"] | None = None
    """What ``save`` stores: encoded layers, our modules' state dict, dequantized weights, or a
    GGUF file in place of a folder."""
    settings_file: str | None = None
    """The file in which its readers expect a second copy of the ``quantization_config``."""
    default_head: str | None = "int8"
    """The scheme that the ``quantize`` command gives the head. None leaves it float."""
    spare_bytes = 0
    """The most that a layer takes beyond what a few of its rows, multiplied up, would."""

    # Reading.

    def translate(self, settings: Settings) -> Settings:
        """Restate settings that bear this format's label but describe another format's tensors."""
        return settings

    def stacks(self, stored: Shapes) -> dict[str, tuple[str, str]]:
        """The tensors that hold all of a module's experts along their first dimension. Each comes
        with what precedes and what follows an expert's number in the name of its part."""
        return {}

    def check(self, settings: Settings) -> None:
        """Raise for the settings of a variant that we do not read."""

    def detect(self, stored: Shapes, settings: Settings) -> bool:
        """Whether the tensors are in this format, when the label is missing or wrong."""
        return bool(ending_in(stored, *self.marks))

    def layer_prefixes(self, stored: Shapes) -> list[str]:
        """The name of each quantized layer with a final dot, or "" for a model of one layer."""
        found = ending_in(stored, *self.marks)
        if "weight" in self.shares:
            # Integers under a float weight's name are a layer that has lost its other tensors.
            weights = ending_in(stored, "weight")
            found += [p for p in weights if not stored[f"{p}weight"].dtype.is_floating_point]
        return list(dict.fromkeys(found))

    def is_header(self, stored: Shaped) -> bool:
        """Whether a tensor only stands in the place of a matrix that is stored elsewhere."""
        return False

    def outputs(self, tensors: Tensors) -> int:
        """The number of a layer's outputs, found without reading its codes."""
        raise CheckpointError(f"'{self.row_tensors[0]}' is missing, or is not a matrix")

    def remark(self, tensors: Tensors) -> str | None:
        """What ``report`` should say about a layer. No tensor is read for it."""
        return None

    def decode(self, tensors: Tensors, settings: Settings, in_features: int | None) -> QuantWeight:
        """A layer's weight. ``in_features`` is the model's, if that is known."""
        raise NotImplementedError

    # Writing.

    def priority(self, contents: Contents) -> int:
        """Its rank when ``save`` chooses a format. The highest comes first, and 0 means never."""
        return 0

    def refusal(self, contents: Contents) -> str | None:
        """Why it cannot hold a model exactly, or None. ``save`` asks before it writes anything."""
        return None

    def family_refusal(self, model_type: object) -> str | None:
        """Why it can hold no model of this ``model_type``, or None."""
        return None

    def layer_refusal(self, layer: LayerInfo) -> str | None:
        """Why it cannot hold one layer exactly, or None."""
        return None

    def vllm_refusal(self, contents: Contents) -> str | None:
        """Why vLLM 0.35 on a CUDA card would not open a model that this format holds, or None."""
        return "it does not read this format"

    def describe(self, contents: Contents) -> dict[str, Any] | None:
        """The ``quantization_config`` of a model that it holds, or None to write none."""
        return None

    def default_scheme(self, calibrated: bool) -> str:
        """The scheme that the ``quantize`` command uses if it is given none."""
        return "int4" if calibrated else "int8"

    def encode(self, weight: QuantWeight) -> dict[str, Tensor]:
        """The tensors of a layer that ``layer_refusal`` accepts."""
        raise NotImplementedError

    # Size budgets.

    def budget_schemes(self, is_expert: bool) -> Sequence[str]:
        """The schemes that a budget chooses from, less those that the format refuses."""
        return _INTEGER_SCHEMES

    def alike(self, name: str, is_expert: bool) -> str:
        """A key that is the same for layers that must share a scheme.

        Engines stack a block's experts, so those of one projection always do.
        """
        return re.sub(r"\d+(?=\.[^.]+$)", "*", name) if is_expert else name

    def float_bytes(self, name: str, dimensions: int, dtype: torch.dtype) -> int:
        """The most bytes that each element of an unquantized tensor takes."""
        return dtype.itemsize

    def tie_bytes(self, scheme: Scheme) -> int:
        """The bytes that stand for an embedding whose table is stored with the head."""
        return 0


def ending_in(stored: Shapes, *suffixes: str) -> list[str]:
    """The prefix of each stored name that ends in one of ``suffixes``. It keeps its final dot."""
    return [key.removesuffix(s) for key in stored for s in suffixes if f".{key}".endswith(f".{s}")]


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
