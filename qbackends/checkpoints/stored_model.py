"""A model's tensors under the names by which they are stored, made one block at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import CheckpointError, describe
from ..formats import Contents, LayerInfo, Settings, WritableFormat
from ..formats.contents import split_block
from ..formats.own import OwnFormat
from ..integrations import pretrained_saving
from ..integrations.conversions import reverter
from ..integrations.pretrained import is_pretrained
from ..nn import state
from ..nn.embedding import Embedding
from ..nn.experts import Experts, arrangement
from ..nn.joined import Joined
from ..nn.linear import Linear
from ..nn.scaled import Scaled
from ..progress import track
from ..trial import is_out_of_memory
from ..weight import QuantWeight, restate
from .checkpoint import dotted
from .matching import HEAD
from .routes import id_matrix, ids_in, row_ids, rows_named


class StoredModel:
    """A model that is being saved.

    Attributes:
        blocks: the names of the modules in each repeated block, after those in no block.
        ties: the tensors that loading ties, and what it ties them to.
        expert_layers: the names of the modules inside mixtures of experts.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self.modules = modules
        self.blocks: dict[tuple[str, int], list[str]] = {}
        for name in sorted(modules, key=_block_of):
            self.blocks.setdefault(_block_of(name), []).append(name)
        self.ties = pretrained_saving.declared_ties(model) if is_pretrained(model) else {}
        self.expert_layers = self._parts_of(Experts)
        self._revert = reverter(model) if is_pretrained(model) else dict
        # A fused layer may be stored as several, one after the other, and is unpacked only once.
        self._unpack = lru_cache(1)(lambda name: modules[name].unpack())

    def tensors(self, format: WritableFormat, contents: Contents) -> Iterator[tuple[str, Tensor]]:
        """Everything that ``format`` stores. It must have accepted ``contents``."""
        if not isinstance(format, OwnFormat):
            return self._layers(format, contents)
        return self._state_dict() if format.writes == "state_dict" else self._floats()

    def unpack(self, name: str, rows: slice | Tensor) -> QuantWeight:
        """Some rows of a layer's weight, on the CPU."""
        weight: QuantWeight = self._unpack(name)
        return weight.select(rows).to("cpu")

    def is_untied(self) -> bool:
        """Whether the config ties a head and an embedding that no longer share their weight.

        Most readers would then drop the stored head. Where the setting governs more, it must stay.
        """
        is_apart = len(self.ties) == 1 and not self._repeats(dequantized=True)
        return is_apart and not self.model.config.is_encoder_decoder

    def _repeats(self, dequantized: bool = False) -> set[str]:
        """The float tensors that loading will tie again, and that need no second copy."""
        tensors: dict[str, Tensor] = dict(self.model.named_parameters(remove_duplicate=False))
        for name, module in self.modules.items() if dequantized else ():
            if isinstance(module, Linear | Embedding):
                tensors[dotted(name, "weight")] = module.weight
        return {
            key
            for key, origin in self.ties.items()
            if key in tensors and tensors[key] is tensors.get(origin) and origin not in self.ties
        }

    def _parts_of(self, *classes: type) -> set[str]:
        """The numbered children of such modules, and all inside them. A norm is no part."""
        return {
            dotted(name, part)
            for name, module in self.modules.items()
            if isinstance(module, classes)
            for part, _ in self.modules[name].named_modules(remove_duplicate=False)
            if part.partition(".")[0].isdigit()
        }

    def _state_dict(self) -> Iterator[tuple[str, Tensor]]:
        """``model.state_dict()``, with one layer unpacked at a time."""
        present, repeats = set(self.modules.values()), self._repeats()
        for name, module in track(self.modules.items(), "Saving", "module"):
            if isinstance(module, Embedding) and (head := module.head) in present:
                header = state.header(head.scheme, head.in_features, head.perm is not None)
                tensors = {dotted(name, "weight"): header} | _plain_tensors(name, module)
            else:
                tensors = _own_tensors(name, module)
            yield from ((key, tensor) for key, tensor in tensors.items() if key not in repeats)

    def float_obstacle(self) -> str | None:
        """Why the model has no float checkpoint, or None."""
        for name, module in self.modules.items():
            parent = self.modules[name.rpartition(".")[0]]
            if isinstance(module, Scaled) and module.reader(parent) is None:
                return f"no layer can take on the activation scales of '{name}'"
        try:
            self._revert({})  # this fails if one of the family's conversions has no inverse
        except CheckpointError as error:
            return str(error)
        return None

    def _floats(self) -> Iterator[tuple[str, Tensor]]:
        """The dequantized model's tensors, as its family stores them."""
        modules, repeats = self.modules, self._repeats(dequantized=True)
        parts = self._parts_of(Experts, Joined)
        for block in track(self.blocks.values(), "Saving", "block"):
            tensors: dict[str, Tensor] = {}
            for name in block:
                module = modules[name]
                if name not in parts and not isinstance(module, Scaled):
                    is_ours = isinstance(module, Linear | Embedding | Experts | Joined)
                    if is_ours and dotted(name, "weight") not in repeats:
                        module = module._as_float()
                    tensors |= _plain_tensors(name, module)
            for name in block:
                if isinstance(scaled := modules[name], Scaled):
                    parent = name.rpartition(".")[0]
                    reader = dotted(parent, scaled.reader(modules[parent]))
                    key = dotted(reader, "weight")
                    tensors[key] = scaled.fold(modules[reader], tensors[key])
            yield from self._revert({k: t for k, t in tensors.items() if k not in repeats}).items()

    def stored_names(self, name: str) -> list[str]:
        """The names under which the family stores a float layer."""
        weight = torch.empty_like(self.modules[name].weight, device="meta")
        return [key.removesuffix(".weight") for key in self._revert({f"{name}.weight": weight})]

    def stored_layers(self, layers: Mapping[str, LayerInfo]) -> list[LayerInfo]:
        """The quantized layers as the family stores them. Raises if it does not store layers.

        A conversion cannot run on packed codes, so it runs on matrices of row ids.
        """
        stored = []
        for block in self.blocks.values():
            own = [layers[name] for name in block if name in layers]
            ids = {layer.name: row_ids(i, layer.out_features) for i, layer in enumerate(own)}
            matrices: dict[str, Tensor] = {}
            for name in block:
                if isinstance(self.modules[name], Experts):
                    matrices |= _expert_ids(name, self.modules[name], ids)
                elif name in layers and not layers[name].is_expert:
                    matrices[dotted(name, "weight")] = id_matrix(ids[name])
            stored += [self._stored(key, m, own) for key, m in self._revert(matrices).items()]
        return stored

    def _stored(self, key: str, matrix: Tensor, layers: list[LayerInfo]) -> LayerInfo:
        ids = ids_in(matrix)
        if ids is None or ids.ndim != 1 or not f".{key}".endswith(".weight"):
            raise CheckpointError(
                f"this family stores '{key}' whole, not as layers. Leave it float"
            )
        [(index, rows), *others], order = rows_named(ids)
        layer, first, count = layers[index], int(rows[0]), len(rows)
        if others or order is not None or (count != layer.out_features and not layer.is_expert):
            raise CheckpointError(f"this family stores '{layer.name}' in another shape, as '{key}'")
        is_range = int(rows[-1]) == first + count - 1  # a slice takes no memory until it is written
        unpack = partial(self.unpack, layer.name, slice(first, first + count) if is_range else rows)
        name = key.removesuffix("weight").removesuffix(".")
        return replace(layer, stored_name=name, out_features=count, unpack=unpack)

    def outline(self, layers: Iterable[LayerInfo]) -> dict[str, Tensor]:
        """Meta tensors for all that a shared format stores, with each layer as a float weight."""
        found: dict[str, Tensor] = {}
        repeats = self._repeats(dequantized=True)
        for block in self.blocks.values():
            tensors = self._unquantized(block, with_scales=False)
            for name in block:
                if isinstance(table := self.modules[name], Embedding):
                    shape = table.head.out_features, table.head.in_features
                    tensors[dotted(name, "weight")] = torch.empty(shape, device="meta")
            found |= self._revert(
                {
                    key: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                    for key, tensor in tensors.items()
                    if key not in repeats and isinstance(tensor, Tensor)
                }
            )
        for layer in layers:
            if dotted(layer.name, "weight") not in repeats:
                weight = torch.empty(layer.out_features, layer.in_features, device="meta")
                found[dotted(layer.stored_name, "weight")] = weight.T if layer.is_conv1d else weight
        return found

    def _unquantized(self, block: list[str], with_scales: bool) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name in block:
            module = self.modules[name]
            if isinstance(module, Linear):
                tensors |= {} if module.bias is None else {dotted(name, "bias"): module.bias}
            elif not isinstance(module, Experts) and (
                with_scales or not isinstance(module, Scaled)
            ):
                tensors |= _plain_tensors(name, module)
        return tensors

    def _layers(self, format: WritableFormat, contents: Contents) -> Iterator[tuple[str, Tensor]]:
        """The float tensors and the encoded layers, as the family stores them."""
        repeats = set() if format.repeats_tied_weights else self._repeats()
        scheme, proven = format.common_scheme(contents), set()
        layers: dict[tuple[str, int], list[LayerInfo]] = {key: [] for key in self.blocks}
        for layer in contents.layers:
            layers[_block_of(layer.name)].append(layer)
        for key, block in track(self.blocks.items(), "Saving", "block"):
            plain = self._unit_scales(block) if format.has_activation_scales else {}
            plain |= self._unquantized(block, format.has_activation_scales)
            plain = {name: tensor for name, tensor in plain.items() if name not in repeats}
            yield from self._revert(plain).items()
            # Readers that leave the head alone look for a renamed one under its new name only.
            if not format.quantizes_head and HEAD in plain:
                (stored,) = self.stored_names(HEAD.removesuffix(".weight"))
                if f"{stored}.weight" != HEAD and "." not in stored:
                    yield HEAD, plain[HEAD]
            for layer in layers[key]:
                weight, kind = (
                    restate(layer.unpack(), scheme or layer.scheme),
                    (layer.scheme, layer.act_order),
                )
                tensors = _encoded(format, weight, layer, None if kind in proven else contents)
                proven.add(kind)
                yield from ((dotted(layer.stored_name, s), t) for s, t in tensors.items())

    def _unit_scales(self, block: list[str]) -> dict[str, Tensor]:
        """Readers expect scales on the activations of some families, even if they do nothing."""
        site = is_pretrained(self.model) and pretrained_saving.scaled_activation(self.model)
        return {
            dotted(name, site[0], "scales"): torch.ones(layer.out_features, dtype=self.model.dtype)
            for name in block
            if site and site[0] in self.modules[name]._modules
            if (layer := self.modules[name]._modules.get(site[1])) is not None
        }


