"""Decide which layers of a model get which scheme, and why each of the others stays float."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from ..errors import UsageError, warn
from ..integrations import sentence_transformers
from ..integrations.accelerate import offloading_hook
from ..integrations.pytorch import is_dtensor
from ..interface import LayerSpec
from ..methods import calls, rtn
from ..methods.base import Method, Statistics
from ..nn import float_layers, sharded, slicing
from ..nn.embedding import Embedding
from ..nn.experts import Experts, is_experts
from ..nn.linear import Linear
from ..scheme import Scheme
from ..selection import layer_name
from ..weight import QuantWeight
from . import request
from .request import DEFAULT_HEAD, FLOAT, Default, Rules, SchemeRequest, matches

FLOAT_REASON = "_qbackends_float_reason"
"""The attribute of a module that says why it was left float."""
REMARK = "_qbackends_remark"
"""The attribute of a quantized layer that ``report`` adds to its row."""
NEW = "it is new: the checkpoint lacks it"
_ROUTER = "it routes tokens to experts, where a small error picks another expert"
_ADAPTER = "it belongs to an adapter, which stays trainable"
_DENSE = "sentence-transformers opens this layer only in float"
_MAX_NORM = "it has a max_norm"
_PLACED = "its experts are offloaded or sharded; quantize the model before placing it"
_DEFAULT_SKIPS = {
    "router": _ROUTER,
    "shared_expert_gate": _ROUTER,
    "lora_[AB]": _ADAPTER,
    "modules_to_save": _ADAPTER,
}


@dataclass
class Target:
    """A layer to replace with a quantized one. Afterwards, ``module`` is the new layer."""

    names: list[str]
    """Every place where the module stands in the model."""
    module: nn.Module
    spec: LayerSpec
    is_head: bool = False
    tied: list[list[str]] = field(default_factory=list)
    """The places of each embedding that shares this layer's weight."""
    sharers: list[str] = field(default_factory=list)
    """The names of the linear layers that have this same weight, its own among them."""
    weight: QuantWeight | None = None
    """The quantized weight, if it has been made and not yet installed."""
    costs: Tensor | None = None
    """Under a size, the cost [in] of a squared error in each column."""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def layer(self) -> Linear:
        """``module``, for a target that is already one of our layers."""
        assert isinstance(self.module, Linear)
        return self.module

    def matrix(self) -> Tensor:
        """The float weight as [out, in]. It raises if there is a value that no scale can fit."""
        matrix = float_layers.matrix(self.module)
        rtn.check_float(matrix, f"The weight of {layer_name(self.name)}")
        return matrix

    def check(self, method: Method) -> None:
        """Raise now if ``method`` could not quantize this layer."""
        calls.check(method, self.spec.scheme, layer_name(self.name))
        self.matrix()

    def quantize(
        self, method: Method, matrix: Tensor, statistics: Statistics | None = None
    ) -> QuantWeight:
        """Run ``method`` on this layer's matrix, or on some of its rows."""
        if statistics is None and self.costs is not None:
            statistics = Statistics(self.costs.to(matrix.device))
        return calls.quantize(method, matrix, self.spec.scheme, statistics, layer_name(self.name))

    def take_weight(self, method: Method) -> QuantWeight:
        """Hand over ``weight``, or make one by ``method`` if there is none."""
        weight, self.weight = self.weight, None
        return weight or self.quantize(method, float_layers.matrix(self.module))

    def shard(self) -> tuple[Tensor, Tensor] | None:
        """Under tensor parallelism, the rows and columns that this rank holds."""
        weight = self.module._parameters.get("weight")
        return sharded.local_indices(weight) if is_dtensor(weight) else None

    def local_spec(self) -> LayerSpec:
        """The spec of what this process will run: the layer's, or that of its shard."""
        if (shard := self.shard()) is None:
            return self.spec
        rows, columns = shard
        scheme = slicing.local_scheme(self.spec.scheme, self.spec.in_features, columns, self.name)
        return replace(self.spec, scheme=scheme, in_features=len(columns), out_features=len(rows))


