"""A size budget: the schemes that each layer may take, and the choice among them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from .. import registry as backends
from ..errors import UsageError
from ..formats import WritableFormat, registry
from ..formats.own import OwnFormat
from ..interface import declined
from ..methods import Method, calls
from ..methods.allocation import Option, allocate
from ..scheme import Scheme
from ..selection import Selector, layer_name
from ..weight import QuantWeight
from . import size as sizes
from .count import count_parameters
from .plan import Plan, Target, make_plan, patterns_of, schemes_of
from .request import FLOAT, Default, SchemeRequest
from .size import SavedSize, Size, bytes_text

_NOTE = "_qbackends_budget"
_UNSPENT = 1 / 500
"""This share of a budget is left over, which in a real model is room for the file's index."""


@dataclass(frozen=True)
class Menu:
    """Layers that must share a scheme, and their size together in each one that they may take."""

    targets: list[Target]
    sizes: dict[Scheme, int]

    def choose(self, scheme: Scheme) -> None:
        for target in self.targets:
            target.spec = replace(target.spec, scheme=scheme)


@dataclass(frozen=True)
class Budget:
    """A limit on the size of a model's weights in ``format``.

    ``head`` and ``embedding`` are ``apply``'s. A scheme that is given for one of them is kept.
    ``dtype`` is what the float tensors will be cast to before the save, if anything.
    """

    size: Size
    format: WritableFormat
    head: Scheme | str | None
    embedding: Scheme | str | None
    dtype: torch.dtype | None = None

    @classmethod
    def of(
        cls,
        size: int | float | str | None,
        save_as: str | None,
        scheme: SchemeRequest,
        head: Scheme | str | None,
        embedding: Scheme | str | None,
    ) -> Budget | None:
        """The budget that a call's arguments ask for, if any."""
        if size is None:
            if save_as is not None:
                raise UsageError("save_as= is the format that size= is counted in. Give a size.")
            return None
        if scheme is not None:
            raise UsageError(
                "A size chooses each layer's scheme, so give a size or a scheme, not both. "
                "To adjust the choice, save the plan, edit it, and pass it as the scheme."
            )
        format = registry.FALLBACK if save_as is None else registry.writable(save_as)
        if not format.budget_schemes(is_expert=False):
            raise UsageError(f"The format '{format.name}' has one size. Choose another format.")
        return cls(Size.parse(size), format, head, embedding)

    def plan(self, model: nn.Module, skip: str | Iterable[str] | None) -> Plan:
        """All that ``format`` can hold quantized, in schemes that stand in until ``spend``."""
        head, embedding, skip = self.head, self.embedding, patterns_of(skip)
        if isinstance(self.format, OwnFormat):
            embedding = embedding or Default("int8")
        elif embedding not in (None, FLOAT):
            raise UsageError(f"The format '{self.format.name}' keeps embeddings in float.")
        elif isinstance(head, Default):
            head = None
        if not isinstance(self.format, OwnFormat):
            skip += self.format.must_skip([t.name for t in make_plan(model, head=None).targets])
        plan = make_plan(model, None, skip, head, embedding)
        if self.embedding is not None and not plan.tables and any(t.tied for t in plan.targets):
            raise UsageError(
                "This model's embedding is tied to its head, and shares the head's scheme. "
                "Give that as the head (head=, or --head), not as the embedding."
            )
        if self.format is registry.ONE_FILE:  # it stores a layer of any other width in float
            plan.leave_float(
                lambda t: "GGUF has no type for its width" * bool(t.spec.in_features % 32)
            )
        return plan

    def menus(self, plan: Plan, method: Method, selector: Selector) -> tuple[list[Menu], int]:
        """The choices, and the bytes to spend on them. It gives each target its smallest, and
        raises if those do not fit."""
        if plan.float_heads:
            raise UsageError(
                "head=None would dequantize a head that an earlier call has quantized. To fit a "
                "size with a float head, start again from the float model."
            )
        saved = SavedSize(plan, self.format, self.dtype)
        experts = plan.expert_layers()
        tables = {table.name for table in plan.tables}
        alike: dict[object, list[Target]] = {}
        for target in saved.targets:
            name = target.sharers[0] if target.sharers else target.name
            key = self.format.alike(name, target.module in experts)
            alike.setdefault((name,) if target.is_head else key, []).append(target)
        menus = []
        for targets in alike.values():
            first = targets[0]
            given = self.embedding if first.name in tables else self.head
            if first.is_head and given not in (None, FLOAT) and not isinstance(given, Default):
                schemes = [first.spec.scheme]
            else:
                schemes = list(
                    map(Scheme.parse, self.format.budget_schemes(first.module in experts))
                )
            if first.name not in tables:  # if it makes none of them, the layer's own check says so
                schemes = [s for s in schemes if not calls.declined(method, s)] or schemes
            for target in {(t.spec, type(t.module)): t for t in targets}.values():
                schemes = _runnable(self._held(schemes, target), target, selector)
            menus.append(
                Menu(targets, {s: sum(saved.nbytes(t, s) for t in targets) for s in schemes})
            )
        limit, least = self.size.nbytes(saved.weights), sum(min(m.sizes.values()) for m in menus)
        if saved.fixed + least > limit:
            raise _too_small(limit, saved, least)
        for menu in menus:
            menu.choose(min(menu.sizes, key=menu.sizes.__getitem__))
        sizes.check_format(plan, self.format)
        return menus, max(least, limit - int(limit * _UNSPENT) - saved.fixed)

    def note(self, model: nn.Module) -> None:
        """Leave a note on the finished model, for ``noted``."""
        limit = self.size.nbytes(count_parameters(model))
        vars(model)[_NOTE] = self.format.name, limit, schemes_of(model)

    def _held(self, schemes: Sequence[Scheme], target: Target) -> list[Scheme]:
        causes = {
            scheme: scheme.unsupported(self.format.features)
            or self.format.layer_refusal(sizes.info(target, scheme))
            for scheme in schemes
        }
        if all(causes.values()):
            raise UsageError(
                f"The format '{self.format.name}' cannot hold {layer_name(target.name)}: "
                f"{causes[schemes[len(schemes) // 2]]}. Choose another format, or skip that layer."
            )
        return [scheme for scheme, cause in causes.items() if not cause]


