"""Put new modules into a model, keeping what was attached to the old ones."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..integrations import peft
from ..nn import float_layers, sharded, ties
from ..nn.embedding import Embedding
from ..nn.linear import Linear
from ..nn.offload import offloading_hook
from ..process import complete
from ..selection import Selector
from ..weight import QuantWeight
from . import adopt
from .plan import Target

_REASON = "_qbackends_float_reason"
_NOT_INHERITED = {
    *("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"),
    *("in_features", "out_features", "forward", "_old_forward", "_hf_hook", _REASON),
}


def replace(model: nn.Module, names: Iterable[str], new: nn.Module) -> nn.Module:
    """Put ``new`` at each of ``names``, and return the module that now stands there."""
    for name in names:
        if not name:  # the model is itself the layer, and the caller holds it
            model.__dict__, model.__class__ = vars(new), type(new)
            return model
        path, _, attribute = name.rpartition(".")
        parent = model.get_submodule(path)
        _move_accelerate_hook(parent._modules.get(attribute), new)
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
    if adopt.is_foreign(old):  # the rest is another library's state, and may hold its weight
        kept = {key: kept[key] for key in standard if "forward" in key or "backward" in key}
    for key, value in kept.items():
        if key not in _NOT_INHERITED and (
            key in standard or not (key in vars(new) or hasattr(type(new), key))
        ):
            vars(new)[key] = value
    new.train(old.training)


def install(model: nn.Module, target: Target, weight: QuantWeight, selector: Selector) -> Linear:
    """Replace ``target`` with a layer that holds ``weight``, and let go of the float one."""
    spec, old = target.spec, target.module
    if (part := target.part()) is not None:
        return _install_shard(model, target, weight, part, selector)
    layer = Linear(
        weight.to(spec.device),
        float_layers.bias(old),
        backend=selector,
        dtype=spec.dtype,
        name=target.name,
    )
    inherit(layer, old)

    def put_in_place() -> Linear:
        placed: Any = replace(model, target.names, layer)
        target.module = placed
        for names in target.tied:
            tie(model, names, placed)
        ties.share(
            m for name in target.sharers if isinstance(m := model.get_submodule(name), Linear)
        )
        return placed  # type: ignore[no-any-return]

    return complete(put_in_place)


def _install_shard(
    model: nn.Module,
    target: Target,
    weight: QuantWeight,
    part: tuple[torch.Tensor, torch.Tensor],
    selector: Selector,
) -> Linear:
    piece = sharded.cut(weight, *part, target.name).to(target.spec.device)
    shard = Linear(piece, backend=selector, dtype=target.spec.dtype, name=target.name)
    sharded.Sharded.convert(target.module, shard)
    # transformers looks a sharded embedding up itself. It gets the values of the quantized table,
    # so that the model is the same one as in a single process.
    for names in target.tied:
        embedding: Any = model.get_submodule(names[0])
        rows, columns = sharded.local_indices(embedding.weight)
        local = embedding.weight.detach().to_local()
        for block, values in weight.select(rows).blocks():
            local[block] = values.dequantize()[:, columns]
        keep_float(embedding, "tensor parallelism needs its shard in float")
    return shard


def tie(model: nn.Module, names: list[str], head: Linear) -> None:
    """Make the embedding at ``names`` read its rows from ``head``."""
    old = model.get_submodule(names[0])
    replace(model, names, old if isinstance(old, Embedding) else Embedding.tie(old, head))


def keep_float(module: nn.Module, reason: str | None) -> None:
    """Note why ``module`` stays float, for the report and for a later ``apply``. None forgets."""
    if reason is None:
        vars(module).pop(_REASON, None)
    else:
        vars(module)[_REASON] = reason


def float_reason(module: nn.Module) -> str | None:
    """What ``keep_float`` noted."""
    return vars(module).get(_REASON)


def _move_accelerate_hook(old: Any, new: nn.Module) -> None:
    hook = vars(old).get("_hf_hook") if old is not None else None
    if hook is not None and "_hf_hook" not in vars(new):
        from accelerate.hooks import add_hook_to_module

        # An offloading hook notes where each tensor was, to put it back there when it is removed.
        # Attached a second time, it would note that they were on the meta device.
        offloading = offloading_hook(old)
        homes = getattr(offloading, "original_devices", {})
        add_hook_to_module(new, hook)
        if homes:
            kept = offloading.original_devices
            kept.update({name: homes[name] for name in kept.keys() & homes.keys()})
