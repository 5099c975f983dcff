"""Which modules share one quantized weight, as they shared one parameter in the float model."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

# An embedding holds its head. The way back is weak, so that the two make no reference cycle.
_embeddings: WeakKeyDictionary[Any, WeakSet[Any]] = WeakKeyDictionary()


def attach(embedding: Any, head: Any) -> None:
    """Make ``embedding`` read its rows from ``head``."""
    vars(embedding)["head"] = head
    vars(head)["_tied"] = True
    _embeddings.setdefault(head, WeakSet()).add(embedding)


def embeddings(head: Any) -> list[Any]:
    """The embeddings that read their rows from ``head``."""
    return [module for module in _embeddings.get(head, ()) if vars(module).get("head") is head]


def layers(layer: Any) -> list[Any]:
    """``layer``, and the other linear layers that a write to its weight must reach."""
    return list(vars(layer).get("_sharers", [layer]))


def share(group: Iterable[Any]) -> None:
    """Make a write to the weight of one of these linear layers reach them all."""
    members = list(dict.fromkeys(other for layer in group for other in layers(layer)))
    for layer in members if len(members) > 1 else ():
        vars(layer)["_sharers"] = members


def untie(layer: Any, before: Any) -> None:
    """Stop sharing ``layer``'s weight. Its embeddings keep the old table, held by ``before``."""
    vars(layer).pop("_sharers", [layer]).remove(layer)
    for embedding in embeddings(layer):
        attach(embedding, before)
    vars(layer).pop("_tied", None)
