"""A model's tensors under the names that they are stored by, a few layers at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import CheckpointError, describe
from ..formats import Contents, Format, groups
from ..model.plan import find_heads, module_names
from ..nn import float_layers, state
from ..nn.embedding import Embedding
from ..nn.experts import Experts, arrangement
from ..nn.joined import Joined
from ..nn.linear import Linear
from ..nn.scaled import Scaled
from ..progress import track
from ..scheme import Scheme
from ..weight import QuantWeight
from .checkpoint import dotted
from .containers.writing import is_pretrained
from .conversions import row_numbers, traced_rows, tracer, untrace
from .matching import HEAD
from .portability import BLOCKS_ONLY, Unfit, declared_ties, split_block


def _own_tensors(name: str, module: nn.Module) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    module._save_to_state_dict(tensors, f"{name}." if name else "", keep_vars=True)
    return tensors


def _repeats(model: nn.Module, dequantized: bool = False) -> set[str]:
    """The float tensors that loading will tie again, and that need no second copy."""
    tensors: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    for name, module in model.named_modules(remove_duplicate=False) if dequantized else ():
        if isinstance(module, Linear | Embedding):
            tensors[dotted(name, "weight")] = module.weight
    ties = declared_ties(model)
    return {
        key
        for key, origin in ties.items()
        if key in tensors and tensors[key] is tensors.get(origin) and origin not in ties
    }


def native_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """``model.state_dict()``, with one layer unpacked at a time."""
    modules = dict(model.named_modules(remove_duplicate=False))
    present, repeats = set(modules.values()), _repeats(model)
    for name, module in track(modules.items(), "Saving", "module"):
        if isinstance(module, Embedding) and module.head in present:
            head = module.head
            header = state.header(head.scheme, head.in_features, head.perm is not None)
            tensors = {dotted(name, "weight"): header}
            nn.Module._save_to_state_dict(module, tensors, f"{name}.", keep_vars=True)
        else:
            tensors = _own_tensors(name, module)
        yield from ((key, tensor) for key, tensor in tensors.items() if key not in repeats)


def is_untied(model: Any) -> bool:
    """Whether the config ties a head and an embedding that no longer share their weight.

    Most readers would then drop the stored head. Where the setting governs more, it must stay.
    """
    return (
        len(declared_ties(model)) == 1
        and not _repeats(model, dequantized=True)
        and not model.config.is_encoder_decoder
    )


def float_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The tensors of the dequantized model under their stored names, made a block at a time."""
    modules = dict(model.named_modules(remove_duplicate=False))
    conversions, repeats = _conversions(model), _repeats(model, dequantized=True)
    parts = {  # the layers that a stand-in joins; its other children, such as a norm, stay
        dotted(name, part)
        for name, module in modules.items()
        if isinstance(module, Experts | Joined)
        for part, _ in module.named_modules(remove_duplicate=False)
        if part.partition(".")[0].isdigit()
    }
    for block in track(_blocks(modules), "Saving", "block"):
        tensors: dict[str, Tensor] = {}
        for name in block:
            module = modules[name]
            if name not in parts and not isinstance(module, Scaled):
                if isinstance(module, Linear | Embedding | Experts | Joined):
                    module = module._as_float() if dotted(name, "weight") not in repeats else module
                tensors |= _float_entries(name, module)
        for name in block:
            if isinstance(scaled := modules[name], Scaled):
                parent = name.rpartition(".")[0]
                if (reader := scaled.reader(modules[parent])) is None:
                    raise Unfit(f"no layer can take on the activation scales of '{name}'")
                key = dotted(parent, reader, "weight")
                tensors[key] = scaled.fold(modules[dotted(parent, reader)], tensors[key])
        kept = {key: tensor for key, tensor in tensors.items() if key not in repeats}
        yield from _revert(model, conversions, kept).items()