@dataclass
class Plan:
    """The changes to make to ``model``. Making or editing a plan does not change the model."""

    model: nn.Module
    targets: list[Target] = field(default_factory=list)
    tables: list[Target] = field(default_factory=list)
    """Embeddings that no head shares. They have no inputs to calibrate on, so they are rounded."""
    floats: dict[str, str] = field(default_factory=dict)
    """The reason for each module that stays float, by name."""
    experts: list[tuple[list[str], Experts]] = field(default_factory=list)
    """Each module of 3-D experts, by its names, and the stand-in that splits it into layers."""
    moves: list[Target] = field(default_factory=list)
    """Quantized layers whose backend is to be chosen again."""
    float_heads: list[Target] = field(default_factory=list)
    """Quantized heads that are to be dequantized."""

    def expert_layers(self) -> set[nn.Module]:
        return {module for _, stand_in in self.experts for module in stand_in.modules()}

    def leave_float(self, why: Callable[[Target], str | None]) -> None:
        """Drop each target for which ``why`` gives a reason. Experts with no target stay whole."""
        reasons = {target.name: reason for target in self.targets if (reason := why(target))}
        self.floats |= reasons
        self.targets = [target for target in self.targets if target.name not in reasons]
        quantized = {target.module for target in self.targets}
        for names, experts in list(self.experts):
            if quantized.isdisjoint(experts.modules()):
                layers = (name for name, _ in experts.named_modules(prefix=names[0]))
                causes = [self.floats.pop(name) for name in layers if name in self.floats]
                self.floats[names[0]] = causes[0]
                self.experts.remove((names, experts))

    def keep_earlier_floats(self, scheme: object, head: object, reason: str | None = None) -> None:
        """Leave float what was left float before, unless ``scheme`` or ``head`` is given for it.

        An earlier call has noted its reasons on the modules. A checkpoint or another library has
        not, so ``reason``, if given, counts for every layer.
        """
        noted = {name: float_reason(module) for name, module in self.model.named_modules()}

        def earlier(target: Target) -> str | None:
            if (head is not DEFAULT_HEAD) if target.is_head else (scheme is not None):
                return None
            parts = target.name.split(".")
            owners = (".".join(parts[:end]) for end in range(len(parts), 0, -1))
            return next(filter(None, map(noted.get, owners)), reason)

        self.leave_float(earlier)


def note_float(module: nn.Module, reason: str | None) -> None:
    """Note why ``module`` stays float, for the report and for a later ``apply``. None forgets."""
    if reason is None:
        vars(module).pop(FLOAT_REASON, None)
    else:
        vars(module)[FLOAT_REASON] = reason


def float_reason(module: nn.Module) -> str | None:
    """The reason that ``note_float`` noted, if any."""
    return vars(module).get(FLOAT_REASON)


def module_names(model: nn.Module) -> dict[nn.Module, list[str]]:
    """Each module, with every name that leads to it."""
    found: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        found.setdefault(module, []).append(name)
    return found


