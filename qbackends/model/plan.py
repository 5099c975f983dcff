"""Decide which layers of a model get which scheme. Nothing here changes the model."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from torch import Tensor, nn

from ..errors import QuantWarning, UsageError
from ..interface import LayerSpec
from ..nn import float_layers, sharded
from ..nn.experts import Experts, is_experts
from ..nn.linear import Linear
from ..nn.offload import offloading_hook
from ..scheme import Scheme

SchemeRequest = Scheme | str | Callable[[str, nn.Module], Scheme | str | None] | None

_ROUTER = "it routes tokens to experts, where a small error picks another expert"
_ADAPTER = "it belongs to an adapter, which stays trainable"
_MAX_NORM = "it has a max_norm"
_DEFAULT_SKIPS = {
    "router": _ROUTER,
    "shared_expert_gate": _ROUTER,
    "lora_[AB]": _ADAPTER,
    "modules_to_save": _ADAPTER,
}


@dataclass
class Target:
    """A float layer to quantize. Once it is installed, ``module`` is the new layer."""

    names: list[str]
    """Every place where the module stands in the model."""
    module: nn.Module
    spec: LayerSpec
    is_head: bool = False
    tied: list[list[str]] = field(default_factory=list)
    """The places of each embedding that shares this layer's weight."""
    sharers: list[str] = field(default_factory=list)
    """The names of the linear layers that have this same weight, its own among them."""

    @property
    def name(self) -> str:
        return self.names[0]

    def matrix(self) -> Tensor:
        """The float weight as [out, in]."""
        return float_layers.matrix(self.module)

    def part(self) -> tuple[Tensor, Tensor] | None:
        """Under tensor parallelism, the rows and columns that this rank holds."""
        weight = self.module._parameters.get("weight")
        return sharded.local_indices(weight) if sharded.is_distributed(weight) else None

    def local_spec(self) -> LayerSpec:
        """The spec of what this process will run: the layer's, or that of its shard."""
        if (part := self.part()) is None:
            return self.spec
        rows, columns = part
        scheme = sharded.local_scheme(self.spec.scheme, self.spec.in_features, columns, self.name)
        return replace(self.spec, scheme=scheme, in_features=len(columns), out_features=len(rows))


@dataclass
class Plan:
    """What ``apply`` will do."""

    targets: list[Target] = field(default_factory=list)
    floats: list[tuple[nn.Module, str]] = field(default_factory=list)
    """The modules that stay float, each with the reason."""
    experts: list[tuple[list[str], Experts]] = field(default_factory=list)
    """Stand-ins for 3-D experts, to put in place before any target inside them."""


def matches(pattern: str, name: str) -> bool:
    """Whether the dotted parts of ``pattern``, as globs, match a run of whole parts of ``name``."""
    wanted, parts = pattern.split("."), name.split(".")
    return any(
        all(map(fnmatchcase, parts[start : start + len(wanted)], wanted))
        for start in range(len(parts) - len(wanted) + 1)
    )


def module_names(model: nn.Module, prefix: str = "") -> dict[nn.Module, list[str]]:
    """Each module, with every name that leads to it."""
    found: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(prefix=prefix, remove_duplicate=False):
        found.setdefault(module, []).append(name)
    return found


