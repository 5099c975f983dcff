"""The classes of formats, their settings, and checked access to stored tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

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

    def note_rounded_activations(self) -> None:
        """Say that the checkpoint asks for quantized activations too, which are run in float."""
        self.note(ACTIVATIONS)


class Format:
    """Reads quantized layers. The smallest format sets ``name`` and ``marks``, and has ``decode``.

    One instance serves every call, so it keeps nothing between calls. It raises CheckpointError
    with a bare cause, to which the caller adds the file, the layer and the remedy.
    """

    name: str
    """Its ``quant_method`` in a ``quantization_config``, in lower case."""
    aliases: tuple[str, ...] = ()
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

    def decode(self, tensors: Tensors, settings: Settings, in_features: int | None) -> QuantWeight:
        """A layer's weight. ``in_features`` is the model's, if that is known."""
        raise NotImplementedError(f"{type(self).__name__} must implement decode.")

    def outputs(self, tensors: Tensors) -> int | None:
        """A layer's outputs, if its codes are not needed for that. Looking a tensor up reads it."""
        return None

    def check(self, settings: Settings) -> None:
        """Raise for the settings of a variant that it does not read."""

    def detect(self, stored: Shapes, settings: Settings) -> bool:
        """Whether the tensors are in this format, when the label is missing or wrong."""
        return bool(ending_in(stored, *self.marks))

    def translate(self, settings: Settings) -> Settings:
        """Restate settings that bear this format's label but describe another format's tensors."""
        return settings

    def stacks(self, stored: Shapes) -> dict[str, tuple[str, str]]:
        """The tensors that hold all of a module's experts along their first dimension. Each comes
        with what precedes and what follows an expert's number in the name of its part."""
        return {}


class WritableFormat(Format):
    """A format that ``save`` writes too. It adds ``encode`` and ``layer_refusal``.

    ``save`` asks before it writes anything. A refusal is a cause and a remedy with no final full
    stop, and None accepts. A tied head and the embeddings are always refused for it.
    """

    features: frozenset[str] = frozenset()
    """The ``Scheme.features`` that it knows. It is never asked about a scheme that has others."""
    quantizes_head = True
    """Whether its readers take a quantized head."""
    repeats_tied_weights = False
    """Whether a tied float weight must be stored under each of its names."""
    settings_file: str | None = None
    """The file in which its readers expect a second copy of the ``quantization_config``."""
    spare_bytes = 0
    """The most that a layer takes beyond what a few of its rows, multiplied up, would."""

    def encode(self, weight: QuantWeight) -> dict[str, Tensor]:
        """The tensors of a layer that it has accepted, which ``decode`` must undo exactly."""
        raise NotImplementedError(f"{type(self).__name__} must implement encode.")

    def layer_refusal(self, layer: LayerInfo) -> str | None:
        """Why it cannot hold one layer exactly."""
        return None

    def model_refusal(self, contents: Contents) -> str | None:
        """Why it cannot hold a model, for rules that span layers."""
        return None

    def describe(self, contents: Contents) -> dict[str, Any] | None:
        """The ``quantization_config`` of a model that it holds."""
        return {"quant_method": self.name}

    def common_scheme(self, contents: Contents) -> Scheme | None:
        """A scheme, with groups that divide every layer's, in which to restate them all."""
        return None

    def priority(self, contents: Contents) -> int:
        """Its rank when ``save`` chooses a format. The highest comes first, and 0 means never."""
        return 0

    def vllm_refusal(self, contents: Contents) -> str | None:
        """Why vLLM would not open a model that it holds. ``save`` then warns."""
        return None

    # These plan a model for this format, before it is quantized.

    def default_scheme(self, calibrated: bool) -> str:
        """The scheme that the ``quantize`` command uses if it is given none."""
        return "int4" if calibrated else "int8"

    def must_skip(self, names: Collection[str]) -> list[str]:
        """Which of a model's linear layers must stay float, as ``skip`` takes them."""
        return []

    def budget_schemes(self, is_expert: bool) -> Sequence[str]:
        """The schemes that a size budget chooses from, less those that the format refuses."""
        return _INTEGER_SCHEMES

    def alike(self, name: str, is_expert: bool) -> str:
        """A key that is the same for layers that must share a scheme under a size budget."""
        return ""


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
