"""Count a model's parameters as the float model does. A packed weight is not an nn.Parameter."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from ..nn import ties
from ..nn.embedding import Embedding
from ..nn.linear import Linear
from ..nn.sharded import Sharded


def count_parameters(
    model: nn.Module, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    """The number of weights in ``model``, quantized or not. A shared matrix counts once."""
    sizes: dict[object, int] = {}
    tables: set[object] = set()
    inside: set[nn.Module] = set()
    module: Any
    for module in (module for module in model.modules() if module not in inside):
        own = dict(module.named_parameters(recurse=False))
        matrix: object = id(own.get("weight"))
        if isinstance(module, Linear | Embedding | Sharded):
            layer: Any = module.head if isinstance(module, Embedding) else module
            matrix = ties.layers(layer)[0]
            sizes[matrix] = 0 if only_trainable else layer.in_features * layer.out_features
            inside.update((layer.shard if isinstance(layer, Sharded) else layer.kernel).modules())
        if isinstance(module, nn.Embedding):
            tables.add(matrix)
        sizes |= {id(p): p.numel() for p in own.values() if p.requires_grad or not only_trainable}
    return sum(size for key, size in sizes.items() if not (exclude_embeddings and key in tables))


def num_parameters(
    children: Mapping[str, nn.Module],
    parameters: Mapping[str, nn.Parameter],
    /,
    only_trainable: bool = False,
    exclude_embeddings: bool = False,
) -> int:
    """A transformers model's method of this name, once it is quantized. Pickles name it.

    It is bound to the model's own dicts of children and parameters, since binding it to the model
    would make a reference cycle that keeps the weights in memory.
    """
    view = nn.Module()
    vars(view).update(_modules=children, _parameters=parameters)
    return count_parameters(view, only_trainable, exclude_embeddings)
