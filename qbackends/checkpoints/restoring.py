"""Put a checkpoint's quantized layers into the skeleton, still packed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..formats.registry import ONE_FILE
from ..interface import LayerSpec
from ..model import swap
from ..model.plan import REMARK, find_heads, module_names, note_float
from ..nn import float_layers, ties
from ..nn.experts import Experts, arrangement, is_experts
from ..nn.joined import Joined
from ..nn.linear import Linear
from ..nn.slicing import concatenate
from ..progress import track
from ..selection import Selector
from ..weight import QuantWeight
from .checkpoint import Layer, dotted
from .source import Rows, Source

FLOAT_IN_CHECKPOINT = "it is float in the checkpoint"
UNPACKED = "it is stored quantized, but is not a plain linear layer, so it was dequantized"


def restore(source: Source, selector: Selector) -> None:
    """Replace each module whose weight is stored quantized."""
    model = source.model
    modules = module_names(model)
    heads = find_heads(modules)
    quantized = {
        module: names
        for module, names in modules.items()
        if any(source.match.is_quantized(dotted(names[0], name)) for name in module._parameters)
    }
    tables = [module for module in quantized if isinstance(module, nn.Embedding)]
    # The largest go first, while there is room for the copies that packing makes.
    order = sorted(quantized, key=lambda module: -sum(p.numel() for p in module.parameters()))
    sharers: dict[int, list[Linear]] = {}
    for module in track([module for module in order if module not in tables], "Loading"):
        names = quantized[module]
        tied = [table for table in tables if table.weight is module._parameters.get("weight")]
        new: nn.Module | None = None
        if is_experts(module):
            new = _experts(source, names[0], module, selector)
        elif float_layers.obstacle(module) is None:
            new = _linear(source, names[0], module, selector, module in heads or bool(tied))
        if new is None:
            note_float(module, UNPACKED)
            continue
        _remark(source, names[0], module, new)
        weight = module._parameters.get("weight")
        new = swap.replace(model, names, new)
        if isinstance(new, Linear):
            sharers.setdefault(id(weight), []).append(new)
            ties.share(sharers[id(weight)])
        for table in tied if isinstance(new, Linear) else ():
            swap.tie(model, quantized[table], new)  # type: ignore[arg-type]
            tables.remove(table)
    heads_of_tables: dict[int, Any] = {}
    for table in tables:
        name, key = quantized[table][0], id(table.weight)
        if key not in heads_of_tables:
            heads_of_tables[key] = _table(source, name, table, selector)
            _remark(source, name, table, heads_of_tables[key])
        if heads_of_tables[key] is None or table.max_norm is not None:
            note_float(table, UNPACKED)
        else:
            swap.tie(model, quantized[table], heads_of_tables[key])


def _remark(source: Source, name: str, old: nn.Module, new: nn.Module | None) -> None:
    """Give ``report`` what the format has to say about the layers that stand in for ``old``."""
    match = source.match
    keys = [dotted(name, own) for own in old._parameters if dotted(name, own) in match.origins]
    stored = [match.stored[each] for key in keys for each in match.origins[key][0].keys]
    in_gguf = (item for item in stored if isinstance(item, Layer) and item.format is ONE_FILE)
    remarks = {ONE_FILE.remark(item) or "" for item in in_gguf} - {""}
    for layer in new.modules() if new is not None and remarks else ():
        if isinstance(layer, Linear):
            vars(layer)[REMARK] = ", ".join(sorted(remarks))


def _table(source: Source, name: str, table: nn.Embedding, selector: Selector) -> nn.Module | None:
    """A layer that holds a table which no head shares. Only its embeddings refer to it."""
    rows = source.rows(dotted(name, "weight"), source.device)
    if rows is None or len((rows := _merged(rows)).parts) != 1:
        return None
    return _layer(source, name, rows.parts[0], None, table.weight.dtype, selector, is_head=True)


def _linear(
    source: Source, name: str, module: Any, selector: Selector, is_head: bool
) -> nn.Module | None:
    """The replacement for a linear layer, or None if its stored parts cannot be kept packed."""
    rows = source.rows(dotted(name, "weight"), source.device)
    if rows is None or (rows := _merged(rows)).order is not None:
        return None
    source.fill_bias(name, module)
    dtype, bias = module.weight.dtype, float_layers.bias(module)
    if len(rows.parts) == 1:
        layer = _layer(source, name, rows.parts[0], bias, dtype, selector, is_head)
        swap.inherit(layer, module)
        return layer
    sizes = [p.out_features if isinstance(p, QuantWeight) else len(p) for p in rows.parts]
    biases = [None] * len(sizes) if bias is None else bias.split(sizes)
    layers = [
        _layer(source, dotted(name, index), part, biases[index], dtype, selector, is_head)
        for index, part in enumerate(rows.parts)
    ]
    return Joined(layers).eval()


def _experts(source: Source, name: str, module: Any, selector: Selector) -> Experts | None:
    """The replacement for 3-D experts, or None if their stored parts cannot be kept packed."""
    experts: list[dict[str, nn.Module]] = []
    held = arrangement(module)
    for index in range(len(module.down_proj)):
        layers: dict[str, nn.Module] = {}
        for projection in held.projections:
            path, dtype = dotted(name, index, projection), getattr(module, projection).dtype
            key = f"{path}.weight"
            rows = _merged(source.rows(key, source.device) or Rows([source.read(key, dtype)]))
            bias = source.read(f"{path}.bias", dtype) if held.has_bias else None
            names, biases = [projection], [bias]
            if len(rows.parts) == 2 and projection == "gate_up_proj":
                names, biases = ["gate_proj", "up_proj"], [None, None]
                if bias is not None:
                    biases = list(bias.view(2, -1) if held.is_concatenated else bias.view(-1, 2).T)
            if len(names) != len(rows.parts) or not _in_order(rows, held.is_concatenated):
                return None
            for child, part, own in zip(names, rows.parts, biases, strict=True):
                layers[child] = _layer(
                    source, dotted(name, index, child), part, own, dtype, selector
                )
        experts.append(layers)
    return Experts.of(module, experts)


def _in_order(rows: Rows, is_concatenated: bool) -> bool:
    """Whether the parts are one whole matrix, or the gate and then the up projection."""
    if len(rows.parts) == 1 or is_concatenated or rows.order is None:
        return rows.order is None and (len(rows.parts) == 1 or is_concatenated)
    return torch.equal(rows.order, torch.arange(len(rows.order)).view(2, -1).T.flatten())


def _merged(rows: Rows) -> Rows:
    """``rows`` with its parts joined into one, if they are all float or share a scheme."""
    weights = [part for part in rows.parts if isinstance(part, QuantWeight)]
    if not weights:
        matrix = torch.cat(rows.parts)  # type: ignore[arg-type]
        return Rows([matrix if rows.order is None else matrix[rows.order]])
    whole = concatenate(weights) if len(weights) == len(rows.parts) else None
    if whole is None:
        return rows
    return Rows([whole if rows.order is None else whole.select(rows.order)])


def _layer(
    source: Source,
    name: str,
    weight: QuantWeight | Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    selector: Selector,
    is_head: bool = False,
) -> nn.Linear:
    """A layer for one stored matrix, which may be float."""
    device = source.device
    if bias is not None and not isinstance(bias, nn.Parameter):
        bias = nn.Parameter(bias.to(device, copy=True, memory_format=torch.contiguous_format))
    if isinstance(weight, Tensor):
        layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        layer.weight, layer.bias = nn.Parameter(weight.to(device, dtype).contiguous()), bias  # type: ignore[assignment]
        note_float(layer, FLOAT_IN_CHECKPOINT)
        return layer
    if is_head:
        sizes = weight.in_features, weight.out_features
        selector = selector.for_head(LayerSpec(weight.scheme, *sizes, device, dtype))
    return Linear(weight.to(device), bias, backend=selector, dtype=dtype, name=name)
