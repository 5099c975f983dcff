"""Find the stored tensors that make each of a model's tensors.

Many families store their tensors under other names than the model uses, or stack and join them
as they load. Such a conversion cannot run on packed codes. So it runs on a narrow matrix of row
ids in place of each weight, and the ids in its result say where each stored row belongs.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..integrations.conversions import convert, find_converter, rename, transforms_of
from ..nn import float_layers
from ..nn.experts import arrangement, is_experts

Parts = dict[str, list[Tensor]]
Convert = Callable[[Parts], dict[str, Tensor]]

# With fewer columns, a conversion that interleaved them would leave an id matrix unchanged.
_COLUMNS = 4
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "qkv_proj": ("q_proj", "k_proj", "v_proj")}
EXPERT = re.compile(r"(.+)\.(\d{1,6})\.(gate_proj|up_proj|gate_up_proj|down_proj)\.(weight|bias)")
"""The name of one expert's tensor: its module, index, projection and kind."""


@dataclass(eq=False)
class Route:
    """A group of stored tensors, and the conversion that makes the model's tensors from them.

    A quantized layer counts here as one stored tensor, its ``.weight`` [out, in].
    """

    target: str
    """The first of the model's tensors that it makes."""
    convert: Convert | None = None
    """None if the one stored tensor is the target as it is."""
    sources: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The stored keys, by the part that they play in the conversion."""
    needs: Sequence[str] = ()
    """The parts that must all be there."""

    @property
    def keys(self) -> list[str]:
        return [key for keys in self.sources.values() for key in keys]

    def run(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """The model's tensors by name, given a function that reads a stored one."""
        if self.convert is None:
            return {self.target: read(self.keys[0])}
        return self.convert({part: list(map(read, keys)) for part, keys in self.sources.items()})


def row_ids(index: int, count: int) -> Tensor:
    """Ids for the ``count`` rows of the matrix ``index``. No other matrix's rows have them."""
    return (index << 32) + torch.arange(count, device="cpu")


def id_matrix(ids: Tensor) -> Tensor:
    """A stand-in [..., rows, 4] for a weight with the row ids [..., rows]. Its elements differ."""
    return ids.unsqueeze(-1) * _COLUMNS + torch.arange(_COLUMNS, device="cpu")


def ids_in(result: Tensor) -> Tensor | None:
    """The row ids in a converted ``id_matrix``, or None if its rows did not stay whole."""
    if result.ndim < 2 or result.shape[-1] != _COLUMNS or result.dtype != torch.int64:
        return None
    ids = result[..., 0] // _COLUMNS
    return ids if torch.equal(id_matrix(ids), result) else None


def rows_named(ids: Tensor) -> tuple[list[tuple[int, Tensor]], Tensor | None]:
    """The rows that ``ids`` name, as pairs of a matrix's index and its row numbers.

    The second result puts those rows, once concatenated, in the order of ``ids``. It is None if
    they are in that order already.
    """
    ids, order = ids.sort()
    indices = ids >> 32
    pieces = [(i, ids[indices == i] & 0xFFFFFFFF) for i in indices.unique().tolist()]
    return pieces, None if bool((order.diff() > 0).all()) else order.argsort()


def spellings(model: nn.Module, key: str) -> list[str]:
    """``key`` with and without the base model's prefix, since a head may come or go."""
    prefix = getattr(model, "base_model_prefix", "")
    return [key, key.removeprefix(f"{prefix}."), f"{prefix}.{key}"]


def _natural(key: str) -> list[tuple[int, str]]:
    """A sort key that puts expert 2 before expert 10."""
    return [(len(part), part) if part.isdigit() else (0, part) for part in key.split(".")]


def find_routes(
    model: nn.Module, names: Mapping[str, str], conversions: bool
) -> tuple[list[Route], list[str]]:
    """The routes into ``model``, and the stored keys that have no place in it.

    ``names`` maps each stored key to the name to look for. ``conversions`` is False for a
    checkpoint that already has the names and shapes of the model's state dict.
    """
    router = _Router(model, conversions and hasattr(model, "base_model_prefix"))
    routes: dict[tuple[str, str], Route] = {}
    unplaced = []
    for key in sorted(names, key=_natural):
        for route, part in router.place(names[key]):
            kind = key if route.convert is None else ""
            routes.setdefault((route.target, kind), route).sources[part].append(key)
            break
        else:
            unplaced.append(key)
    return list(routes.values()), unplaced


