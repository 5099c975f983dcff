"""``apply``: quantize a model in place."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any, TypeVar, cast

from torch import nn

from .. import integrations
from ..errors import QuantWarning, UsageError
from ..methods import rtn
from ..nn import sharded
from ..nn.linear import Linear
from ..nn.offload import Offloaded
from ..process import complete
from ..progress import track
from ..scheme import Scheme
from ..selection import BackendRequest, Selector, layer_name
from ..weight import QuantWeight
from . import adopt, swap
from .dequantize import dequantize_layer, is_trainable
from .plan import Plan, SchemeRequest, Target, find_heads, make_plan, module_names
from .quantize import DEFAULT_HEAD, choose_backends, finish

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
) -> M:
    """Quantize the linear layers of ``model`` in place, and return it.

    Every check and trial run comes before the first change, so a refusal leaves the model as it
    was. An interruption leaves it usable, and a second call finishes the work. Layers that are
    already quantized are never rounded again.

    Args:
        scheme: a Scheme, a string such as "int4", or a function of (name, module) that gives
            either, or None to leave that layer float. The default is "int8".
        backend: None chooses. A name is strict; a list is an order of preference.
        calibration: data for GPTQ. Without it, weights are rounded.
        skip: names or glob patterns of modules to leave float, matched on whole dotted parts.
        head: the scheme of the output layer and of an embedding tied to it, or None for float.
            None also dequantizes a head that is already quantized.
        tokenizer: turns calibration text into tokens.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(
            f"apply takes a torch.nn.Module, not a {type(model).__name__}. "
            "To open a checkpoint, use qbackends.load."
        )
    selector = Selector.of(backend)
    plan, adopted = make_plan(model, scheme, skip, head), adopt.targets(model)
    _respect_earlier_choices(
        model, plan, scheme is not None, head is not DEFAULT_HEAD, bool(adopted)
    )
    is_sharded = any(target.part() is not None for target in plan.targets)
    if is_sharded and calibration is not None:
        raise UsageError(
            "A tensor-parallel model cannot be calibrated. Calibrate and save the whole model "
            "first, then shard it as you load it."
        )
    for target in plan.targets:
        rtn.check_float(target.matrix(), f"The weight of {layer_name(target.name)}")
    done = _quantized(model)
    float_heads = [target for target in done if _becomes_float(target, head)]
    moves = [] if backend is None else [target for target in done if target not in float_heads]
    with sharded.together(is_sharded):
        selectors = choose_backends([*adopted, *plan.targets, *moves], selector)
    asked = {False: scheme, True: None if head is DEFAULT_HEAD else head}
    _warn_if_idle([*done, *adopted], plan, asked, calibration is not None)

    # Until the first layer is quantized, the experts' stand-ins can be taken back.
    undo = [(names, model.get_submodule(names[0])) for names, _ in plan.experts]

    def settle() -> None:
        undo.clear()
        while plan.floats:
            swap.keep_float(*plan.floats[-1])
            plan.floats.pop()

    def install(target: Target, weight: QuantWeight) -> Linear:
        layer = swap.install(model, target, weight, selectors[target.name])
        complete(settle)
        return layer

    def clean_up() -> None:
        for names, original in undo:
            swap.replace(model, names, original)
        finish(model, owns_config=False)
        integrations.register(model)

    try:
        for names, experts in plan.experts:
            swap.replace(model, names, experts)
        if calibration is None:
            for target in track(plan.targets, "Quantizing"):
                install(target, rtn.quantize(target.matrix(), target.spec.scheme))
        elif plan.targets:
            from ..calibration import calibrate

            calibrate(model, plan.targets, calibration, install, tokenizer=tokenizer)
        for target in track(adopted, "Adopting"):
            install(target, adopt.read(target.module, target.name))
        for target in moves:
            cast(Linear, target.module)._reselect(selectors[target.name])
        for target in float_heads:
            dequantize_layer(cast(Linear, target.module), is_trainable(model))
            swap.keep_float(target.module, "head=None")
    finally:
        complete(clean_up)
    for module, reason in plan.floats:
        swap.keep_float(module, reason)
    return model


def _respect_earlier_choices(
    model: nn.Module, plan: Plan, scheme: bool, head: bool, adopting: bool
) -> None:
    """What an earlier call, a checkpoint or another library left float stays so, unless asked."""
    marked = (name for name, module in model.named_modules() if swap.float_reason(module))
    settled = ("",) if adopting else tuple(f"{name}." for name in marked)

    def wanted(name: str, asked: bool) -> bool:
        return asked or not f"{name}.".startswith(settled)

    kept = [t for t in plan.targets if wanted(t.name, head if t.is_head else scheme)]
    experts = [entry for entry in plan.experts if wanted(entry[0][0], scheme)]
    if adopting:
        left = {t.module for t in plan.targets} - {t.module for t in kept}
        left |= {model.get_submodule(entry[0][0]) for entry in plan.experts if entry not in experts}
        plan.floats += [(module, "it is float in the model that was adopted") for module in left]
    plan.targets, plan.experts = kept, experts


def _becomes_float(target: Target, head: object) -> bool:
    if head is not None or not target.is_head or target.name.endswith(".shard"):
        return False
    if isinstance(target.module.kernel, Offloaded):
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


def _warn_if_idle(
    done: list[Target], plan: Plan, asked: dict[bool, SchemeRequest], calibrated: bool
) -> None:
    """Say so if the call will not do what it seems to ask. ``asked`` is by ``is_head``."""

    def differs(target: Target) -> bool:
        wanted, spec = asked[target.is_head], target.spec
        if (
            isinstance(wanted, str | Scheme)
            and Scheme.parse(wanted, spec.in_features) != spec.scheme
        ):
            return True
        return calibrated and not target.is_head

    kept = [target.spec for target in done if differs(target)]
    if not done and not plan.targets:
        message = "No layer was quantized. qbackends.report(model) says why each stayed float."
    elif kept:
        schemes = ", ".join(sorted({str(spec.scheme) for spec in kept}))
        message = (
            f"Layers that are already quantized stay as they are ({schemes}), since rounding twice "
            "would add error. To quantize them differently, start again from the float model."
        )
    else:
        return
    warnings.warn(message, QuantWarning, stacklevel=3)