def _encoded(
    format: WritableFormat, weight: QuantWeight, layer: LayerInfo, contents: Contents | None
) -> dict[str, Tensor]:
    """A layer's tensors. Given ``contents``, it proves that they read back as the same weight."""
    try:
        tensors = format.encode(weight)
        if contents is not None:
            settings = Settings(format.describe(contents) or {}, lambda _: None, layer.stored_name)
            back = format.decode(tensors, settings, weight.in_features)
            blocks = ((back.select(rows), block) for rows, block in weight.blocks())
            if not all(torch.equal(a.dequantize(), b.dequantize()) for a, b in blocks):
                raise CheckpointError("it would read back as another weight")
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise CheckpointError(
            f"The format '{format.name}' accepted '{layer.name}' ({layer.scheme}), and then failed "
            f"({describe(error)}). Nothing was saved. Use another format, or repair its plugin."
        ) from error
    return tensors


def _block_of(name: str) -> tuple[str, int]:
    stack, block, _ = split_block(name)
    return ("", -1) if stack is None else (stack, int(block))


def _own_tensors(name: str, module: nn.Module) -> dict[str, Tensor]:
    """A module's entries in the state dict, without those of its children."""
    tensors: dict[str, Tensor] = {}
    module._save_to_state_dict(tensors, f"{name}." if name else "", keep_vars=True)
    return tensors


def _plain_tensors(name: str, module: nn.Module) -> dict[str, Tensor]:
    """The same, without a quantized weight."""
    if not isinstance(module, Linear | Embedding):
        return _own_tensors(name, module)
    tensors: dict[str, Tensor] = {}
    nn.Module._save_to_state_dict(module, tensors, f"{name}.", keep_vars=True)
    return tensors


def _expert_ids(name: str, experts: Any, ids: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Matrices of row ids, in the 3-D shapes of the module that ``experts`` stands in for."""
    held = arrangement(experts)

    def rows(index: int, projection: str) -> Tensor:
        if (whole := ids.get(dotted(name, index, projection))) is not None:
            return whole
        halves = [ids[dotted(name, index, half)] for half in ("gate_proj", "up_proj")]
        return torch.stack(halves, dim=0 if held.is_concatenated else 1).flatten()

    stacks = {}
    for projection in held.projections:
        stack = id_matrix(torch.stack([rows(index, projection) for index in range(experts._count)]))
        stacks[dotted(name, projection)] = stack.mT if held.is_transposed else stack
    return stacks
