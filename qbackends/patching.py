"""``apply``: quantize a model in place."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from . import planning, surgery
from .errors import QuantWarning, UsageError
from .methods import rtn
from .nn.linear import Linear
from .planning import Plan, SchemeRequest, Target
from .progress import track
from .scheme import Scheme
from .selection import BackendRequest, Selector, layer_name
from .weight import QuantWeight

M = TypeVar("M", bound=nn.Module)


class _Default(str):
    """A default argument that can be told from the same text, passed on purpose."""


_HEAD = _Default("int8")


def apply(
    model: M,
    scheme: SchemeRequest = None,
    *,
    backend: BackendRequest = None,
    calibration: Any = None,
    skip: str | Iterable[str] = (),
    head: Scheme | str | None = _HEAD,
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
        tokenizer: turns calibration text into tokens.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(
            f"apply takes a torch.nn.Module, not a {type(model).__name__}. "
            "To open a checkpoint, use qbackends.load."
        )
    selector = Selector.of(backend)
    plan = planning.plan(model, scheme, skip, head)
    _respect_earlier_choices(model, plan, scheme is not None, head is not _HEAD)
    for target in plan.targets:
        rtn.check_float(target.matrix(), f"The weight of {layer_name(target.name)}")
    selectors = choose_backends(plan.targets, selector)
    moves = [] if backend is None else _moves(model, selector)
    _warn_if_idle(model, plan, scheme)

    # Until the first layer is quantized, the experts' stand-ins can be taken back.
    undo = [(names, model.get_submodule(names[0])) for names, _ in plan.experts]

    def install(target: Target, weight: QuantWeight) -> Linear:
        layer = surgery.install(model, target, weight, selectors[target.name])
        undo.clear()
        while plan.floats:
            surgery.keep_float(*plan.floats.pop())
        return layer

    try:
        for names, experts in plan.experts:
            surgery.replace(model, names, experts)
        if calibration is None:
            for target in track(plan.targets, "Quantizing"):
                install(target, rtn.quantize(target.matrix(), target.spec.scheme))
        elif plan.targets:
            from .calibration import calibrate

            calibrate(model, plan.targets, calibration, install, tokenizer=tokenizer)
    finally:
        for names, original in undo:
            surgery.replace(model, names, original)
        _mark(model)
    for module, reason in plan.floats:
        surgery.keep_float(module, reason)
    for layer, chosen in moves:
        layer._reselect(chosen)
    return model


def choose_backends(targets: Iterable[Target], selector: Selector) -> dict[str, Selector]:
    """Run the trials for every target, or raise. Gives the selector for each, by name."""
    selectors = {}
    for target in track(targets, "Trying backends"):
        chosen = selector.for_head(target.spec) if target.is_head else selector
        chosen.choose(target.spec, target.name)
        selectors[target.name] = chosen
    return selectors


def _respect_earlier_choices(model: nn.Module, plan: Plan, scheme: bool, head: bool) -> None:
    """What an earlier call or a checkpoint left float stays so, unless this call names a scheme."""
    settled = [
        f"{name}."
        for name, module in model.named_modules()
        if surgery.float_reason(module) is not None
    ]

    def is_settled(name: str) -> bool:
        return f"{name}.".startswith(tuple(settled))

    plan.targets = [
        target
        for target in plan.targets
        if (head if target.is_head else scheme) or not is_settled(target.name)
    ]
    plan.experts = [entry for entry in plan.experts if scheme or not is_settled(entry[0][0])]


def _moves(model: nn.Module, selector: Selector) -> list[tuple[Linear, Selector]]:
    """The layers that are already quantized, each with the selector that will now serve it."""
    modules = planning.places(model)
    heads = planning.heads(modules)
    layers = [
        Target(names, module, module.spec, module in heads or module._tied)
        for module, names in modules.items()
        if isinstance(module, Linear)
    ]
    selectors = choose_backends(layers, selector)
    return [(layer.module, selectors[layer.name]) for layer in layers]  # type: ignore[misc]


def _warn_if_idle(model: nn.Module, plan: Plan, scheme: SchemeRequest) -> None:
    modules = planning.places(model)
    heads = planning.heads(modules)
    layers = [module for module in modules if isinstance(module, Linear)]
    if not layers and not plan.targets:
        message = "No layer was quantized. qbackends.report(model) says why each stayed float."
    elif isinstance(scheme, str | Scheme) and (
        others := {
            str(layer.scheme)
            for layer in layers
            if not (layer in heads or layer._tied)
            and layer.scheme != Scheme.parse(scheme, layer.in_features)
        }
    ):
        message = (
            f"Layers that are already quantized stay in {', '.join(sorted(others))}, since rounding "
            f"twice would add error. To get {scheme}, start again from the float model."
        )
    else:
        return
    warnings.warn(message, QuantWarning, stacklevel=3)


def _mark(model: nn.Module) -> None:
    """Tell transformers, so that ``save_pretrained`` never passes these weights off as float."""
