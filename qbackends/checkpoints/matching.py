"""Match a checkpoint to a model before any weight is read, and refuse one that does not fit."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import CheckpointError, describe
from ..formats.base import ACTIVATIONS
from ..formats.registry import FALLBACK, UNQUANTIZED
from ..integrations import skeleton
from ..model import swap
from ..nn import float_layers
from ..nn.scaled import Scaled
from . import remote_code
from .checkpoint import Checkpoint, Layer, dotted, files_of
from .containers import Entry
from .routes import Route, find_routes, is_transposed, spellings

HEAD = "lm_head.weight"
"""A float head may be stored twice: under this name, and under its family's older one."""

_STALE = re.compile(
    r"(^|\.)(inv_freq|masked_bias|causal_mask|position_ids|(cos|sin)_cached|_float_tensor)$"
)
_ACTIVATION_SCALE = re.compile(r"\.(input|output|activation)_((global_)?scale|zero_point)$")
_CACHE_SCALE = re.compile(r"\.([qkv]|kv|prob)_(scale|zero_point)$")
_MASK = re.compile(r"\.(attn|attention|crossattention)\.bias$")
_LAST_NUMBER = re.compile(r"(.*\.)(\d{1,6})(\..*)")


class Match:
    """The match of a checkpoint to a skeleton: where each of the model's tensors comes from.

    Making one unties the model's tensors that the checkpoint stores with different values. If
    ``other_task`` is set, a new head takes the place of the stored one, and ``drops_head`` then
    allows the stored head to be left out even if the model has no head.

    Attributes:
        stored: the float tensors and quantized layers. A layer has the name of its ``.weight``.
        origins: the route that makes each name in the state dict, and the name that it has there.
        ties: all the names of a tied tensor, under each of them.
        dropped: the stored tensors that the model's class says to ignore.
        cache_scales: the stored scales of a quantized KV cache, which are not used.
        absent: the constants that the checkpoint lacks, and the model computes.
        new: the tensors of the new head, if there is one.
        inputs: the number of input features that the model gives each quantized layer.
        outputs: the number of output features of each quantized layer.
    """

    def __init__(
        self, checkpoint: Checkpoint, model: Any, other_task: bool = False, drops_head: bool = False
    ) -> None:
        self.checkpoint, self.model = checkpoint, model
        self.format = checkpoint.format or UNQUANTIZED
        self.stored: dict[str, Entry | Layer] = dict(checkpoint.floats)
        for name, layer in checkpoint.layers.items():
            if self.stored.setdefault(key := dotted(name, "weight"), layer) is not layer:
                raise layer.error(f"the float tensor '{key}' is surplus")
        if self.format.has_activation_scales:
            self._scale_activations()
        self.state: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self.origins: dict[str, tuple[Route, str]] = {}
        self.ties: dict[str, list[str]] = {}
        self.dropped: list[str] = []
        self.cache_scales: list[str] = []
        self.inputs: dict[str, int] = {}
        self.outputs: dict[str, int] = {}
        markers = {key: own for key in self.stored if (own := self._marked(key))}
        self._markers = set(markers.values())
        kind = checkpoint.config.get("model_type")
        names = {key: remote_code.rename(kind, key) for key in self.stored if key not in markers}
        routes, unplaced = find_routes(model, names, self.format is not FALLBACK)
        for route in (*routes, *self._tables_without_head(markers, unplaced)):
            self._accept(route)
        self._tie()
        missing = [key for key in self.state if key not in self.origins]
        self.absent = [key for key in missing if self._is_constant(key)]
        missing = [key for key in missing if key not in self.absent]
        surplus = [key for key in unplaced if not self._is_excused(key)]
        self.new = [key for key in missing if other_task and self._is_head(key, self.state)]
        drops = other_task and (drops_head or self.new)
        old = [key for key in surplus if drops and self._is_head(key, self.stored)]
        self._refuse(
            [key for key in missing if key not in self.new],
            [key for key in surplus if key not in old],
        )
        name = type(model).__name__
        if self.new:
            checkpoint.note(
                f"It has no head for {name}, so {_some(self.new)} new, in float and at random. "
                "Train the model before you use it."
            )
        elif old:
            checkpoint.note(f"{_some(old)} left out, since {name} has no such head.")

    def is_quantized(self, key: str) -> bool:
        """Whether any of the model's tensor ``key`` is stored quantized."""
        return key in self.origins and any(k in self.inputs for k in self.origins[key][0].keys)

    def owner(self, key: str) -> Any:
        """The module that holds the model's tensor ``key``."""
        return self.model.get_submodule(key.rpartition(".")[0])

    def entries(self, keys: Iterable[str]) -> list[Entry]:
        """The entries behind the stored ``keys``. A quantized layer has several."""
        items = [self.stored[key] for key in keys]
        return [e for i in items for e in (i.entries.values() if isinstance(i, Layer) else [i])]

    def _marked(self, key: str) -> str | None:
        """The model's matrix whose values are stored elsewhere, if ``key`` is a marker for one."""
        if (
            isinstance(entry := self.stored[key], Entry)
            and self.format is FALLBACK
            and FALLBACK.is_header(entry)
        ):
            for name in spellings(self.model, key):
                if name in self.state:
                    return name if self.state[name].ndim > 1 else None
        return None

    def _tables_without_head(self, markers: dict[str, str], unplaced: list[str]) -> list[Route]:
        """Routes for tied embeddings that are stored under a head which this model lacks."""
        routes, seen = [], set()
        for key, name in markers.items():
            table = self.state[name]
            owners = [self.owner(k) for k, tensor in self.state.items() if tensor is table]
            if id(table) in seen or not all(isinstance(owner, nn.Embedding) for owner in owners):
                continue
            seen.add(id(table))
            header = self.entries([key])[0].read()
            for head in reversed(unplaced):
                layer = self.stored[head]
                if not isinstance(layer, Layer) or "weight" not in layer:
                    continue
                if layer.outputs() == len(table) and torch.equal(layer["weight"], header):
                    unplaced.remove(head)
                    routes.append(Route(name, sources={"": [head]}))
                    break
        return routes

    def _is_head(self, key: str, among: Iterable[str]) -> bool:
        """Whether a tensor is outside the base model, or in a pooler, which only some heads use."""
        prefix = f"{self.model.base_model_prefix}."
        has_head = any(name.startswith(prefix) for name in among)
        return "pooler" in key.split(".") or (has_head and not key.startswith(prefix))

    def _scale_activations(self) -> None:
        """Wrap each activation function for which scales are stored. No setting names them."""
        modules = dict(self.model.named_modules())
        kinds = {_any_block(key.removesuffix(".scales")) for key in self.stored if ".scales" in key}
        for name, module in modules.items():
            if _any_block(name) in kinds and not module.state_dict():
                siblings = modules[name.rpartition(".")[0]].children()
                matrices = [float_layers.matrix(m) for m in siblings if float_layers.is_linear(m)]
                if matrices:
                    scales = matrices[0].new_empty(max(map(len, matrices)))
                    swap.replace(self.model, [name], Scaled(module, scales))

    def _accept(self, route: Route) -> None:
        """Run ``route`` on meta tensors, check the shapes that it makes, and record it."""
        self._check_parts(route)
        try:
            results = route.run(lambda key: self._stand_in(key, route))
        except CheckpointError:
            raise
        except Exception as error:
            raise self._misfit(route, f"cannot make '{route.target}': {describe(error)}") from error
        for name, result in results.items():
            own = self.state.get(name)
            if name == HEAD and name in self.origins and self._same(self.origins[name][0], route):
                continue
            if own is None or name in self.origins:
                raise self._misfit(route, f"is surplus: the model needs no more for '{name}'")
            if result.shape != own.shape:
                raise self._misfit(
                    route,
                    f"has the wrong shape: it makes '{name}' {list(result.shape)}, but "
                    f"{self.checkpoint.config_file.name} describes {list(own.shape)}",
                )
            self.origins[name] = route, name

    def _check_parts(self, route: Route) -> None:
        """Refuse a missing expert by its name, which a wrong shape of the stack would not give."""
        target = self.state[route.target]
        for part, keys in route.sources.items():
            found = {int(m[2]): m for key in keys if (m := _LAST_NUMBER.fullmatch(key))}
            if "*" in part and found:
                count = max(len(found), len(target) if target.ndim == 3 else 0)
                if (index := min(set(range(count)) - found.keys(), default=None)) is not None:
                    lost = next(iter(found.values())).expand(rf"\g<1>{index}\g<3>")
                    self._refuse([lost], [m[0] for i, m in found.items() if i >= count])

    def _stand_in(self, key: str, route: Route) -> Tensor:
        """A meta tensor of the shape that ``key`` has as a float tensor."""
        item, own = self.stored[key], self.state[route.target]
        if isinstance(item, Entry):
            is_float = item.dtype.is_floating_point and item.dtype.itemsize > 1
            if own.is_floating_point() and not is_float:
                raise CheckpointError(
                    f"{item.file}: {item} has the wrong dtype: the model needs floats there. It "
                    "has lost its scales, or is in a format that we do not know."
                )
            return torch.empty(item.shape, dtype=own.dtype, device="meta")
        if own.ndim not in (2, 3):
            raise item.error(f"the model's '{route.target}' is not a matrix")
        transposed = is_transposed(self.owner(route.target))
        self.inputs[key], self.outputs[key] = own.shape[-1 - transposed], item.outputs()
        matrix = torch.empty(self.outputs[key], self.inputs[key], dtype=own.dtype, device="meta")
        return matrix.T if transposed and route.convert is None else matrix

    def _misfit(self, route: Route, cause: str) -> CheckpointError:
        """The error for stored tensors that do not fit their place in the model."""
        for key in route.keys:
            if isinstance(layer := self.stored[key], Layer):
                layer.decode()  # If the layer itself is damaged, this raises a clearer error.
        entries = self.entries(route.keys)
        # Among many experts, the one to name is the one with a shape of its own.
        shapes = [entry.shape for entry in entries]
        shown = sorted(entries, key=lambda entry: shapes.count(entry.shape))[:8]
        if lacking := [part for part in route.needs if part not in route.sources]:
            cause += f"; {', '.join(lacking)} is missing"
        return CheckpointError(
            f"{files_of(entries)}: {', '.join(map(str, shown))} {cause}. "
            "Check that the config belongs to these weights."
        )

    def _tie(self) -> None:
        """Give a tied tensor's missing names the stored one's route, and untie what differs."""
        groups: dict[int, list[str]] = {}
        for key, tensor in self.state.items():
            groups.setdefault(id(tensor), []).append(key)
        for keys in groups.values():
            present = [key for key in keys if key in self.origins]
            if not present or len(keys) == 1:
                continue
            quantized = [key for key in present if self.is_quantized(key)]
            plain = [key for key in present if key not in quantized]
            for key in keys:
                if key not in present:
                    is_layer = float_layers.is_linear(self.owner(key))
                    donors = quantized if key in self._markers else plain
                    if donors := donors or (quantized if is_layer else []):
                        self.origins[key] = self.origins[donors[0]]
            apart, alike = (list(quantized), plain) if plain else ([], quantized)
            first, *others = (self.origins[key][0] for key in alike)
            pairs = zip(alike[1:], others, strict=True)
            apart += [key for key, route in pairs if not self._same(first, route)]
            for key in apart:
                names = [k for k in keys if self.origins.get(k) == self.origins[key]]
                skeleton.untie(self.model, names, self.state[key])
            if not apart:
                self.ties.update(dict.fromkeys(keys, keys))

    def _same(self, *routes: Route) -> bool:
        """Whether two routes read equal float tensors, or equal quantized layers."""
        if any(route.convert for route in routes):
            return False
        one, other = (self.stored[route.keys[0]] for route in routes)
        if isinstance(one, Layer) and isinstance(other, Layer):
            return one.keys() == other.keys() and all(torch.equal(one[k], other[k]) for k in one)
        if isinstance(one, Layer) or isinstance(other, Layer):
            return False
        a, b = self.entries(route.keys[0] for route in routes)
        return all(torch.equal(a.read(rows), b.read(rows).to(a.dtype)) for rows in a.blocks())

    def _is_constant(self, key: str) -> bool:
        """Whether a missing tensor is one that the model may lack, and never trains."""
        return not self.state[key].requires_grad and skeleton.may_be_missing(self.model, key)

    def _is_excused(self, key: str) -> bool:
        """Whether a stored tensor that has no place in the model can be left out."""
        entry = self.stored[key]
        if isinstance(entry, Layer):
            return self._is_ignored(key)
        if _STALE.search(key) or (_MASK.search(key) and len(entry.shape) == 4):
            return True
        if key.endswith(".bias") and key.removesuffix(".bias") in self.checkpoint.layers:
            return not entry.read().to(torch.complex64).any()
        if _CACHE_SCALE.search(key) and self.checkpoint.format is not None:
            self.checkpoint.note("It has scales for a quantized KV cache; the cache is float here.")
            self.cache_scales.append(key)
            return True
        # A scale for each channel may be a smoothing factor, without which the weights are wrong.
        if _ACTIVATION_SCALE.search(key) and math.prod(entry.shape) == 1 and self.checkpoint.format:
            self.checkpoint.note(ACTIVATIONS)
            return True
        return any(key == name for name, _ in self.model.named_buffers()) or self._is_ignored(key)

    def _is_ignored(self, key: str) -> bool:
        if ignored := skeleton.may_be_surplus(self.model, key):
            self.dropped.append(key)
        return ignored

    def _refuse(self, missing: list[str], surplus: list[str]) -> None:
        """Raise an error that names the missing and the surplus tensors, if there are any."""
        problems, model = [], type(self.model).__name__
        if surplus and any(key.endswith("experts.down_proj") for key in missing):
            # Earlier releases do not say how a module arranges its experts.
            skeleton.need_transformers(7, "quantized experts")
        if missing:
            problems.append(
                f"{files_of(self.checkpoint.entries.values())}: {_some(missing)} missing, and "
                f"{model} needs it. Check the config and the model class, or fetch the checkpoint "
                "again."
            )
        if surplus:
            entries = self.entries(surplus)
            problems.append(
                f"{files_of(entries)}: {_some([entry.name for entry in entries])} surplus, and has "
                f"no place in {model}. Check the config and the model class; to drop it all the "
                "same, name it with ignore= in qbackends.load, or with --ignore."
            )
        if problems:
            raise CheckpointError("\n".join(problems))


def _any_block(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name)


def _some(names: list[str]) -> str:
    listed = ", ".join(f"'{name}'" for name in names[:6])
    more = f" and {len(names) - 6} more" if len(names) > 6 else ""
    return f"{listed}{more} {'are' if len(names) > 1 else 'is'}"