def make_plan(
    model: nn.Module,
    scheme: SchemeRequest = None,
    skip: str | Iterable[str] | None = (),
    head: Scheme | str | None = DEFAULT_HEAD,
    embedding: Scheme | str | None = None,
) -> Plan:
    """Read ``apply``'s arguments against ``model``, whose weights may be on the meta device."""
    scheme = "int8" if scheme is None else scheme
    request.check(scheme, head, embedding)
    patterns = patterns_of(skip)
    modules, stand_ins = _with_experts_split(model)
    for pattern in patterns:
        if not any(matches(pattern, name) for names in modules.values() for name in names):
            warn(
                f"skip={pattern!r} matches no module. Patterns match whole dotted parts of a name, "
                "as in 'q_proj', 'layers.0' or '*_proj'.",
                stacklevel=3,
            )
    skips = {**_DEFAULT_SKIPS, **{pattern: f"skip={pattern!r}" for pattern in patterns}}
    kept_float = dict.fromkeys(_routers(modules), _ROUTER)
    kept_float |= dict.fromkeys(sentence_transformers.own_layers(modules), _DENSE)
    rules = Rules(scheme if isinstance(scheme, Mapping) else {})
    rules.warn_of_unused(name for names in modules.values() for name in names)

    def asked(names: list[str], module: nn.Module) -> tuple[Scheme | str | None, str]:
        """A layer's scheme, and the reason to give if that is None."""
        if not isinstance(scheme, Mapping):
            found = scheme(names[0], module) if callable(scheme) else scheme
            return found, "the scheme function gave None"
        if (key := rules.find(names)) is None:
            return None, "no key of the scheme matches it"
        return rules.schemes[key], f"the scheme's key {key!r} leaves it float"

    def named(places: Iterable[list[str]], given: Scheme | str | None, why: str) -> tuple[Any, str]:
        """The same for a head or a table, which only a key that names it takes from ``given``."""
        for names in places:
            if (key := rules.find(names, by_name=True)) is not None:
                return rules.schemes[key], f"the scheme's key {key!r} leaves it float"
        return None if given == FLOAT else given, why

    def skipped(module: nn.Module) -> str | None:
        if module in kept_float:
            return kept_float[module]
        names = modules[module]
        return next((why for p, why in skips.items() if any(matches(p, n) for n in names)), None)

    plan = Plan(model, experts=stand_ins)
    output_layers, tables = find_heads(modules), _embeddings(modules)
    by_weight: dict[tuple[int, bool], list[str]] = {}
    for module, names in modules.items():
        if is_experts(module) and _is_offloaded_or_sharded(module):
            plan.floats[names[0]] = _PLACED
        if not float_layers.is_linear(module) or isinstance(module, Linear | sharded.Sharded):
            continue
        if reason := skipped(module) or float_layers.obstacle(module):
            plan.floats[names[0]] = reason
            continue
        embeddings = tables.get(id(module.weight), [])
        is_head = module in output_layers or bool(embeddings)
        if is_head and isinstance(head, Default):
            wanted, why = named([names, *(modules[t] for t in embeddings)], head, "head=None")
        else:
            wanted, why = (head, "head=None") if is_head else asked(names, module)
        if wanted is None:
            plan.floats[names[0]] = why
            continue
        target = Target(names, module, _spec(module, wanted, names[0]), is_head)
        for table in list(embeddings):
            kept, why = named([modules[table]], wanted, _MAX_NORM)
            if reason := skipped(table) or (why if table.max_norm or kept is None else None):
                plan.floats[modules[table][0]] = reason
            else:
                target.tied.append(modules[table])
                embeddings.remove(table)  # a second layer with this weight must not take it
        key = id(module.weight), float_layers.is_conv1d(module)
        target.sharers = by_weight.setdefault(key, [])
        target.sharers.append(target.name)
        plan.targets.append(target)
    if (
        not (embedding in (None, FLOAT) or isinstance(embedding, Default))
        and head is None
        and any(id(m._parameters.get("weight")) in tables for m in output_layers)
    ):
        warn("embedding= leaves a table that is tied to the head as it is. Use head= for that.")
    for sharing in own_tables(modules) if embedding is not None or rules.schemes else ():
        first, places = sharing[0], [modules[table] for table in sharing]
        wanted = None if embedding == FLOAT else embedding
        if embedding is None or isinstance(embedding, Default):
            wanted, _ = named(places, embedding, "")
        if wanted is None:
            continue
        if reason := next(filter(None, map(_table_obstacle, sharing)), None) or skipped(first):
            plan.floats[places[0][0]] = reason
        else:
            spec = _spec(first, wanted, places[0][0])
            plan.tables.append(Target(places[0], first, spec, is_head=True, tied=places))
    plan.leave_float(lambda target: None)  # experts that were all skipped are not split
    return plan


def schemes_of(model: nn.Module) -> dict[str, str | None]:
    """The scheme of each linear layer and untied table, as a mapping that ``scheme=`` takes."""
    modules, found = module_names(model), dict[str, str | None]()
    seen: set[nn.Module] = set(modules)
    tokens = {table for sharing in own_tables(modules) for table in sharing}
    for module, names in modules.items():
        if float_layers.is_linear(module):
            found[names[0]] = str(module.scheme) if isinstance(module, Linear) else None
        elif module in tokens:
            found[names[0]] = None
        elif isinstance(module, Embedding) and module.head not in seen:
            seen.add(module.head)
            found[names[0]] = str(module.head.scheme)
    # A name matches every longer one that contains it, so those must come first.
    return dict(sorted(found.items(), key=lambda item: -item[0].count(".")))


