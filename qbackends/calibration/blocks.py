"""Find a model's repeated blocks and their residual connections."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_PROBED_TOKENS = 64


def find(module: nn.Module, layers: Collection[nn.Module]) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules, if they have any of ``layers`` inside."""
    for child in module.children():
        if not isinstance(module, _CONTAINERS) or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from find(child, layers)
        elif child not in layers and any(inner in layers for inner in child.modules()):
            yield child


def tensors(value: Any) -> Iterator[Tensor]:
    """The tensors among a module's arguments or results, however they are nested."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors(item)


def first_tensor(value: Any) -> Tensor | None:
    """The hidden states among a module's arguments or results: the first float tensor."""
    return next((tensor for tensor in tensors(value) if tensor.is_floating_point()), None)


class ResidualProbe:
    """Finds the layers whose outputs a block adds to the residual stream, from one call of it."""

    def __init__(self, block_input: Tensor) -> None:
        self.shape = block_input.shape
        self.block_input = self._sample(block_input)
        self.layers: dict[str, Tensor] = {}
        self.parts: list[Tensor] = []

    def _sample(self, tensor: Tensor) -> Tensor:
        rows = tensor.reshape(-1, self.shape[-1])[-_PROBED_TOKENS:]
        return rows.flatten().to("cpu").to(torch.float64, copy=True)

    def _fits(self, tensor: Tensor) -> bool:
        return tensor.numel() == self.shape.numel() and tensor.shape[-1:] == self.shape[-1:]

    def record(self, output: Tensor | None, layer: str | None = None) -> None:
        """Record the output of a layer, by its name in the block, or of another part of it."""
        if output is not None and self._fits(output):
            sample = self._sample(output)
            if layer is not None:
                self.layers[layer] = sample
            elif not any(torch.equal(sample, seen) for seen in self.layers.values()):
                self.parts.append(sample)

    def residual_layers(self, block_output: Tensor | None) -> set[str]:
        """The layers with a coefficient of 1 in a least-squares fit of what the block added.

        Other parts join the fit only if the layers do not explain it, as in a mixture of experts.
        """
        if block_output is None or not self._fits(block_output) or not self.layers:
            return set()
        added = self._sample(block_output) - self.block_input
        for parts in ([], self.parts):
            terms = torch.stack([*self.layers.values(), *parts], 1)
            if not (terms.isfinite().all() and added.isfinite().all()):
                break
            factors = torch.linalg.pinv(terms.T @ terms, hermitian=True) @ (terms.T @ added)
            if (terms @ factors - added).norm() < 0.1 * added.norm():  # bfloat16 sums are rough
                named = zip(self.layers, factors.tolist(), strict=False)
                return {name for name, factor in named if abs(factor - 1) < 0.05}
        return set()
