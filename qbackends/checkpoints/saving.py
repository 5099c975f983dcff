"""``save``: write a model exactly, in a format that other tools open where one can hold it."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import nn

from ..errors import CheckpointError, Error, UsageError
from ..formats import Contents, Format
from ..nn.linear import Linear
from . import native, portability, skeleton
from .atomic import replacing
from .export import SharedExport, native_tensors
from .layout import Layout
from .portability import Unfit
from .stored import FORMATS, Checkpoint, format_named
from .writing import is_pretrained, write_settings, write_tensors

WRITABLE = tuple(name for name, layout in FORMATS.items() if layout.encode)


def save(
    model: nn.Module,
    path: str | os.PathLike[str],
    format: str | None = None,
    *,
    tokenizer: Any = None,
) -> str:
    """Write ``model`` to the folder ``path``, and return the name of the format.

    No weight changes in any format. If the save fails or is killed, what was in ``path`` is still
    there; if it succeeds, it replaces an older checkpoint there and keeps every other file. It
    never replaces the float checkpoint that ``model`` was loaded from.

    Args:
        format: "gptq", "compressed-tensors", "awq" or "bitsandbytes", which refuse a model that
            they cannot hold; or "qbackends", which holds any. None takes a shared one if it can.
        tokenizer: a tokenizer or processor, to save beside the model, in place of an older one.
    """
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise UsageError(f"tokenizer= takes a tokenizer, not a {type(tokenizer).__name__}.")
    return write(model, path, format, getattr(tokenizer, "save_pretrained", None))


def parse_format(name: str | None) -> Format | None:
    """The format that a caller named."""
    layout = format_named(name) if isinstance(name, str) else None
    if name is not None and (layout is None or layout.encode is None):
        raise UsageError(f"Cannot write the format {name!r}. Use one of {', '.join(WRITABLE)}.")
    return layout


def write(
    model: nn.Module,
    path: str | os.PathLike[str],
    format: str | None,
    add_files: Callable[[Path], object] | None,
) -> str:
    """``save``, with a function that puts more files in the new folder."""
    if not isinstance(model, nn.Module) or not isinstance(path, str | os.PathLike):
        raise UsageError("save takes a torch.nn.Module, and then the path of a folder.")
    named, folder = parse_format(format), Path(path).expanduser()
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"Cannot save to {folder}: it is a file. Give a folder.")
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    modules = dict(model.named_modules(remove_duplicate=False))
    if wrapped := [name for name, module in modules.items() if "base_layer" in module._modules]:
        raise CheckpointError(
            f"Cannot save: '{wrapped[0]}' has an adapter. Save the adapter alone with PEFT's "
            "save_pretrained, or call merge_and_unload() first."
        )
    layers = {name: module for name, module in modules.items() if isinstance(module, Linear)}
    if layers and _is_float_original(model, folder):
        raise UsageError(
            f"Saving to {folder} would replace the float model that this one was made from, and "
            "rounding cannot be undone. Give another folder, or delete the float weights first."
        )
    for layout in [named] if named else _candidates(model, layers):
        try:
            _write_as(model, layers, layout, folder, add_files)
        except Unfit as error:
            if named:
                raise CheckpointError(
                    f"The format '{layout.name}' cannot hold this model: {error}. "
                    f"The format '{native.NAME}' holds any model exactly."
                ) from None
        except (OSError, SafetensorError) as error:
            if isinstance(error, Error):
                raise
            raise CheckpointError(
                f"Cannot save to {folder}: {error}. What was there is unchanged."
            ) from error
        else:
            break
    return layout.name


def _is_float_original(model: Any, folder: Path) -> bool:
    origin = model.config.name_or_path if is_pretrained(model) else ""
    try:
        return os.path.samefile(origin, folder) and Checkpoint(folder).format is None
    except (OSError, Error):  # a hub id, a new folder, or one that holds no checkpoint
        return False


def _candidates(model: nn.Module, layers: dict[str, Linear]) -> list[Format]:
    """GPTQ has the most readers, but holds several schemes only by repeating scales."""
    if not is_pretrained(model):
        return [native.FORMAT]
    uniform = len({layer.scheme for layer in layers.values()}) == 1
    names = ["gptq", "compressed-tensors"][:: 1 if uniform else -1]
    return [FORMATS[name] for name in (*names, "bitsandbytes", "awq", native.NAME)]


def _write_as(
    model: nn.Module,
    layers: dict[str, Linear],
    layout: Format,
    folder: Path,
    add_files: Callable[[Path], object] | None,
) -> None:
    export = None
    if layout is not native.FORMAT:
        export = SharedExport(model, layout, portability.check(model, layers, layout.name))
    with replacing(folder) as stage:
        if add_files is not None:
            add_files(stage)
        if export is None:
            assert layout.describe is not None
            write_tensors(stage, native_tensors(model))
            write_settings(stage, model, layout.describe(Contents({})) if layers else None)
        else:
            write_tensors(stage, export.tensors())
            write_settings(stage, model, export.settings())
            _check_reopens(model, layers, layout, stage)


def _check_reopens(model: Any, layers: dict[str, Linear], layout: Format, stage: Path) -> None:
    """Other tools build the model from its config, so the files must fit that model."""
    known = type(model).__module__.startswith("transformers.")
    if not known or not hasattr(model, "all_tied_weights_keys"):
        return
    try:
        checkpoint = Checkpoint(stage)
        config = skeleton.make_config(checkpoint.config, checkpoint.config_file)
        twin = skeleton.build(type(model), config, model.dtype, len(checkpoint.entries))
        Layout(checkpoint, twin)
    except Error as error:
        cause = str(error).replace(f"{stage}{os.sep}", "").rstrip(".")
        raise Unfit(f"the files would not reopen ({cause})") from None
    portability.check_classes(twin, layers, layout.name)