def make_plan(
    model: nn.Module,
    scheme: SchemeRequest = None,
    skip: str | Iterable[str] | None = (),
    head: Scheme | str | None = "int8",
) -> Plan:
    """Read ``apply``'s arguments against ``model``, whose weights may be on the meta device."""
    choose = _chooser(scheme)
    if head is not None:
        Scheme.parse(head)
    patterns = _patterns(skip)
    modules, stand_ins = _with_experts_split(model)
    for pattern in patterns:
        if not any(matches(pattern, name) for names in modules.values() for name in names):
            warnings.warn(
                f"skip={pattern!r} matches no module. Patterns match whole dotted parts of a name, "
                "as in 'q_proj', 'layers.0' or '*_proj'.",
                QuantWarning,
                stacklevel=3,
            )
    skips = {**_DEFAULT_SKIPS, **{pattern: f"skip={pattern!r}" for pattern in patterns}}
    routers = set(_gates(modules))

    def skipped(module: nn.Module) -> str | None:
        if module in routers:
            return _ROUTER
        names = modules[module]
        return next((why for p, why in skips.items() if any(matches(p, n) for n in names)), None)

    result, output_layers, tables = Plan(), find_heads(modules), _embeddings(modules)
    by_weight: dict[tuple[int, bool], list[str]] = {}
    reason: str | None
    for module, names in modules.items():
        if is_experts(module) and _is_spread(module):
            reason = "its experts are offloaded or sharded; quantize the model before placing it"
            result.floats.append((module, reason))
        if not float_layers.is_linear(module) or isinstance(module, Linear | sharded.Sharded):
            continue
        if reason := skipped(module) or float_layers.obstacle(module):
            result.floats.append((module, reason))
            continue
        sharers = tables.get(id(module.weight), [])
        is_head = module in output_layers or bool(sharers)
        wanted = head if is_head else choose(names[0], module)
        if wanted is None:
            reason = "head=None" if is_head else "the scheme function gave None"
            result.floats.append((module, reason))
            continue
        target = Target(names, module, _spec(module, wanted, names[0]), is_head)
        for embedding in sharers:
            if reason := skipped(embedding) or (_MAX_NORM if embedding.max_norm else None):
                result.floats.append((embedding, reason))
            else:
                target.tied.append(modules[embedding])
        sharers[:] = [embedding for embedding in sharers if modules[embedding] not in target.tied]
        target.sharers = by_weight.setdefault(
            (id(module.weight), float_layers.is_conv1d(module)), []
        )
        target.sharers.append(target.name)
        result.targets.append(target)

    quantized = {target.module for target in result.targets}
    reasons = dict(result.floats)
    for original, experts in stand_ins.items():
        if any(child in quantized for child in experts.modules()):
            result.experts.append((modules[original], experts))
        else:
            why = next(reasons[child] for child in experts.modules() if child in reasons)
            result.floats.append((original, why))
    return result


def parse_head(word: str) -> Scheme | None:
    """A command's ``--head``: a scheme, or "float"."""
    if word.strip().lower() == "float":
        return None
    try:
        return Scheme.parse(word)
    except UsageError as error:
        raise UsageError(f"{error} For a float head, pass --head float.") from None


def _chooser(scheme: SchemeRequest) -> Callable[[str, nn.Module], Scheme | str | None]:
    if callable(scheme):
        try:
            inspect.signature(scheme).bind("name", None)
        except TypeError:
            raise UsageError(
                "A scheme function takes a layer's name and the layer, as in "
                "`lambda name, layer: 'int4' if 'mlp' in name else 'int8'`."
            ) from None
        except ValueError:  # a built-in with no signature
            pass
        return scheme
    fixed = "int8" if scheme is None else scheme
    Scheme.parse(fixed)
    return lambda name, module: fixed


def _spec(module: nn.Module, scheme: Scheme | str, name: str) -> LayerSpec:
    try:
        return float_layers.spec(module, scheme)
    except UsageError as error:
        raise UsageError(f"For layer {name!r}: {error}") from None


def _patterns(skip: str | Iterable[str] | None) -> list[str]:
    patterns = [] if skip is None else [skip] if isinstance(skip, str) else skip
    if isinstance(patterns, Iterable):
        patterns = list(patterns)
        if all(isinstance(pattern, str) for pattern in patterns):
            return patterns
    raise UsageError(f"skip={skip!r} is not a list of names. Pass strings such as 'lm_head'.")


def _with_experts_split(
    model: nn.Module,
) -> tuple[dict[nn.Module, list[str]], dict[nn.Module, Experts]]:
    """The model's modules and names, with those that its experts would have once split."""
    modules: dict[nn.Module, list[str]] = {}
    stand_ins: dict[nn.Module, Experts] = {}
    for module, names in module_names(model).items():
        modules.setdefault(module, names)
        if is_experts(module) and not _is_spread(module):
            stand_ins[module] = Experts.split(module)
            for child, inner in module_names(stand_ins[module]).items():
                if isinstance(child, nn.Linear):
                    modules[child] = [f"{outer}.{inner[0]}".lstrip(".") for outer in names]
    return modules, stand_ins


def _is_spread(experts: nn.Module) -> bool:
    return offloading_hook(experts) is not None or sharded.is_distributed(experts.down_proj)


def _gates(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """A ``gate`` beside experts is their router. Elsewhere it is an ordinary layer."""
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


def _embeddings(modules: Iterable[nn.Module]) -> dict[int, list[nn.Embedding]]:
    """Float embeddings by the identity of their weight."""
    tables: dict[int, list[nn.Embedding]] = {}
    for module in modules:
        if isinstance(module, nn.Embedding) and "weight" in module._parameters:
            tables.setdefault(id(module.weight), []).append(module)
    return tables
