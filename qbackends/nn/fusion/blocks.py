"""The ``forward`` of a fused decoder block, which makes one token without calling its children.

A plan comes from a trace of the block's own code, and holds for one kind of call and for as long as
all that the code read stays the same. It keeps nothing of any call. It does hold the block's
modules, so one that is replaced is freed when the block next decodes.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled, nn

from ...integrations.pytorch import is_plain
from . import steps
from .decoding import Attend
from .matching import Matcher
from .rebinding import Function
from .steps import fused_as
from .tracing import Term, Trace
from .watching import Untraceable, Watch, require

PLANS = "_qbackends_plans"
_MOST_PLANS = 64  # each batch size has its own


class _Plan(NamedTuple):
    attend: Attend
    feed: Callable[[Tensor], Tensor]
    in_tuple: bool


def is_candidate(module: nn.Module) -> bool:
    """Whether it has just the children of a block: two norms, attention and one more."""
    kinds = [type(fused_as(child)) for child in module.children()]
    return (len(kinds), kinds.count(steps.Norm), kinds.count(steps.Attention)) == (4, 2, 1)


def forward_for(original: Any) -> Function:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args and is_plain(x := args[0]) and not is_grad_enabled():
            shape = x.shape
            if len(shape) == 3 and shape[0] and shape[1] == 1:
                inputs: dict[Any, Any] = dict(enumerate(args), **kwargs)
                if (plan := _plan(self, x, inputs)) is not None:
                    y = plan.feed(plan.attend(x, inputs))
                    return (y,) if plan.in_tuple else y
        return original.forward(self, *args, **kwargs)

    return forward


def _plan(block: nn.Module, x: Tensor, inputs: dict[Any, Any]) -> _Plan | None:
    flags = [value if value is None or type(value) is bool else ... for value in inputs.values()]
    kind = (id(block), x.shape, x.dtype, *inputs, *flags)
    plans: dict[Any, tuple[Watch, _Plan | None]] = block.__dict__.get(PLANS, {})
    watch, plan = plans.get(kind, (None, None))
    if watch is None or not watch.holds():
        watch = Watch()
        # A strong reference would be a cycle, and a deleted model would keep its memory for long.
        plan = _make(weakref.proxy(block), watch, x, dict(zip(inputs, flags, strict=True)))
        kept = [(key, entry) for key, entry in plans.items() if entry[0].holds()]
        block.__dict__[PLANS] = dict([*kept[1 - _MOST_PLANS :], (kind, (watch, plan))])
    return plan


def _make(block: Any, watch: Watch, x: Tensor, flags: dict[Any, Any]) -> _Plan | None:
    children = [child for child in watch.read(block, "_modules").values() if child is not None]
    attention = [child for child in children if isinstance(fused_as(child), steps.Attention)]
    others = [child for child in children if fused_as(child) is None]
    for opened in (attention + others, attention):
        try:
            # Attention functions may or may not give their weights, and neither may matter.
            _traced(block, watch, opened, x, flags, weights=True)
            return _traced(block, watch, opened, x, flags, weights=False)
        except (Untraceable, Exception):  # the block's own code will raise any real error
            continue
    return None


def _traced(
    block: Any,
    watch: Watch,
    opened: list[nn.Module],
    x: Tensor,
    flags: dict[Any, Any],
    weights: bool,
) -> _Plan:
    trace = Trace(watch, opened)
    trace.attention_weights = Term(trace, "input", None) if weights else None
    inputs = {key: Term(trace, "input", key) if v is ... else v for key, v in flags.items()}
    inputs[0].shape = x.shape
    args = tuple(inputs.pop(key) for key in flags if type(key) is int)
    try:
        result = trace.run(watch.read(block._origin[1], "forward"), block, args, inputs)
        (y,) = result if (in_tuple := type(result) is tuple) else (result,)
        require(trace.explains(y))
    finally:
        vars(trace).clear()  # it and its terms are a cycle, which would keep the layers alive
    return _Plan(*Matcher(watch, x).block(y), in_tuple)
