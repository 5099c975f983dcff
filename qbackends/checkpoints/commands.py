"""From one folder to another: quantize a float checkpoint, or convert a quantized one."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import samples
from ..errors import CheckpointError, UsageError, warn
from ..formats import LayerInfo, WritableFormat, registry
from ..formats.base import ACTIVATIONS
from ..formats.own import OwnFormat
from ..integrations import skeleton
from ..interface import LayerSpec
from ..methods import calls
from ..model.budget import Budget, as_counted
from ..model.plan import float_reason, make_plan
from ..model.request import FLOAT, Default, SchemeRequest, parse_embedding, parse_head, parse_scheme
from ..model.size import SavedSize, check_format
from ..nn.embedding import Embedding
from ..nn.linear import Linear
from ..scheme import Scheme
from ..selection import Selector, layer_name
from ..weight import FLOATS
from . import restoring
from .checkpoint import UNAPPLIED_ADAPTER, Checkpoint
from .config import check_limits, make_config
from .containers import CONFIG, Hub, companions, locate_config
from .containers.atomic import TOKENIZER
from .containers.jsonfile import read_json
from .load import assemble
from .save import save_with
from .source import Source

_CPU = torch.device("cpu")
_MOST_TENSORS = 20_000


class Job:
    """What the ``quantize`` command's options ask for, planned so that ``format`` can hold it."""

    def __init__(
        self,
        format: WritableFormat | None,
        *,
        scheme: str | None,
        size: str | None,
        skip: Sequence[str],
        head: str | None,
        embedding: str | None,
        calibration: str | Path | None,
        method: str | None = None,
    ) -> None:
        self.format, self.skip, self.data = format or registry.FALLBACK, skip, calibration
        self.method = calls.choose(method, calibration is not None, size is not None)
        usual = self.format.default_head if isinstance(self.format, OwnFormat) else FLOAT
        self.head = parse_head(head) if head else Default(usual)
        self.table = parse_embedding(embedding) if embedding else None
        if self.table not in (None, FLOAT) and not isinstance(self.format, OwnFormat):
            raise UsageError(
                f"The format '{self.format.name}' keeps embeddings in float. Drop --embedding."
            )
        self.scheme: SchemeRequest = parse_scheme(scheme) if scheme else None
        named = None if size is None else self.format.name
        self.budget = Budget.of(size, named, self.scheme, self.head, self.table)
        if self.budget is None:
            self._choose_defaults()

    def _choose_defaults(self) -> None:
        wanted = self.scheme or self.format.default_scheme(self.data is not None)
        schemes: list[Any] = [*wanted.values()] if isinstance(wanted, Mapping) else [wanted]
        if self.format is registry.ONE_FILE and self.head is not None:
            schemes.append(self.head)
            self.table = self.table or Default(str(self.head))  # as in llama.cpp's own files
        for scheme in dict.fromkeys([*schemes, self.table]):
            if scheme not in (None, FLOAT):
                _check_scheme(self.format, Scheme.parse(scheme))
        self.scheme = wanted

    def _skip(self, model: nn.Module) -> list[str]:
        if self.budget is not None or isinstance(self.format, OwnFormat):
            return [*self.skip]
        names = [target.name for target in make_plan(model, self.scheme, self.skip, None).targets]
        return [*self.skip, *self.format.must_skip(names)]

    def estimate(self, model: nn.Module, stored: torch.dtype) -> tuple[int, int]:
        """For a skeleton, the result's bytes (at most, under a budget) and number of weights."""
        if self.budget is not None:
            budget = replace(self.budget, dtype=stored)
            plan = budget.plan(model, self._skip(model))
            menus, room = budget.menus(plan, self.method, _storage())
            saved = SavedSize(plan, self.format, stored)
            return saved.fixed + min(room, sum(max(m.sizes.values()) for m in menus)), saved.weights
        plan = make_plan(model, self.scheme, self._skip(model), self.head, self.table)
        for target in plan.targets:
            calls.check(self.method, target.spec.scheme, layer_name(target.name))
        if self.format is registry.UNQUANTIZED:
            count = SavedSize(plan, registry.FALLBACK, stored).weights
            return 4 * count, count
        saved = SavedSize(plan, self.format, stored)
        check_format(plan, self.format)
        return saved.total(), saved.weights

    def run(self, checkpoint: Checkpoint, options: dict[str, Any]) -> Any:
        """The quantized model. ``options`` go to calibration."""
        stored, computes = _float_dtype(checkpoint), bool(self.data or self.budget)
        source = Source(checkpoint, torch.float32 if computes else stored, _CPU)
        if self.budget or isinstance(self.scheme, Mapping) or self.format is registry.ONE_FILE:
            self.estimate(source.model, checkpoint.float_dtypes()[0])  # it refuses before reading
        # `save` narrows what it can of a float32 model, and so the budget must see the values.
        budget = self.budget and replace(self.budget, dtype=stored if stored.itemsize < 4 else None)
        request = self.scheme, self._skip(source.model), self.head, self.data, options, self.table
        model = assemble(source, _storage(), *request, budget, self.method)
        if self.format is registry.ONE_FILE:
            _narrow_scales(model)
        if self.format is registry.UNQUANTIZED:  # only float32 holds every dequantized value
            return model.float()
        return model.to(stored) if computes else model


def _narrow_scales(model: nn.Module) -> None:
    """GGUF's scales are float16, below whose range those of an untrained row may lie."""
    layers = (m.head if isinstance(m, Embedding) else m for m in model.modules())
    for layer in [layer for layer in layers if isinstance(layer, Linear)]:
        weight, dtype = layer.unpack(), layer.spec.dtype
        if (narrow := as_counted(weight, dtype, registry.ONE_FILE)) is not weight:
            layer._place(narrow, dtype)