def _float_entries(name: str, module: nn.Module) -> dict[str, Tensor]:
    """A module that is still quantized here repeats another's weight, and gives only its bias."""
    if not isinstance(module, Linear | Embedding):
        return _own_tensors(name, module)
    tensors: dict[str, Tensor] = {}
    nn.Module._save_to_state_dict(module, tensors, f"{name}.", keep_vars=True)
    return tensors


class SharedExport:
    """A model in a shared format, under the names that its family's checkpoints have."""

    def __init__(self, model: Any, layout: Format, scheme: Scheme | None) -> None:
        self.model, self.layout, self.scheme = model, layout, scheme
        self.modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self._conversions = _conversions(model)
        self._schemes: dict[str, Scheme] = {}
        self._floats: list[str] = []
        self._stored_layers: list[str] = []
        self._heads: list[str] = []
        self._head_layers = find_heads(module_names(model))
        self._act_order = False

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        # auto-gptq unties a head as it loads the embedding, so it needs a copy.
        repeats = set() if self.layout.name == "gptq" else _repeats(self.model)
        for block in track(_blocks(self.modules), "Saving", "block"):
            yield from self._block(block, repeats)

    def settings(self) -> dict[str, Any]:
        """The ``quantization_config``, once ``tensors`` has run."""
        assert self.layout.describe is not None
        kept = tuple(dict.fromkeys(self._floats))
        contents = Contents(self._schemes, kept, self._act_order, tuple(self._heads))
        settings = self.layout.describe(contents)
        stack = split_block(self._stored_layers[0])[0]
        if self.layout.name == "gptq" and any(
            isinstance(module, Experts) or (name in self._floats and split_block(name)[0] == stack)
            for name, module in self.modules.items()
        ):
            inner = dict.fromkeys(split_block(name)[2] for name in self._schemes)
            settings["modules_in_block_to_quantize"] = [list(inner)]
        return settings

    def _block(self, names: list[str], repeats: set[str]) -> Iterator[tuple[str, Tensor]]:
        """Quantized weights go through the family's conversions as tracers."""
        plain: dict[str, Tensor] = {}
        tracers: dict[str, Tensor] = {}
        layers = [name for name in names if isinstance(self.modules[name], Linear)]
        numbers = {n: row_numbers(i, self.modules[n].out_features) for i, n in enumerate(layers)}
        experts = set()
        for name in names:
            module = self.modules[name]
            if isinstance(module, Experts):
                tracers |= _expert_tracers(name, module, numbers)
                experts |= {layer for layer in layers if layer.startswith(f"{name}.")}
            elif isinstance(module, Linear):
                if name not in experts:
                    tracers[dotted(name, "weight")] = tracer(numbers[name])
                if module.bias is not None:
                    plain[dotted(name, "bias")] = module.bias
            elif not isinstance(module, Scaled) or self.layout.name == "awq":
                plain |= _own_tensors(name, module)
                if float_layers.is_linear(module):
                    self._floats += [name, *self._stored_names(name)]
        if self.layout.name == "awq":
            plain = _unit_scales(self.model, {name: self.modules[name] for name in names}) | plain
        plain = {key: tensor for key, tensor in plain.items() if key not in repeats}
        yield from self._revert(plain).items()
        # gptqmodel looks for a renamed head under its new name only, and leaves it uninitialised.
        if self.layout.name in BLOCKS_ONLY and HEAD in plain:
            (stored,) = self._stored_names(HEAD.removesuffix(".weight"))
            if f"{stored}.weight" != HEAD and "." not in stored:
                yield HEAD, plain[HEAD]

        unpacked: dict[int, QuantWeight] = {}
        for key, result in self._revert(tracers).items():
            traced = traced_rows(result)
            if traced is None or traced.ndim != 1 or not f".{key}".endswith(".weight"):
                raise Unfit(f"this family stores '{key}' whole, not as layers. Leave it float")
            [(index, rows), *others], order = untrace(traced)
            name, stored = layers[index], key.removesuffix("weight").removesuffix(".")
            layer = self.modules[name]
            is_cut = len(rows) != layer.out_features and name not in experts
            if others or is_cut or order is not None:
                raise Unfit(f"this family stores '{name}' in another shape, as '{key}'")
            if index not in unpacked:
                unpacked = {index: layer.unpack()}
            yield from self._encode(name, stored, unpacked[index].select(rows), name in experts)

    def _encode(
        self, name: str, stored: str, weight: QuantWeight, is_expert: bool
    ) -> Iterator[tuple[str, Tensor]]:
        assert self.layout.encode is not None
        weight = groups.restate(weight.to("cpu"), self.scheme or weight.scheme)
        try:
            tensors = self.layout.encode(weight)
        except CheckpointError as error:
            raise Unfit(f"for '{name}', {error}") from None
        # Readers match their own modules' names, which may be the stored ones or ours.
        self._schemes |= dict.fromkeys([stored] if is_expert else [stored, name], weight.scheme)
        self._stored_layers.append(name)
        if self.modules[name] in self._head_layers:
            self._heads += [stored, name]
        self._act_order |= weight.perm is not None
        yield from ((dotted(stored, suffix), tensor) for suffix, tensor in tensors.items())

    def _stored_names(self, name: str) -> list[str]:
        weight = torch.empty_like(self.modules[name].weight, device="meta")
        return [key.removesuffix(".weight") for key in self._revert({f"{name}.weight": weight})]

    def _revert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return _revert(self.model, self._conversions, tensors)