def noted(model: nn.Module) -> tuple[WritableFormat, int] | None:
    """The format and the bytes that a model was fitted to, while its schemes are still those."""
    format, limit, schemes = vars(model).get(_NOTE, (None, 0, None))
    return (registry.writable(format), limit) if schemes and schemes == schemes_of(model) else None


def spend(menus: Sequence[Menu], room: int, losses: Mapping[str, Sequence[float]]) -> None:
    """Give each target its scheme. ``losses`` has, by layer, the loss for each on its menu."""
    options = [
        [
            Option(nbytes, sum(losses[target.name][index] for target in menu.targets))
            for index, nbytes in enumerate(menu.sizes.values())
        ]
        for menu in menus
    ]
    for menu, index in zip(menus, allocate(options, room), strict=True):
        menu.choose(list(menu.sizes)[index])


def as_counted(weight: QuantWeight, dtype: torch.dtype, format: WritableFormat) -> QuantWeight:
    """``weight`` with scales as narrow as a budget counts them, and as GGUF stores them.

    One group that is nearly zero, or huge, would otherwise put all of a layer's in float32.
    """
    usual = sizes.sample(weight.scheme, 1, weight.in_features, dtype).tensors()
    kinds = [torch.float16, *[torch.bfloat16] * (format is not registry.ONE_FILE)]
    for name in ("scales", "offsets"):
        values = getattr(weight, name)
        if values is not None and usual[name].itemsize == 2 and values.dtype not in kinds:
            halves = map(values.to, kinds)
            nearest = min(halves, key=lambda half: float((half.float() - values).abs().max()))
            weight = replace(weight, **{name: nearest})
    return weight


def _runnable(schemes: Sequence[Scheme], target: Target, selector: Selector) -> list[Scheme]:
    """The schemes that the named backends take, or on an accelerator a fast one, if any are."""
    if not selector.named and target.spec.device.type == "cpu":
        return list(schemes)
    able = selector.named or [b for b in backends.automatic() if b.name != "reference"]
    specs = (replace(target.spec, scheme=scheme) for scheme in schemes)
    taken = [spec.scheme for spec in specs if any(declined(b, spec) is None for b in able)]
    return taken or list(schemes)


def _too_small(limit: int, saved: SavedSize, least: int) -> UsageError:
    smallest = saved.fixed + least
    text = (
        f"This model does not fit in {limit:,} bytes. The smallest size that it can have in the "
        f"format '{saved.format.name}' is {smallest:,} bytes, or {bytes_text(smallest)}"
    )
    if 4 * saved.fixed > smallest:
        text += f", of which {bytes_text(saved.fixed)} is float or already quantized"
    return UsageError(f"{text}. Raise the size to that or, for good answers, well above it.")
