"""Put new modules into a model, keeping what was attached to the old ones."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from ..integrations import accelerate, peft
from ..integrations.foreign_layers import is_foreign
from ..nn import float_layers, sharded, slicing, ties
from ..nn.embedding import Embedding
from ..nn.linear import Linear
from ..process import complete
from ..selection import Selector
from ..weight import QuantWeight
from .plan import FLOAT_REASON, Target, note_float

_NOT_INHERITED = {
    *("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"),
    *("in_features", "out_features", *accelerate.HOOK_ATTRIBUTES, FLOAT_REASON),
}


def replace(model: nn.Module, names: Iterable[str], new: nn.Module) -> nn.Module:
    """Put ``new`` at each of ``names``, and return the module that now stands there."""
    for name in names:
        if not name:  # the model is itself the layer, and the caller holds it
            model.__dict__, model.__class__ = vars(new), type(new)
            return model
        path, _, attribute = name.rpartition(".")
        parent = model.get_submodule(path)
        accelerate.move_hook(parent._modules.get(attribute), new)
        parent._modules[attribute] = new
        if attribute == "base_layer":
            peft.set_transposed(parent, False)
    return new


def inherit(new: nn.Module, old: nn.Module) -> None:
    """Give ``new`` the hooks, training flag and loose attributes of ``old``.

    The hook tables themselves are shared, so that handles taken earlier still remove their hooks.
    """
    standard = vars(nn.Module())
    kept = vars(old)
    if is_foreign(old):  # the rest is another library's state, and may hold its weight
        kept = {key: kept[key] for key in standard if "forward" in key or "backward" in key}
    for key, value in kept.items():
        if key not in _NOT_INHERITED and (
            key in standard or not (key in vars(new) or hasattr(type(new), key))
        ):
            vars(new)[key] = value
    new.train(old.training)


def install(model: nn.Module, target: Target, weight: QuantWeight, selector: Selector) -> None:
    """Replace ``target`` with a layer that holds ``weight``, and let go of the float one."""
    spec, old, part = target.spec, target.module, target.shard()
    held = weight if part is None else slicing.cut(weight, *part, target.name)
    bias = float_layers.bias(old) if part is None else None  # a sharded module keeps its own
    layer = Linear(held.to(spec.device), bias, backend=selector, dtype=spec.dtype, name=target.name)
    if part is not None:
        sharded.Sharded.convert(old, layer)
        for names in target.tied:
            _fill_sharded_embedding(model.get_submodule(names[0]), weight)
        return
    inherit(layer, old)

    def put_in_place() -> None:
        target.module = replace(model, target.names, layer)
        for names in target.tied:
            tie(model, names, target.layer)
        ties.share(
            m for name in target.sharers if isinstance(m := model.get_submodule(name), Linear)
        )

    complete(put_in_place)


def install_table(
    model: nn.Module, target: Target, weight: QuantWeight, selector: Selector
) -> None:
    """Replace the embeddings of ``target`` with ones that read from a layer of their own."""
    spec = target.spec
    layer = Linear(weight.to(spec.device), backend=selector, dtype=spec.dtype, name=target.name)
    complete(lambda: [tie(model, names, layer) for names in target.tied])  # type: ignore[func-returns-value]
    target.module = layer


def _fill_sharded_embedding(embedding: Any, weight: QuantWeight) -> None:
    """Give it the quantized table's values, so that the model is the same as in one process."""
    rows, columns = sharded.local_indices(embedding.weight)
    local = embedding.weight.detach().to_local()
    for block, values in weight.select(rows).blocks():
        local[block] = values.dequantize()[:, columns]
    note_float(embedding, "tensor parallelism needs its shard in float")


def tie(model: nn.Module, names: list[str], head: Linear) -> None:
    """Make the embedding at ``names`` read its rows from ``head``."""
    old = model.get_submodule(names[0])
    replace(model, names, old if isinstance(old, Embedding) else Embedding.tie(old, head))
