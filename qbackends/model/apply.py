"""``apply``: quantize a model in place."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from ..errors import UsageError, warn
from ..methods import calls
from ..nn.linear import Linear
from ..nn.offload import Offloaded
from ..scheme import Scheme
from ..selection import BackendRequest, Selector, layer_name
from . import adopt
from .budget import Budget
from .plan import Target, find_heads, make_plan, module_names
from .quantize import quantize
from .request import DEFAULT_HEAD, SchemeRequest

M = TypeVar("M", bound=nn.Module)


def apply(
    model: M,
    scheme: SchemeRequest = None,
    *,
    backend: BackendRequest = None,
    calibration: Any = None,
    skip: str | Iterable[str] = (),
    head: Scheme | str | None = DEFAULT_HEAD,
    tokenizer: Any = None,
    embedding: Scheme | str | None = None,
    size: int | float | str | None = None,
    save_as: str | None = None,
    method: str | None = None,
) -> M:
    """Quantize the linear layers of ``model`` in place, and return it.

    Every check and trial run comes before the first change, so a refusal leaves the model as it
    was. An interruption leaves it usable, and a second call finishes the work. Layers that are
    already quantized are never rounded again.

    Args:
        scheme: a Scheme, or a string such as "int4". The default is "int8". For a choice by layer,
            it is a mapping of name patterns, whose first match wins, or a function of (name,
            module). In those, None leaves a layer float.
        backend: None chooses. A name is strict; a list is an order of preference.
        calibration: data for GPTQ. Without it, weights are rounded.
        skip: names or glob patterns of modules to leave float, matched on whole dotted parts.
        head: the scheme of the output layer and of an embedding tied to it, or None for float.
            None also dequantizes a head that is already quantized.
        tokenizer: turns calibration text into tokens.
        embedding: the scheme of a token embedding that no head shares. None leaves it as it is,
            unless there is a size; "float" always does.
        size: instead of a scheme, the most that all the weights may take when saved: bytes,
            "90MB", "1.2GiB" or "4.5 bits". Each layer's scheme is then chosen by its effect on the
            output, and so are the head's and the embedding's unless they are given.
        save_as: with ``size``, the format that the model will be saved in, such as "gguf".
        method: a quantization method's name. The default is "gptq" with data, or else "rounding".
    """
    if not isinstance(model, nn.Module):
        raise UsageError(
            f"apply takes a torch.nn.Module, not a {type(model).__name__}. "
            "To open a checkpoint, use qbackends.load. For a pipeline, pass the model inside it, "
            "such as pipe.model, pipe.transformer or pipe.unet."
        )
    selector = Selector.of(backend)
    budget = Budget.of(size, save_as, scheme, head, embedding)
    chosen = calls.choose(method, calibration is not None, budget is not None)
    plan = budget.plan(model, skip) if budget else make_plan(model, scheme, skip, head, embedding)
    adopted = adopt.targets(model)
    reason = "it is float in the model that was adopted" if adopted else None
    plan.keep_earlier_floats(budget or scheme, head, reason)
    done = _quantized(model)
    plan.float_heads = [target for target in done if _becomes_float(target, head)]
    if backend is not None:
        plan.moves = [target for target in done if target not in plan.float_heads]
    plan.targets += adopted
    if not (done or plan.targets or plan.tables):
        warn("No layer was quantized. qbackends.report(model) says why each stayed float.")
    elif kept := _unmet(
        [*done, *adopted], scheme, head, bool(budget or method or chosen.needs_data)
    ):
        warn(
            f"Layers that are already quantized stay as they are ({', '.join(sorted(kept))}), "
            "since rounding twice would add error. To quantize them differently, start again from "
            "the float model."
        )
    options = {"tokenizer": tokenizer}
    quantize(plan, chosen, selector, calibration, options, owns_config=False, budget=budget)
    return model


def _becomes_float(target: Target, head: object) -> bool:
    if head is not None or not target.is_head or target.name.endswith(".shard"):
        return False
    if isinstance(target.layer.kernel, Offloaded):
        raise UsageError(
            f"head=None cannot make {layer_name(target.name)} float while it is offloaded. "
            "Open the model with qbackends.load, and make this call on that."
        )
    return True


def _quantized(model: nn.Module) -> list[Target]:
    """The layers that are already ours."""
    modules = module_names(model)
    heads = find_heads(modules)
    return [
        Target(names, module, module.spec, module in heads or module._tied)
        for module, names in modules.items()
        if isinstance(module, Linear)
    ]


def _unmet(done: list[Target], scheme: Any, head: Any, calibrated: bool) -> set[str]:
    """The schemes of the quantized layers for which the call asks something else."""

    def differs(target: Target) -> bool:
        wanted, spec = head if target.is_head else scheme, target.spec
        is_named = wanted is not DEFAULT_HEAD and isinstance(wanted, str | Scheme)
        is_other = is_named and Scheme.parse(wanted, spec.in_features) != spec.scheme
        return is_other or (calibrated and not target.is_head)

    return {str(target.spec.scheme) for target in done if differs(target)}