def _revert(model: Any, conversions: list[Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """``tensors`` under the names and in the shapes that the family's checkpoints have."""
    if not conversions:
        return tensors
    from transformers.core_model_loading import revert_weight_conversion

    stand_in = SimpleNamespace(
        _weight_conversions=conversions, config=model.config, get_parameter=model.get_parameter
    )
    try:
        return dict(revert_weight_conversion(stand_in, tensors))
    except Exception as error:
        raise Unfit(
            f"this family's stored layout is not one of layers ({describe(error)})"
        ) from None


def _blocks(names: Iterable[str]) -> list[list[str]]:
    return [list(block) for _, block in groupby(sorted(names, key=_block_of), key=_block_of)]


def _block_of(name: str) -> tuple[str, int]:
    stack, block, _ = split_block(name)
    return ("", -1) if stack is None else (stack, int(block))


def _conversions(model: Any) -> list[Any]:
    """transformers 5 renames and fuses what it loads; the stored names are the older ones."""
    if not is_pretrained(model) or not hasattr(model, "all_tied_weights_keys"):
        return []
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model, add_legacy=False)
    return [transform for transform in transforms if type(transform).__name__ != "PrefixChange"]


def _expert_tracers(name: str, experts: Any, numbers: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Tracers in the 3-D shapes of the module that ``experts`` stands in for."""
    held = arrangement(experts)

    def rows(index: int, projection: str) -> Tensor:
        if (whole := numbers.get(dotted(name, index, projection))) is not None:
            return whole
        halves = [numbers[dotted(name, index, half)] for half in ("gate_proj", "up_proj")]
        return torch.stack(halves, dim=0 if held.is_concatenated else 1).flatten()

    tracers = {}
    for projection in held.projections:
        stack = tracer(torch.stack([rows(index, projection) for index in range(experts._count)]))
        tracers[dotted(name, projection)] = stack.mT if held.is_transposed else stack
    return tracers


def _unit_scales(model: Any, modules: Mapping[str, Any]) -> dict[str, Tensor]:
    """AWQ's readers expect scales on the activations of some families, even if they do nothing."""
    if not is_pretrained(model):
        return {}
    from transformers.integrations.awq import AWQ_SCALES_MAPPINGS

    names = AWQ_SCALES_MAPPINGS.get(model.config.model_type)
    return {
        dotted(name, names["act"], "scales"): torch.ones(layer.out_features, dtype=model.dtype)
        for name, module in modules.items()
        if names and names["act"] in module._modules
        if (layer := module._modules.get(names["layer_before_act"])) is not None
    }
