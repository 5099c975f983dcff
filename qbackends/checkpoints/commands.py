"""From one folder to another: quantize a float checkpoint, or convert a quantized one."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch

from .. import samples
from ..errors import CheckpointError, UsageError, warn
from ..formats import Format, LayerInfo, registry
from ..formats.base import ACTIVATIONS
from ..formats.shared import BlockFormat, SharedFormat
from ..interface import LayerSpec
from ..model.plan import float_reason, make_plan
from ..model.request import parse_head
from ..scheme import Scheme
from ..selection import Selector
from . import restoring
from .checkpoint import UNAPPLIED_ADAPTER, Checkpoint
from .containers import companions
from .containers.atomic import TOKENIZER
from .load import assemble
from .save import save_with
from .source import Source

_CPU = torch.device("cpu")


def quantize(
    checkpoint: Checkpoint,
    scheme: str | None,
    format: Format | None,
    skip: Sequence[str],
    head: str | None,
    calibration: str | Path | None,
    options: dict[str, Any],
    embedding: str | None = None,
) -> Any:
    """The quantized model, planned so that ``format`` can hold it. ``head`` may be "float"."""
    if checkpoint.format is not None:
        raise UsageError(
            f"{checkpoint.location} is already quantized ({checkpoint.format.name}), and rounding "
            "twice would add error. Start from the float model, or use `qbackends convert`."
        )
    _refuse_adapter(checkpoint)
    target = format or registry.FALLBACK
    scheme = scheme or target.default_scheme(calibration is not None)
    chosen = parse_head(head) if head else target.default_head
    _check_scheme(target, Scheme.parse(scheme))
    table = parse_head(embedding, "embedding") if embedding else None
    if target is registry.ONE_FILE and chosen is not None:
        _check_scheme(target, Scheme.parse(chosen))
        table = table if embedding else Scheme.parse(chosen)  # as in llama.cpp's own files
    if table is not None and isinstance(target, SharedFormat):
        raise UsageError(f"The format '{target.name}' keeps embeddings in float. Drop --embedding.")
    if table is not None:
        _check_scheme(target, table)
    stored = _exact_dtype(checkpoint)
    source = Source(checkpoint, torch.float32 if calibration else stored, _CPU)
    if isinstance(target, BlockFormat):
        names = [layer.name for layer in make_plan(source.model, scheme, skip, None).targets]
        skip = [*skip, *target.must_skip(names)]
    model = assemble(source, _storage(), scheme, skip, chosen, calibration, options, table)
    if format is registry.UNQUANTIZED:  # only float32 holds every dequantized value
        return model.float()
    return model.to(stored) if calibration else model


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


def save_beside(model: Any, checkpoint: Checkpoint, out: Path, format: Format | None) -> str:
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


def _check_scheme(format: Format, scheme: Scheme) -> None:
    """Refuse now a scheme that ``format`` would refuse after all the work."""
    spec = LayerSpec(scheme, 256 * min(scheme.group_size or 1, 4096), 32, _CPU, torch.float32)
    layer = LayerInfo("", "", scheme, spec.in_features, 32, partial(samples.random_weight, spec))
    if cause := registry.unsupported(format, [scheme]) or format.layer_refusal(layer):
        raise CheckpointError(f"The format '{format.name}' cannot be used: {cause}.")
