"""A report of which layers are quantized, on which backends, and why others are float."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from torch import nn

from ..decode.attach import describe_path
from ..errors import UsageError
from ..integrations.foreign_layers import is_foreign
from ..integrations.pytorch import is_dtensor
from ..interface import unseen_bytes
from ..model.count import count_parameters
from ..model.plan import REMARK, float_reason, schemes_of
from ..nn import float_layers
from ..nn.embedding import Embedding
from ..nn.linear import Linear
from ..nn.offload import Offloaded
from ..nn.sharded import Sharded
from .advice import next_step
from .text import float_table, layer_table, layers_text, saving_text, short_schemes, size_text

__all__ = ["LayerReport", "Report", "layers_text", "report", "saving_text", "size_text"]


@dataclass(frozen=True)
class LayerReport:
    """One module that holds a matrix. ``scheme`` and ``backend`` are None if it is float."""

    name: str
    scheme: str | None
    backend: str | None
    reason: str
    nbytes: int


@dataclass(frozen=True, repr=False)
class Report:
    """A model's layers. ``nbytes`` is its size in memory, and ``float_nbytes`` its float size."""

    layers: tuple[LayerReport, ...]
    nbytes: int
    float_nbytes: int
    decoding: str | None = None
    """Which code serves ``generate``, and why. None for a model that does not generate."""
    parameters: int | None = None
    """How many weights the model has, quantized or not. None if another library holds some."""
    float_tensors: tuple[tuple[str, int], ...] = ()
    """The name and the bytes of each float tensor in memory, largest first."""
    next_step: str | None = None
    """A suggestion, with the call that carries it out."""
    plan: dict[str, str | None] = field(default_factory=dict, compare=False)
    """Each layer's scheme, as a mapping that JSON can hold and that ``scheme=`` takes."""

    def summary(self) -> str:
        """One line: the schemes and backends in use, and the memory saved."""
        rows = zip(short_schemes(self.layers), self.layers, strict=True)
        kinds = [scheme and f"{scheme} on {row.backend}" for scheme, row in rows]
        return f"{layers_text(kinds)} Memory: {saving_text(self.float_nbytes, self.nbytes)}."

    def __repr__(self) -> str:
        lines = [self.summary()]
        lines += [] if self.parameters is None else [f"Parameters: {self.parameters:,}."]
        lines += [] if self.decoding is None else [f"Decoding: {self.decoding}."]
        lines += ["", *layer_table(self.layers)] if self.layers else []
        lines += ["", *float_table(self.float_tensors)] if self.float_tensors else []
        lines += [] if self.next_step is None else ["", f"Next: {self.next_step}"]
        return "\n".join(lines)


def report(model: nn.Module) -> Report:
    """Describe ``model`` as it is now, fallbacks included. Print the result for a table."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"report takes a torch.nn.Module, not a {type(model).__name__}.")
    modules = {module: name for name, module in model.named_modules()}
    inside = {part for m in modules if isinstance(m, Linear) for part in m.kernel.modules()}
    rows, growth, apart = [], 0, set[Linear]()
    for module, name in modules.items():
        if isinstance(module, Linear):
            kernel: Any = module.kernel
            size, spec = _layer_bytes(module), module.spec
            growth += spec.in_features * spec.out_features * spec.dtype.itemsize - size
            why = module._selector.explain(kernel.chosen_by)
            why += "; offloaded" if isinstance(kernel, Offloaded) else ""
            why += _remark(module)
            rows.append(LayerReport(name, str(spec.scheme), module.backend, why, size))
        elif isinstance(module, Embedding):
            head = module.head
            size = 0
            if head not in modules and head not in apart:  # no layer of the model holds it
                apart.add(head)
                size = _layer_bytes(head)
                growth += head.in_features * head.out_features * head.spec.dtype.itemsize - size
            why = f"shares the table of {modules[head]}" if head in modules else "its own table"
            why += _remark(head)
            rows.append(LayerReport(name, str(head.scheme), head.backend, why, size))
        elif module not in inside and not isinstance(module, Sharded):
            own = list(module.parameters(recurse=False))
            if float_layers.is_linear(module) or float_reason(module) or any(map(_is_matrix, own)):
                size = sum(map(_held, own))
                rows.append(LayerReport(name, None, None, _why_float(module), size))
    total = sum(map(_held, chain(model.parameters(), model.buffers(), *map(Linear.buffers, apart))))
    total += sum(unseen_bytes(m.kernel) for m in (*modules, *apart) if isinstance(m, Linear))
    return Report(
        tuple(rows),
        total,
        total + growth,
        describe_path(model),
        None if any(map(is_foreign, modules)) else count_parameters(model),
        _float_tensors(model, inside),
        next_step(model, total),
        schemes_of(model),
    )


def _float_tensors(model: nn.Module, kernels: set[nn.Module]) -> tuple[tuple[str, int], ...]:
    """The float tensors by size. The scales in ``kernels`` belong to quantized weights."""
    found: dict[int, tuple[str, int]] = {}
    for path, module in model.named_modules():
        own = chain(module.named_parameters(path, False), module.named_buffers(path, False))
        for name, tensor in () if module in kernels else own:
            if tensor.is_floating_point() and (size := _held(tensor)):
                found.setdefault(id(tensor), (name, size))
    return tuple(sorted(found.values(), key=lambda item: (-item[1], item[0])))


def _layer_bytes(layer: Linear) -> int:
    return sum(tensor.nbytes for tensor in layer.buffers()) + unseen_bytes(layer.kernel)


def _remark(layer: Linear) -> str:
    return f"; {vars(layer)[REMARK]}" if REMARK in vars(layer) else ""


def _held(tensor: Any) -> int:
    """The bytes that this process holds: none if it is offloaded, a part if it is sharded."""
    local = tensor.to_local() if is_dtensor(tensor) else tensor
    return 0 if local.is_meta else int(local.nbytes)


def _is_matrix(parameter: nn.Parameter) -> bool:
    return sum(length > 1 for length in parameter.shape) > 1


def _why_float(module: nn.Module) -> str:
    if reason := float_reason(module):
        return reason
    if isinstance(module, nn.Embedding):
        return "an embedding that is not tied to a quantized head"
    if float_layers.is_linear(module):
        return float_layers.obstacle(module) or "qbackends.apply has not reached it"
    return f"{type(module).__name__} is not a linear layer"
