"""From one folder to another: quantize a float checkpoint, or convert a quantized one."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .. import samples
from ..errors import CheckpointError, QuantWarning, UsageError
from ..formats import Format, compressed_tensors
from ..interface import LayerSpec
from ..model import swap
from ..model.plan import make_plan, parse_head
from ..scheme import Scheme
from ..selection import Selector
from . import native, portability, restoring
from .assembly import assemble
from .checkpoint import FORMATS, UNAPPLIED_ADAPTER, Checkpoint
from .containers import companions
from .containers.atomic import TOKENIZER
from .containers.jsonfile import read_json
from .save import FLOAT, write
from .source import Source

_CPU = torch.device("cpu")


def quantize(
    checkpoint: Checkpoint,
    scheme: str | None,
    format: str | None,
    skip: Sequence[str],
    head: str | None,
    calibration: str | Path | None,
    options: dict[str, Any],
) -> Any:
    """The quantized model, planned so that ``format`` can hold it. ``head`` may be "float"."""
    if checkpoint.format is not None:
        raise UsageError(
            f"{checkpoint.folder} is already quantized ({checkpoint.format.name}), and rounding "
            "twice would add error. Start from the float model, or use `qbackends convert`."
        )
    _refuse_adapter(checkpoint)
    layout = FORMATS.get(format or "")
    is_shared = layout not in (None, native.FORMAT)
    scheme = scheme or _default_scheme(layout, calibration is not None)
    head = head or ("float" if is_shared else "int8")
    chosen = parse_head(head)
    if layout is not None:
        _try_scheme(layout, Scheme.parse(scheme))
    stored = _exact_dtype(checkpoint)
    source = Source(checkpoint, torch.float32 if calibration else stored, _CPU)
    if layout is not None and layout.name in portability.BLOCKS_ONLY:
        names = [target.name for target in make_plan(source.model, scheme, skip, None).targets]
        skip = [*skip, *portability.outside_blocks(names)]
    model = assemble(source, _storage(), scheme, skip, chosen, calibration, options)
    if format == FLOAT:  # only float32 holds every dequantized value
        return model.float()
    return model.to(stored) if calibration else model


def convert(checkpoint: Checkpoint, dtype: torch.dtype | None = None) -> Any:
    """The model, with every stored value intact; or an error that says what would be lost.

    ``dtype`` is for a float result, which has no use for the scales of activations or a cache.
    """
    _refuse_adapter(checkpoint)
    source = Source(checkpoint, dtype or _exact_dtype(checkpoint), _CPU)
    if dropped := source.layout.dropped + ([] if dtype else source.layout.cache_scales):
        raise CheckpointError(
            f"Converting would lose {len(dropped)} tensors that {type(source.model).__name__} does "
            f"not use, such as '{dropped[0]}'. To drop them, name them with --ignore."
        )
    if compressed_tensors.ACTIVATIONS in checkpoint.notes and not dtype:
        raise CheckpointError(
            "Converting would lose this checkpoint's activation quantization. To keep its weights "
            "alone, use --format float, or qbackends.load and then qbackends.save."
        )
    model = assemble(source, _storage())
    unpacked = any(swap.float_reason(m) == restoring.UNPACKED for m in model.modules())
    if unpacked and not dtype:
        model = assemble(Source(checkpoint, torch.float32, _CPU), _storage())
    return model


def write_beside(model: Any, checkpoint: Checkpoint, out: Path, format: str | None) -> str:
    """Save ``model``, with the other files of the checkpoint that it came from."""
    files = _other_files(checkpoint, out.expanduser())
    copied = [name for name, goes in files.items() if goes]
    add_files = partial(companions.copy, checkpoint.folder, copied, out.expanduser())
    written = write(model, out, format, add_files)
    if left := [name for name, goes in files.items() if not goes]:
        warnings.warn(
            f"These were taken for other forms of the model in {checkpoint.folder}, or for the "
            f"state of its training, and were not copied: {', '.join(left)}.",
            QuantWarning,
            stacklevel=2,
        )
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


def _other_files(checkpoint: Checkpoint, out: Path) -> dict[str, bool]:
    """The files beside the weights and their settings, and whether each goes with the model."""
    folder, kind = checkpoint.folder, checkpoint.config.get("model_type")
    if not checkpoint.is_folder:
        names = [*folder.glob("*"), *folder.glob(f"{companions.TEMPLATES}/*")]
        found = [file.relative_to(folder).as_posix() for file in names if file.is_file()]
        return dict.fromkeys(filter(companions.is_essential, found), True)

    def is_copy(path: Path) -> bool:
        with suppress(CheckpointError):  # it has no config, or another library's
            if kind is not None and read_json(path / "config.json").get("model_type") == kind:
                return True
        return path.resolve() == out.resolve()

    read = {entry.file.name for entry in checkpoint.entries.values()}
    files = companions.listed(folder, is_copy)
    return {n: goes for n, goes in files if n not in read and not n.endswith(".index.json")}