class _Router:
    """Finds the place of a stored tensor in a model."""

    def __init__(self, model: Any, conversions: bool) -> None:
        self.state = model.state_dict(keep_vars=True)
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.model, self.transforms = model, transforms_of(model) if conversions else []

    def place(self, key: str) -> Iterable[tuple[Route, str]]:
        """The routes that ``key`` could join, the best first, each with its part there."""
        renamed = rename(self.transforms, key)
        if found := find_converter(self.transforms, renamed):
            converter, target, part, needs = found
            for name in spellings(self.model, target):
                if name in self.state:
                    yield (
                        Route(name, partial(convert, self.model, converter, name), needs=needs),
                        part,
                    )
        names = [*spellings(self.model, renamed), *spellings(self.model, key)]
        yield from ((Route(name), "") for name in names if name in self.state)
        for name in names:
            yield from self._as_expert(name)
            yield from self._as_part(name)
            yield from self._as_fused(name)

    def _as_expert(self, key: str) -> Iterable[tuple[Route, str]]:
        """The route of one expert's tensor, where the model stacks its experts in 3-D."""
        match = EXPERT.fullmatch(key)
        if match and match[1] in self.modules and is_experts(experts := self.modules[match[1]]):
            path, index, part, kind = match.groups()
            split = arrangement(experts).has_gate and part in _PARTS["gate_up_proj"]
            target = f"{path}.{'gate_up_proj' if split else part}{'_bias' * (kind == 'bias')}"
            if target in self.state:
                yield Route(target, partial(_stack, experts, target)), f"{index}.{part}"

    def _as_part(self, key: str) -> Iterable[tuple[Route, str]]:
        """The route of one part of a fused layer, such as q_proj, or a part of a ``Joined``."""
        path, _, kind = key.rpartition(".")
        parent, dot, part = path.rpartition(".")
        wholes: list[tuple[str, tuple[str, ...]]] = [(parent, ())] if part.isdigit() else []
        wholes += [(parent + dot + name, parts) for name, parts in _PARTS.items() if part in parts]
        for whole, parts in wholes:
            target = f"{whole}.{kind}"
            if isinstance(self.modules.get(whole), nn.Linear) and target in self.state:
                yield Route(target, partial(_join, target, parts), needs=parts), part

    def _as_fused(self, key: str) -> Iterable[tuple[Route, str]]:
        """The route of a stored fused layer, such as qkv_proj, where the model has its parts."""
        path, _, kind = key.rpartition(".")
        parent, dot, whole = path.rpartition(".")
        targets = [f"{parent}{dot}{part}.{kind}" for part in _PARTS.get(whole, ())]
        if targets and all(target in self.state for target in targets):
            sizes = {target: len(self.state[target]) for target in targets}
            yield Route(targets[0], partial(_cut, sizes)), ""


def _stack(experts: Any, target: str, parts: Parts) -> dict[str, Tensor]:
    """Stack the experts' tensors in the arrangement that the module ``experts`` has."""
    path, _, name = target.rpartition(".")
    projection, left, held = name.removesuffix("_bias"), dict(parts), arrangement(experts)

    def take(part: str) -> Tensor:
        if part not in left:
            raise LookupError(f"'{path}.{part}' is missing")
        return left.pop(part)[0]

    def expert(index: int) -> Tensor:
        if projection != "gate_up_proj" or f"{index}.{projection}" in left:
            return take(f"{index}.{projection}")
        halves = [take(f"{index}.{half}") for half in _PARTS[projection]]
        return torch.stack(halves, dim=0 if held.is_concatenated else 1).flatten(0, 1)

    whole = torch.stack([expert(index) for index in range(len(experts.down_proj))])
    if left:
        raise LookupError(f"'{path}.{next(iter(left))}' is surplus")
    return {target: whole.mT if held.is_transposed and whole.ndim == 3 else whole}


def _join(target: str, order: tuple[str, ...], parts: Parts) -> dict[str, Tensor]:
    order = order or tuple(map(str, range(len(parts))))
    return {target: torch.cat([tensor for part in order for tensor in parts[part]])}


def _cut(sizes: dict[str, int], parts: Parts) -> dict[str, Tensor]:
    (whole,) = parts[""]
    return dict(zip(sizes, whole.split(list(sizes.values())), strict=True))


def is_transposed(module: nn.Module) -> bool:
    """Whether ``module`` keeps its matrices as [in, out]."""
    return float_layers.is_conv1d(module) or (
        is_experts(module) and arrangement(module).is_transposed
    )
