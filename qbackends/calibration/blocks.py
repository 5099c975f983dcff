"""A model's repeated blocks: which they are, how they use the residual stream, their weights."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..methods import rtn
from ..model.plan import Target
from ..nn import float_layers
from ..nn.offload import offloading_hook
from ..selection import layer_name

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_WATCHED_TOKENS = 64


def find(module: nn.Module, layers: Collection[nn.Module]) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules, if they have any of ``layers`` inside."""
    for child in module.children():
        if not isinstance(module, _CONTAINERS) or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from find(child, layers)
        elif child not in layers and any(inner in layers for inner in child.modules()):
            yield child


class Watch:
    """Finds the layers whose outputs a block adds to its input, from one call of the block."""

    def __init__(self, entering: Tensor) -> None:
        self.shape = entering.shape
        self.entering = self._sample(entering)
        self.layers: dict[str, Tensor] = {}
        self.parts: list[Tensor] = []

    def _sample(self, tensor: Tensor) -> Tensor:
        rows = tensor.reshape(-1, self.shape[-1])[-_WATCHED_TOKENS:]
        return rows.flatten().to("cpu").to(torch.float64, copy=True)

    def _fits(self, tensor: Tensor) -> bool:
        return tensor.numel() == self.shape.numel() and tensor.shape[-1:] == self.shape[-1:]

    def see(self, output: Tensor | None, layer: str | None = None) -> None:
        """Note the output of a layer, by its name in the block, or of another part of the block."""
        if output is not None and self._fits(output):
            sample = self._sample(output)
            if layer is not None:
                self.layers[layer] = sample
            elif not any(torch.equal(sample, seen) for seen in self.layers.values()):
                self.parts.append(sample)

    def writers(self, leaving: Tensor | None) -> set[str]:
        """The layers with a factor of 1 in the sum that explains what the block added.

        Other parts join the sum only if needed, as for a mixture of experts.
        """
        if leaving is None or not self._fits(leaving) or not self.layers:
            return set()
        added = self._sample(leaving) - self.entering
        for parts in ([], self.parts):
            terms = torch.stack([*self.layers.values(), *parts], 1)
            if not (terms.isfinite().all() and added.isfinite().all()):
                break
            factors = torch.linalg.pinv(terms.T @ terms, hermitian=True) @ (terms.T @ added)
            if (terms @ factors - added).norm() < 0.1 * added.norm():  # bfloat16 sums are rough
                named = zip(self.layers, factors.tolist(), strict=False)
                return {name for name, factor in named if abs(factor - 1) < 0.05}
        return set()


def read(target: Target) -> Tensor:
    """The float [out, in] weight, checked, since it may come straight from a file."""
    matrix = target.matrix().detach()
    rtn.check_float(matrix, f"The weight of {layer_name(target.name)}")
    return matrix


def bias(layer: nn.Module, weight: Tensor) -> Tensor | None:
    """The layer's bias, beside ``weight`` even if accelerate has offloaded it."""
    found = float_layers.bias(layer)
    if found is not None and found.is_meta and (hook := offloading_hook(layer)) is not None:
        found = hook.weights_map["bias"].to(weight)
    return found


@contextmanager
def loaded(targets: Iterable[Target], device: torch.device) -> Iterator[None]:
    """Read the weights that are on the meta device, and drop them afterwards."""
    absent = [(t, t.module._parameters["weight"]) for t in targets if t.module.weight.is_meta]
    try:
        for target, _ in absent:
            matrix = read(target).to(device)
            stored = matrix if isinstance(target.module, nn.Linear) else matrix.T
            target.module._parameters["weight"] = nn.Parameter(stored, requires_grad=False)
        yield
    finally:
        for target, placeholder in absent:
            target.module._parameters["weight"] = placeholder


@contextmanager
def moved(modules: Iterable[nn.Module], device: torch.device | None) -> Iterator[None]:
    """Lend these modules' own tensors to ``device``. The originals stay where they are."""
    originals = [
        (table, key, tensor)
        for module in (modules if device is not None else ())
        for table in (module._parameters, module._buffers)
        for key, tensor in table.items()
        if tensor is not None and not tensor.is_meta and tensor.device != device
    ]
    copies: dict[int, Tensor] = {}
    try:
        for table, key, tensor in originals:
            if id(tensor) not in copies:
                copies[id(tensor)] = tensor.detach().to(device)
            table[key] = copies[id(tensor)]  # type: ignore[assignment]
        yield
    finally:
        for table, key, tensor in originals:
            table[key] = tensor  # type: ignore[assignment]
