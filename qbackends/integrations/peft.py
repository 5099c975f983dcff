"""Support for PEFT, which assumes that every weight is a parameter. A quantized one is not.

PEFT offers no hook at these points, so they are recognized by the caller or by a name. Nothing
here imports PEFT, and tests/models/test_fine_tuning.py fails if its behaviour changes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from .callers import calling_frame


def is_caller() -> bool:
    """Whether the call that asks was made by PEFT, directly or through torch."""
    return calling_frame("peft") is not None


def is_copying() -> bool:
    """Whether PEFT is making a deep copy of the module that asks, in order to train it in full.

    It does so for ``modules_to_save`` and task heads. A quantized copy would have no parameter to
    train, and would silently stay as it was.
    """
    frame = calling_frame("peft")
    children = () if frame is None else getattr(frame.f_locals.get("self"), "_modules", ())
    return "modules_to_save" in children or "ln_tuning_layers" in children


def may_save(prefix: str) -> bool:
    """Whether PEFT may copy a head's or an embedding's entries in this state dict into an adapter.

    An adapter must load on the float model too, so those entries have to be floats.
    """
    return prefix.endswith(".base_layer.") or is_caller()


def is_wrapper(module: nn.Module) -> bool:
    """Whether ``module`` is one that PEFT has put in the place of a layer."""
    return not module._modules.keys().isdisjoint({"base_layer", "modules_to_save"})


def set_transposed(wrapper: nn.Module, is_transposed: bool) -> None:
    """Tell an adapter whether the layer that it wraps now stores its weight as [in, out]."""
    for module in wrapper.modules():
        if "fan_in_fan_out" in vars(module):
            vars(module)["fan_in_fan_out"] = is_transposed


class Ties:
    """A quantized model's ``_tied_weights_keys``. Pickles name this class.

    Given a dict, PEFT keeps only the ties whose source is a parameter, and so misses the head of a
    quantized table. Given anything else, it takes the items as the names of the tied weights, as in
    transformers 4. transformers 5 calls a dict's methods, which lead to ``patterns``.

    Attributes:
        patterns: the model's own, less those at which ``tie_weights`` would raise.
        names: the weights that are tied to the input embedding.
        original: the model's attribute before it was quantized, or None if its class has it.
    """

    def __init__(self, patterns: dict[str, str], names: list[str], original: Any) -> None:
        self.patterns, self.names, self.original = patterns, names, original

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.patterns) or len(self.names)

    def __getitem__(self, target: str) -> str:
        return self.patterns[target]

    def __getattr__(self, name: str) -> Any:
        if name not in ("keys", "values", "items", "get", "copy"):
            raise AttributeError(name)
        return getattr(self.patterns, name)
