"""A packed copy of a model's layers, for the passes that need all of them at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..integrations import placement
from ..methods import rtn
from ..model.plan import Target
from ..nn.linear import Linear
from ..process import release_memory
from ..progress import track
from ..scheme import Scheme
from ..selection import Selector
from . import blocks, temporary


def copy(
    targets: Iterable[Target], scheme: Scheme, device: torch.device | None
) -> dict[nn.Module, Linear]:
    """A rounded stand-in for each layer, on ``device`` or else beside it. A head gets 8 bits."""
    selector, layers = Selector.of(None), {}
    for target in track(list(targets), "Packing a copy"):
        matrix = target.matrix().to(device or target.spec.device)
        weight = rtn.quantize(matrix, Scheme() if target.is_head else scheme)
        bias, dtype = placement.bias_of(target.module, matrix), target.spec.dtype
        layers[target.module] = Linear(
            weight, bias, backend=selector, dtype=dtype, name=target.name
        )
        release_memory()
    return layers


@contextmanager
def standing_in(layers: Mapping[nn.Module, Linear]) -> Iterator[None]:
    """Have the model run ``layers`` in place of its own, and read their weights as Mamba does."""

    def call(layer: nn.Module, _: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Any:
        x: Any = blocks.first_tensor((args, kwargs))
        return layers[layer](x.to(layers[layer].spec.device))

    weights = [
        (module._parameters, "weight", layer.weight)
        for module, layer in layers.items()
        if isinstance(module, nn.Linear)
    ]
    with temporary.overridden(weights), temporary.intercepted(layers, call):
        yield