def _spec(module: nn.Module, scheme: Scheme | str, name: str) -> LayerSpec:
    try:
        return float_layers.spec(module, scheme)
    except UsageError as error:
        raise UsageError(f"For layer {name!r}: {error}") from None


def patterns_of(skip: str | Iterable[str] | None) -> list[str]:
    patterns = [] if skip is None else [skip] if isinstance(skip, str) else skip
    if isinstance(patterns, Iterable):
        patterns = list(patterns)
        if all(isinstance(pattern, str) for pattern in patterns):
            return patterns
    raise UsageError(f"skip={skip!r} is not a list of names. Pass strings such as 'lm_head'.")


def _with_experts_split(
    model: nn.Module,
) -> tuple[dict[nn.Module, list[str]], list[tuple[list[str], Experts]]]:
    """The model's modules and names as they would be with its experts split, and the stand-ins."""
    modules: dict[nn.Module, list[str]] = {}
    stand_ins = []
    for module, names in module_names(model).items():
        modules.setdefault(module, names)
        if is_experts(module) and not _is_offloaded_or_sharded(module):
            stand_ins.append((names, experts := Experts.split(module)))
            for child, inner in module_names(experts).items():
                if isinstance(child, nn.Linear):
                    modules[child] = [f"{outer}.{inner[0]}".lstrip(".") for outer in names]
    return modules, stand_ins


def _is_offloaded_or_sharded(experts: nn.Module) -> bool:
    return offloading_hook(experts) is not None or is_dtensor(experts.down_proj)


def _routers(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """The routers. A ``gate`` is one if it stands beside experts, and an ordinary layer if not."""
    for module in modules:
        gate = module._modules.get("gate")
        if gate is not None and any("expert" in name for name in module._modules):
            yield from gate.modules()


def find_heads(modules: dict[nn.Module, list[str]]) -> set[nn.Module]:
    """The output layers that the model names. A layer tied to an embedding is one as well."""
    found = {module for module, names in modules.items() if names[0].split(".")[-1] == "lm_head"}
    for module in modules:
        if hasattr(type(module), "get_output_embeddings"):
            with suppress(AttributeError, NotImplementedError):
                output = module.get_output_embeddings()  # type: ignore[operator]
                if isinstance(output, nn.Module):
                    found.add(getattr(output, "base_layer", output))
    return found


def own_tables(modules: Collection[nn.Module]) -> list[list[nn.Embedding]]:
    """The token embeddings whose weight no other kind of module has, grouped by that weight.

    In a model that does not say which ones are for tokens, it is every embedding.
    """
    named = set()
    for module in modules:
        if hasattr(type(module), "get_input_embeddings"):
            with suppress(AttributeError, NotImplementedError):
                named.add(module.get_input_embeddings())  # type: ignore[operator]
    others = (m for m in modules if not isinstance(m, nn.Embedding))
    shared = {id(parameter) for module in others for parameter in module._parameters.values()}
    return [
        tables
        for key, tables in _embeddings(modules).items()
        if key not in shared and (not named or not named.isdisjoint(tables))
    ]


def _table_obstacle(table: nn.Embedding) -> str | None:
    if offloading_hook(table) is not None or is_dtensor(table.weight):
        return "it is offloaded or sharded; quantize the model before placing it"
    return _MAX_NORM if table.max_norm else None


def _embeddings(modules: Iterable[nn.Module]) -> dict[int, list[nn.Embedding]]:
    """Float embeddings by the identity of their weight."""
    tables: dict[int, list[nn.Embedding]] = {}
    for module in modules:
        if isinstance(module, nn.Embedding) and "weight" in module._parameters:
            tables.setdefault(id(module.weight), []).append(module)
    return tables
