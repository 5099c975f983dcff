"""A plain description of a model, from which a format decides whether it can hold it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..scheme import Scheme
from ..weight import QuantWeight

_BLOCK = re.compile(r"(?:(.*?)\.)??(\d+)(?:\.(.+))?")


@dataclass(frozen=True)
class LayerInfo:
    """A quantized layer, or the rows of one that its family stores under a name of their own."""

    name: str
    stored_name: str
    """Its name in the family's checkpoints. transformers renames some layers as it loads them."""
    scheme: Scheme
    in_features: int
    out_features: int
    unpack: Callable[[], QuantWeight]
    """Returns its weight on the CPU. This is slow, so decide from the other fields if you can."""
    act_order: bool = False
    is_head: bool = False
    is_tied: bool = False
    is_expert: bool = False
    is_conv1d: bool = False
    subclass: str | None = None
    """The subclass of ``nn.Linear`` that transformers builds in its place, if it builds one."""
    kept_in_fp32: str | None = None
    """The pattern by which the model's class asks to keep this layer in float32, if it does."""

    @property
    def names(self) -> tuple[str, ...]:
        """The names by which a reader may look it up in the settings."""
        return (self.stored_name,) if self.is_expert else (self.stored_name, self.name)


@dataclass(frozen=True)
class Contents:
    """What a model holds. Modules are given by name."""

    layers: tuple[LayerInfo, ...]
    is_pretrained: bool = False
    """Whether it is a transformers model, which other tools can build from its config."""
    is_encoder: bool = False
    """Whether it may be opened to embed or to rank texts."""
    has_our_modules: bool = False
    """Whether any module is ours. Some of ours remain after dequantizing under an adapter."""
    tables: tuple[Scheme, ...] = ()
    """The schemes of its quantized embeddings."""
    float_obstacle: str | None = None
    """Why it cannot be written as an ordinary float checkpoint, or None."""

    # Only shared formats read the remaining fields, which are filled in only for them.
    shared_obstacle: str | None = None
    """Why no other tool could rebuild it from quantized layers in any format, or None."""
    floats: Mapping[str, list[str]] = field(default_factory=dict)
    """The float linear layers, each with its stored names."""
    skipped: tuple[str, ...] = ()
    """The float layers, other than heads, that ``apply`` could quantize."""
    experts: tuple[str, ...] = ()
    """The mixtures of experts that are split into layers."""
    irregular_experts: tuple[str, ...] = ()
    """Those among them that have biases, or that are partly float."""
    float_experts: tuple[str, ...] = ()
    scaled_activations: tuple[str, ...] = ()
    """The activations whose output is divided by scales other than 1."""

    @property
    def schemes(self) -> set[Scheme]:
        return {layer.scheme for layer in self.layers}

    @property
    def float_names(self) -> list[str]:
        """Every name by which a reader may look up a float linear layer in the settings."""
        names = (each for name, stored in self.floats.items() for each in (name, *stored))
        return list(dict.fromkeys(names))


def split_block(name: str) -> tuple[str | None, str, str]:
    """A name's stack of blocks, its block and the rest, as in ("model.layers", "3", "mlp.fc").

    The stack is None for a name that is in no numbered block.
    """
    match = _BLOCK.fullmatch(name)
    return (match[1] or "", match[2], match[3] or "") if match else (None, "", name)
