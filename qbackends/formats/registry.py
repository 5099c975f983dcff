"""The list of formats, and the choice among them when a checkpoint is read or written."""

from __future__ import annotations

from collections.abc import Iterable

from ..errors import CheckpointError, UsageError
from ..scheme import Scheme
from . import (
    autoround,
    awq,
    bitsandbytes,
    chatglm,
    compressed_tensors,
    floats,
    fp8,
    gguf,
    gptq,
    mlx,
    modelopt,
    mxfp4,
    native,
)
from .base import Format, Settings, Shapes, ending_in
from .contents import Contents

FORMATS: tuple[Format, ...] = tuple(
    module.FORMAT
    for module in (
        *(compressed_tensors, gptq, awq, modelopt, fp8, mxfp4, mlx, gguf),
        *(chatglm, bitsandbytes, native, floats, autoround),
    )
)
"""Detection and advice take the first one that fits. ``save`` goes by ``Format.priority``."""

FALLBACK: Format = native.FORMAT
"""The format that holds any model."""

UNQUANTIZED: Format = floats.FORMAT
"""The format of a checkpoint that has no quantized layers."""

ONE_FILE: Format = gguf.FORMAT
"""The format that is written as a file, not a folder."""

READABLE = tuple(format for format in FORMATS if format.marks)
WRITABLE = tuple(format for format in FORMATS if format.writes)


def _find(name: str, among: Iterable[Format]) -> Format | None:
    return next((format for format in among if name in (format.name, *format.aliases)), None)


def writable(name: str) -> Format:
    """The format that a caller has asked to write."""
    found = _find(name.strip().lower(), WRITABLE) if isinstance(name, str) else None
    if found is None:
        known = ", ".join(format.name for format in WRITABLE)
        raise UsageError(f"Cannot write the format {name!r}. Use one of {known}.")
    return found


def labelled(settings: Settings) -> Format | None:
    """The format that the settings name, if they name one."""
    if settings.label is None:
        return None
    if (found := _find(settings.label, READABLE)) is None:
        raise CheckpointError(
            f"its format ('quant_method') is {settings.label!r}, which we do not read; we read "
            + ", ".join(format.name for format in READABLE)
        )
    return found


def detect(stored: Shapes, settings: Settings) -> Format | None:
    """The format of the stored tensors, or None for floats. A label counts if the tensors agree."""
    claimed = labelled(settings)
    if claimed is not None and ending_in(stored, *claimed.marks):
        return claimed
    return next((format for format in READABLE if format.detect(stored, settings)), None)


def candidates(contents: Contents) -> list[Format]:
    """The formats that ``save`` may choose by itself for a model, the best first."""
    priorities = {format: format.priority(contents) for format in WRITABLE}
    ranked = sorted(WRITABLE, key=lambda format: -priorities[format])
    return (
        [format for format in ranked if priorities[format]]
        if contents.is_pretrained
        else [FALLBACK]
    )


def unsupported(format: Format, schemes: Iterable[Scheme]) -> str | None:
    """Why ``format`` must not be asked about these schemes: it has not listed their features."""
    return next(filter(None, (scheme.unsupported(format.features) for scheme in schemes)), None)


def refusal(format: Format, contents: Contents) -> str | None:
    """Why ``format`` cannot hold a model, or None if it can."""
    schemes = (layer.scheme for layer in contents.layers)
    return unsupported(format, schemes) or format.refusal(contents)
