"""The one loop that quantizes a model, behind ``apply``, ``load`` and ``from_pretrained``.

Each caller makes a plan, whose targets know where their values are: in the model, in a checkpoint's
files, or already quantized. The loop checks the plan, and then replaces one layer at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from .. import integrations
from ..decode.attach import attach
from ..errors import UsageError
from ..formats.own import OwnFormat
from ..integrations import distributed
from ..methods import calls
from ..methods.base import Method
from ..nn.linear import Linear
from ..process import complete
from ..progress import track
from ..selection import Selector
from ..weight import QuantWeight
from . import swap
from .budget import Budget, as_counted, spend
from .dequantize import dequantize_layer, is_trainable
from .mark import mark
from .plan import Plan, Target, find_heads, module_names, note_float


def quantize(
    plan: Plan,
    method: Method,
    selector: Selector,
    data: Any = None,
    options: Mapping[str, Any] | None = None,
    *,
    read_floats: Callable[[Collection[nn.Module]], None] = lambda but: None,
    owns_config: bool = True,
    budget: Budget | None = None,
) -> None:
    """Carry out ``plan`` on its model, in place.

    Every check, trial and calibration comes before the first layer is replaced, so a refusal
    changes nothing. After an interruption the model is usable, and a new plan covers what is left.

    Args:
        data: the calibration data, for a method that needs it. ``options`` go to ``calibrate``.
        read_floats: for a skeleton, reads every tensor but the weights of the given modules. It is
            called as late as possible, so that those tensors do not add to the peak of memory.
        owns_config: False if the user made the model's config, which other models may then share.
        budget: chooses the scheme of each target, in place of the one that it has.
    """
    model, pending = plan.model, [target for target in plan.targets if target.weight is None]
    is_sharded = any(target.shard() is not None for target in plan.targets)
    if is_sharded and (method.needs_data or budget):
        raise UsageError(
            "A tensor-parallel model cannot be calibrated or given a size. Quantize and save the "
            "whole model first, then shard it as you load it."
        )
    if budget is not None:
        with _experts_split(plan):
            read_floats({target.module for target in pending})
            data = _spend(budget, plan, method, selector, data, options or {})
    for target in pending:
        target.check(method)
    rounding = calls.find(calls.ROUNDING)  # no input reaches a table, so it is always rounded
    for target in plan.tables:
        target.check(rounding)
    with distributed.together(is_sharded):
        selectors = _choose_backends([*plan.targets, *plan.tables, *plan.moves], selector)

    # The split of the experts can be undone until the first layer is replaced.
    unsplit = [(names, model.get_submodule(names[0])) for names, _ in plan.experts]

    def commit() -> None:
        unsplit.clear()
        for name, reason in plan.floats.items():
            note_float(model.get_submodule(name), reason)
        plan.floats.clear()

    def clean_up() -> None:
        for names, original in unsplit:
            swap.replace(model, names, original)
        finish(model, owns_config)

    def take(target: Target, method: Method) -> QuantWeight:
        weight = target.take_weight(method)
        if budget is None or target.costs is None:
            return weight
        return as_counted(weight, target.spec.dtype, budget.format)

    try:
        for names, experts in plan.experts:
            swap.replace(model, names, experts)
        if method.needs_data and pending:
            from ..calibration import run

            read_floats({target.module for target in pending})
            weights = run.calibrate(model, pending, method, data, **(options or {}))
            for target in pending:
                target.weight = weights.pop(target.name)
        for target in track(plan.targets, "Quantizing"):
            swap.install(model, target, take(target, method), selectors[target.name])
            complete(commit)
        for target in plan.tables:
            swap.install_table(model, target, take(target, rounding), selectors[target.name])
        for target in plan.moves:
            target.layer._reselect(selectors[target.name])
        for target in plan.float_heads:
            dequantize_layer(target.layer, is_trainable(model))
            note_float(target.module, "head=None")
        complete(commit)
        read_floats(())
        if budget is not None:
            budget.note(model)
    finally:
        complete(clean_up)


@contextmanager
def _experts_split(plan: Plan) -> Iterator[None]:
    with ExitStack() as undo:
        for names, experts in plan.experts:
            undo.callback(swap.replace, plan.model, names, plan.model.get_submodule(names[0]))
            swap.replace(plan.model, names, experts)
        yield


def _spend(
    budget: Budget,
    plan: Plan,
    method: Method,
    selector: Selector,
    data: Any,
    options: Mapping[str, Any],
) -> Any:
    """Give each target its scheme and its columns' costs. Returns the data, which is read once."""
    menus, room = budget.menus(plan, method, selector)
    schemes = {target.name: list(menu.sizes) for menu in menus for target in menu.targets}
    if not (targets := [t for t in (*plan.targets, *plan.tables) if t.name in schemes]):
        return data
    for target in targets:
        target.check(calls.find(calls.ROUNDING))
    from ..calibration import pricing, run  # slow to import, and most calls have no use for them

    data = run.read(plan.model, [t for t in plan.targets if t.name in schemes], data, **options)
    # Other tools' formats are for GPUs, whose kernels do not round their inputs.
    on_cpu = isinstance(budget.format, OwnFormat) and targets[0].spec.device.type == "cpu"
    prices = pricing.price(plan.model, targets, schemes, data, method.needs_data, on_cpu)
    spend(menus, room, {name: price.losses.tolist() for name, price in prices.items()})
    for target in targets:
        target.costs = prices[target.name].costs
    return data


def finish(model: nn.Module, owns_config: bool = True) -> None:
    """Attach a decoder, and tell transformers that ``model`` is quantized. It is safe to repeat."""
    for head in find_heads(module_names(model)):
        if isinstance(head, Linear):
            head._is_head = True
    attach(model)
    mark(model, owns_config)
    integrations.register(model)


def _choose_backends(targets: Iterable[Target], selector: Selector) -> dict[str, Selector]:
    """Run the trials for every target, or raise. Returns the selector for each, by name."""
    selectors = {}
    for target in track(targets, "Trying backends"):
        spec = target.local_spec()
        chosen = selector.for_head(spec) if target.is_head else selector
        chosen.choose(spec, target.name)
        selectors[target.name] = chosen
    return selectors