def outline(path: str, hub: Hub, ignore: Sequence[str]) -> tuple[nn.Module, torch.dtype]:
    """A float checkpoint's skeleton and dtype. From the hub, it fetches the config alone."""
    if os.path.exists(os.path.expanduser(path)):
        checkpoint = Checkpoint(path, ignore=ignore)
        stored = _float_dtype(checkpoint)
        return Source(checkpoint, stored, _CPU).model, checkpoint.float_dtypes()[0]
    file = locate_config(path, hub)
    settings = read_json(file)
    if "quantization_config" in settings:
        raise UsageError(f"{path} is already quantized. Start from the float model.")
    return _from_config(settings, file)


def skeleton_of(path: str, hub: Hub) -> nn.Module:
    """The empty float model of any checkpoint. Only one with no config is opened whole."""
    local = Path(path).expanduser()
    if (local.exists() or ":" in path) and not (local / CONFIG).is_file():
        model: nn.Module = Source(Checkpoint(path, hub=hub), torch.float32, _CPU).model
        return model
    settings = read_json(file := locate_config(path, hub))
    return _from_config({k: v for k, v in settings.items() if k != "quantization_config"}, file)[0]


def _from_config(settings: dict[str, Any], file: Path) -> tuple[nn.Module, torch.dtype]:
    check_limits(settings, file)
    config = make_config(settings, file)
    stored = config.dtype if config.dtype in FLOATS else torch.float32
    return skeleton.build(
        skeleton.choose_class(config, None), config, stored, _MOST_TENSORS
    ), stored


def _float_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """The dtype that holds a checkpoint exactly. It raises for one that cannot be quantized."""
    if checkpoint.format is not None:
        raise UsageError(
            f"{checkpoint.location} is already quantized ({checkpoint.format.name}), and rounding "
            "twice would add error. Start from the float model, or use `qbackends convert`."
        )
    _refuse_adapter(checkpoint)
    return _exact_dtype(checkpoint)


def convert(checkpoint: Checkpoint, dtype: torch.dtype | None = None) -> Any:
    """The model, with every stored value intact; or an error that says what would be lost.

    ``dtype`` is for a float result, which has no use for the scales of activations or a cache.
    """
    _refuse_adapter(checkpoint)
    source = Source(checkpoint, dtype or _exact_dtype(checkpoint), _CPU)
    if dropped := source.match.dropped + ([] if dtype else source.match.cache_scales):
        raise CheckpointError(
            f"Converting would lose {len(dropped)} tensors that {type(source.model).__name__} does "
            f"not use, such as '{dropped[0]}'. To drop them, name them with --ignore."
        )
    if ACTIVATIONS in checkpoint.notes and not dtype:
        raise CheckpointError(
            "Converting would lose this checkpoint's activation quantization. To keep its weights "
            "alone, use --format float, or qbackends.load and then qbackends.save."
        )
    model = assemble(source, _storage())
    unpacked = any(float_reason(m) == restoring.UNPACKED for m in model.modules())
    if unpacked and not dtype:
        model = assemble(Source(checkpoint, torch.float32, _CPU), _storage())
    return model


def save_beside(
    model: Any, checkpoint: Checkpoint, out: Path, format: WritableFormat | None
) -> str:
    """Save ``model``, with the other files of the checkpoint that it came from."""
    if format is registry.ONE_FILE or checkpoint.location.is_file():  # it holds its tokenizer
        return save_with(model, out, format)
    entries, model_type = checkpoint.entries.values(), checkpoint.config.get("model_type")
    files = checkpoint.container.companions(entries, model_type, out.expanduser())
    copied = [name for name, goes in files.items() if goes]
    add_files = partial(companions.copy, checkpoint.location, copied, out.expanduser())
    written = save_with(model, out, format, add_files)
    if left := [name for name, goes in files.items() if not goes]:
        warn(
            f"These were taken for other forms of the model in {checkpoint.location}, or for the "
            f"state of its training, and were not copied: {', '.join(left)}."
        )
    if _has_tokenizer(out) and not _has_tokenizer(checkpoint.location):
        warn(
            f"{checkpoint.location} has no tokenizer, so the one in {out} was kept. "
            "Replace it if it belongs to another model."
        )
    return written


def _has_tokenizer(folder: Path) -> bool:
    return any(map(TOKENIZER.fullmatch, os.listdir(folder.expanduser())))


def _refuse_adapter(checkpoint: Checkpoint) -> None:
    if UNAPPLIED_ADAPTER in checkpoint.notes:
        raise CheckpointError(
            f"{checkpoint.location} holds a PEFT adapter beside its weights, which the result "
            "would lack. Merge it first with merge_and_unload(), or give the path of the weights "
            "file to take the base model alone."
        )


def _storage() -> Selector:
    """The reference backend keeps the canonical tensors, so saving unpacks nothing."""
    return Selector("reference")


def _exact_dtype(checkpoint: Checkpoint) -> torch.dtype:
    return reduce(torch.promote_types, checkpoint.float_dtypes())


def _check_scheme(format: WritableFormat, scheme: Scheme) -> None:
    """Refuse now a scheme that ``format`` would refuse after all the work."""
    spec = LayerSpec(scheme, 256 * min(scheme.group_size or 1, 4096), 32, _CPU, torch.float32)
    layer = LayerInfo("", "", scheme, spec.in_features, 32, partial(samples.random_weight, spec))
    if cause := registry.unsupported(format, [scheme]) or format.layer_refusal(layer):
        raise CheckpointError(f"The format '{format.name}' cannot be used: {cause}.")
