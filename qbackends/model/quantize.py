"""What every way of quantizing a model does before its first new layer, and after its last."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn

from ..nn.fusion import fuse
from ..nn.linear import Linear
from ..progress import track
from ..selection import Selector
from .mark import mark
from .plan import Target, find_heads, module_names


class _Default(str):
    """A default argument that can be told from the same text, passed on purpose."""


DEFAULT_HEAD = _Default("int8")


def choose_backends(targets: Iterable[Target], selector: Selector) -> dict[str, Selector]:
    """Run the trials for every target, or raise. Gives the selector for each, by name."""
    selectors = {}
    for target in track(targets, "Trying backends"):
        spec = target.local_spec()
        chosen = selector.for_head(spec) if target.is_head else selector
        chosen.choose(spec, target.name)
        selectors[target.name] = chosen
    return selectors


def finish(model: nn.Module, owns_config: bool = True) -> None:
    """Fuse ``model``, and note what other libraries need to know of it."""
    for head in find_heads(module_names(model)):
        if isinstance(head, Linear):
            head._is_head = True
    fuse(model)
    mark(model, owns_config)
