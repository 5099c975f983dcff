"""From one folder to another: quantize a float checkpoint, or convert a quantized one."""

from __future__ import annotations

import os
import shutil
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .. import planning, samples, surgery
from ..errors import CheckpointError, QuantWarning, UsageError
from ..formats import Format, compressed_tensors
from ..interface import LayerSpec
from ..scheme import Scheme
from ..selection import Selector
from . import native, portability, restoring, saving
from .assembly import assemble
from .atomic import TOKENIZER
from .folder import TEMPLATES, is_companion
from .source import Source
from .stored import UNAPPLIED_ADAPTER, Checkpoint

_CPU = torch.device("cpu")


def quantize(
    checkpoint: Checkpoint,
    scheme: str | None,
    layout: Format | None,
    skip: Sequence[str],
    head: str | None,
    calibration: str | Path | None,
    options: dict[str, Any],
) -> Any:
    """The quantized model, planned so that ``layout`` can hold it. ``head`` may be "float"."""
    if checkpoint.format is not None:
        raise UsageError(
            f"{checkpoint.folder} is already quantized ({checkpoint.format.name}), and rounding "
            "twice would add error. Start from the float model, or use `qbackends convert`."
        )
    _refuse_adapter(checkpoint)
    is_shared = layout not in (None, native.FORMAT)
    scheme = scheme or _default_scheme(layout, calibration is not None)
    head = head or ("float" if is_shared else "int8")
    chosen = planning.parse_head(head)
    if layout is not None:
        _try_scheme(layout, Scheme.parse(scheme))
    stored = _exact_dtype(checkpoint)
    source = Source(checkpoint, torch.float32 if calibration else stored, _CPU)
    if layout is not None and layout.name in portability.BLOCKS_ONLY:
        names = [target.name for target in planning.plan(source.model, scheme, skip, None).targets]
        skip = [*skip, *portability.outside_blocks(names)]
    model = assemble(source, _storage(), scheme, skip, chosen, calibration, options)
    return model.to(stored) if calibration else model


def convert(checkpoint: Checkpoint) -> Any:
    """The model, with every stored value intact; or an error that says what would be lost."""
    _refuse_adapter(checkpoint)
    source = Source(checkpoint, _exact_dtype(checkpoint), _CPU)
    if dropped := source.layout.dropped:
        raise CheckpointError(
            f"Converting would lose {len(dropped)} tensors that {type(source.model).__name__} does "
            f"not use, such as '{dropped[0]}'. To drop them, name them with --ignore."
        )
    if compressed_tensors.ACTIVATIONS in checkpoint.notes:
        raise CheckpointError("Converting would lose this checkpoint's activation quantization.")
    model = assemble(source, _storage())
    if any(surgery.float_reason(module) == restoring.UNPACKED for module in model.modules()):
        model = assemble(Source(checkpoint, torch.float32, _CPU), _storage())
    return model


def write_beside(model: Any, checkpoint: Checkpoint, out: Path, layout: Format | None) -> str:
    """Save ``model``, with the tokenizer and the licence of the checkpoint that it came from."""
    name = layout.name if layout else None
    written = saving.write(model, out, name, partial(_copy_companions, checkpoint.folder))
    if _has_tokenizer(out) and not _has_tokenizer(checkpoint.folder):
        warnings.warn(
            f"{checkpoint.folder} has no tokenizer, so the one in {out} was kept. "
            "Replace it if it belongs to another model.",
            QuantWarning,
            stacklevel=2,
        )
    return written


def _has_tokenizer(folder: Path) -> bool:
    return any(map(TOKENIZER.fullmatch, os.listdir(folder.expanduser())))


def _refuse_adapter(checkpoint: Checkpoint) -> None:
    if UNAPPLIED_ADAPTER in checkpoint.notes:
        raise CheckpointError(
            f"{checkpoint.folder} holds a PEFT adapter beside its weights, which the result would "
            "lack. Merge it first with merge_and_unload(), or give the path of the weights file "
            "to take the base model alone."
        )


def _default_scheme(layout: Format | None, calibrated: bool) -> str:
    name = layout.name if layout else None
    if name == "bitsandbytes":
        return "nf4" if calibrated else "int8"
    return "int4" if calibrated or name in portability.BLOCKS_ONLY else "int8"


def _storage() -> Selector:
    """The reference backend keeps the canonical tensors, so saving unpacks nothing."""
    return Selector("reference")


def _exact_dtype(checkpoint: Checkpoint) -> torch.dtype:
    first, *others = checkpoint.float_dtypes()
    for dtype in others:
        first = torch.promote_types(first, dtype)
    return first


def _try_scheme(layout: Format, scheme: Scheme) -> None:
    """Refuse now what ``layout`` would refuse after all the work."""
    assert layout.encode is not None
    spec = LayerSpec(scheme, 32 * min(scheme.group_size or 1, 4096), 32, _CPU, torch.float32)
    try:
        layout.encode(samples.random_weight(spec))
    except CheckpointError as error:
        raise CheckpointError(f"The format '{layout.name}' cannot be used: {error}.") from None


def _copy_companions(source: Path, target: Path) -> None:
    for file in source.iterdir():
        if file.is_file() and is_companion(file.name):
            shutil.copyfile(file, target / file.name)
    if (source / TEMPLATES).is_dir():
        shutil.copytree(source / TEMPLATES, target / TEMPLATES, copy_function=shutil.copyfile)
