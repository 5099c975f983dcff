"""``save``: write a model exactly, in a format that other tools open where one can hold it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import nn

from ..errors import CheckpointError, Error, QuantWarning, UsageError, describe
from ..formats import Contents, Format
from ..integrations import peft
from ..model import adopt
from ..model.mark import is_quantized
from ..model.plan import find_heads, module_names
from ..nn.experts import Experts
from ..nn.joined import Joined
from ..nn.linear import Linear
from ..nn.scaled import Scaled
from . import config_limits, export, native, portability, skeleton, vllm
from .checkpoint import FORMATS, Checkpoint, format_named
from .containers.atomic import is_weights, replacing
from .containers.jsonfile import read_json
from .containers.writing import is_pretrained, narrowed_floats, write_settings, write_tensors
from .matching import Layout
from .originals import DEQUANTIZED, is_float_original, rounded_layers
from .portability import Unfit

FLOAT = "float"
WRITABLE = (*(name for name, layout in FORMATS.items() if layout.encode), FLOAT)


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
            they cannot hold; "qbackends", which holds any; or "float", an ordinary checkpoint of
            the dequantized weights in the model's dtype. None takes a shared quantized format if
            it can. A file that vLLM would refuse gets a warning, unless "qbackends" was named.
        tokenizer: a tokenizer or processor, to save beside the model, in place of an older one.
    """
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise UsageError(f"tokenizer= takes a tokenizer, not a {type(tokenizer).__name__}.")
    return write(model, path, format, getattr(tokenizer, "save_pretrained", None))


def parse_format(name: str | None) -> str | None:
    """The name of the format that a caller asked for, as we spell it."""
    if name is None:
        return None
    word = name.strip().lower() if isinstance(name, str) else ""
    word = layout.name if (layout := format_named(word)) else word
    if word not in WRITABLE:
        raise UsageError(f"Cannot write the format {name!r}. Use one of {', '.join(WRITABLE)}.")
    return word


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
    if wrapped := [name for name, module in modules.items() if peft.is_wrapper(module)]:
        raise CheckpointError(
            f"Cannot save: '{wrapped[0]}' has an adapter. Save the adapter alone with PEFT's "
            "save_pretrained, or merge it exactly: qbackends.dequantize(model).merge_and_unload()."
        )
    layers = {name: module for name, module in modules.items() if isinstance(module, Linear)}
    if named == FLOAT:
        adopt.refuse_foreign(model, "Cannot save as floats")
    if is_float_original(model, folder, writes_floats=named == FLOAT or not layers):
        raise UsageError(
            f"Saving to {folder} would replace the float model that this one was made from, or one "
            "much like it, and rounding cannot be undone. Give another folder, or delete the float "
            "weights first."
        )
    if _has_foreign_config(folder):
        raise UsageError(
            f"Saving to {folder} would replace its config.json, which is not a model's. "
            "Give another folder, or move that file."
        )
    for name in [named] if named else _candidates(model, layers):
        try:
            _write_as(model, layers, name, folder, add_files)
        except Unfit as error:
            if named:
                raise CheckpointError(_refusal(name, error)) from None
        except (OSError, SafetensorError) as error:
            if isinstance(error, Error):
                raise
            raise _failure(folder, error) from error
        else:
            break
    if layers and named != native.NAME:
        _warn_for_vllm(model, layers, name, folder)
    return name


def _has_foreign_config(folder: Path) -> bool:
    try:
        keys = {key.strip().lower() for key in read_json(folder / "config.json")}
    except CheckpointError:  # there is none, or a damaged one
        return False
    is_models = not keys.isdisjoint({"model_type", "architectures", "quantization_config"})
    return bool(keys) and not is_models and not any(map(is_weights, folder.glob("*")))


def _refusal(name: str, error: Unfit) -> str:
    text = f"The format '{name}' cannot hold this model: {error}. "
    if name != FLOAT:
        text += (
            "For another scheme or skip=, start again from the float model; or, at the cost of a "
            "second rounding, call qbackends.dequantize(model) and then qbackends.apply. "
        )
    return f"{text}The format '{native.NAME}' holds any model exactly."


def _failure(folder: Path, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"Cannot save to {folder} ({describe(error)}). What was there is unchanged."
    )


def _candidates(model: nn.Module, layers: dict[str, Linear]) -> list[str]:
    """GPTQ comes first, but it holds several schemes only by repeating scales."""
    if not is_pretrained(model):
        return [native.NAME]
    if not layers and any(isinstance(m, Experts | Joined | Scaled) for m in model.modules()):
        return [FLOAT, native.NAME]  # it was dequantized while it had an adapter
    uniform = len({layer.scheme for layer in layers.values()}) == 1
    names = ["gptq", "compressed-tensors"][:: 1 if uniform else -1]
    return [*names, "bitsandbytes", "awq", native.NAME]


def _write_as(
    model: nn.Module,
    layers: dict[str, Linear],
    name: str,
    folder: Path,
    add_files: Callable[[Path], object] | None,
) -> None:
    layout: Format | None = FORMATS.get(name)
    shared = None
    if layout is None:
        tensors = export.float_tensors(model)
    elif layout is native.FORMAT:
        tensors = export.native_tensors(model)
    else:
        shared = export.SharedExport(model, layout, portability.check(model, layers, name))
        tensors = shared.tensors()
    with replacing(folder) as stage:
        try:
            if add_files is not None:
                add_files(stage)
        except Exception as error:  # the tokenizers library raises a bare Exception
            raise _failure(folder, error) from error
        metadata = DEQUANTIZED if (layout is None or not layers) and rounded_layers(model) else {}
        write_tensors(stage, narrowed_floats(model, tensors) if layers else tensors, metadata)
        settings = None if shared is None else shared.settings()
        if settings and name == "compressed-tensors" and _is_encoder(model, stage, folder):
            # transformers would unpack in a hook on the model, which sentence-transformers skips.
            settings |= {"dequantize": True, "run_compressed": False}
        if layout is native.FORMAT and layout.describe and is_quantized(model):
            settings = layout.describe(Contents({}))
        write_settings(stage, model, settings, is_pretrained(model) and export.is_untied(model))
        try:
            _check_reopens(model, layers, name, stage)
        except Unfit as error:
            if shared is not None:
                raise
            _refuse_or_warn(model, folder, error)


def _is_encoder(model: Any, *folders: Path) -> bool:
    """Whether the model may be opened to embed or to rank texts."""
    is_pipeline = any((folder / "modules.json").exists() for folder in folders)
    return is_pipeline or (is_pretrained(model) and not model.can_generate())


def _check_reopens(model: Any, layers: dict[str, Linear], name: str, stage: Path) -> None:
    """Readers build the model from its config, so the files must fit that model."""
    known = type(model).__module__.startswith("transformers.")
    if not known or not hasattr(model, "_get_dtype_plan"):  # `load` needs transformers 5.1
        return
    try:
        checkpoint = Checkpoint(stage)
        config = skeleton.make_config(checkpoint.config, checkpoint.config_file)
        config_limits.check(config.to_dict(), checkpoint.config_file)
        twin = skeleton.build(type(model), config, model.dtype, len(checkpoint.entries))
        Layout(checkpoint, twin)
        skeleton.load_generation_config(twin, stage)
    except Exception as error:  # a family's constructor may raise anything at an edited config
        text = str(error) if isinstance(error, Error) else describe(error)
        cause = text.replace(f"{stage}{os.sep}", "").split(". ")[0].rstrip(".")
        raise Unfit(f"the files would not reopen ({cause})") from None
    portability.check_classes(twin, layers, name)


def _refuse_or_warn(model: nn.Module, folder: Path, error: Unfit) -> None:
    """A model that differs from its config opens only with ``model=``. It replaces nothing."""
    text = f"This {type(model).__name__} and its settings do not fit together: {error}."
    remedy = "Correct model.config or model.generation_config, as with num_hidden_layers"
    if any(map(is_weights, folder.glob("*"))):
        raise CheckpointError(
            f"{text} The checkpoint in {folder} is unchanged. {remedy}, or save to a new folder."
        )
    warnings.warn(
        f"{text} {remedy} and save again; or open {folder} with qbackends.load(..., model=), "
        "given a float model that has been changed in the same way.",
        QuantWarning,
        stacklevel=5,
    )


def _warn_for_vllm(model: Any, layers: dict[str, Linear], name: str, folder: Path) -> None:
    if not is_pretrained(model) or model.config.is_encoder_decoder:  # vLLM runs almost none
        return
    if (cause := vllm.objection(model, layers, name)) is None:
        return
    heads = find_heads(module_names(model))
    body = {key: layer for key, layer in layers.items() if not (layer in heads or layer._tied)}
    remedy = f"It takes the format '{FLOAT}', at full size."
    if portability.is_shareable(model, body):
        remedy += " For a small file, use the scheme 'int4-g32-sym', head=None and no format."
    for kept in (layers, body):
        if other := _first_for_vllm(model, kept):
            how = "" if kept is layers else " with a float head (head=None, or --head float)"
            remedy = f"It takes this model{how} in the format '{other}'."
            break
    warnings.warn(
        f"vLLM will not open {folder}, which is in the format '{name}': {cause}. {remedy}",
        QuantWarning,
        stacklevel=4,
    )


def _first_for_vllm(model: nn.Module, layers: dict[str, Linear]) -> str | None:
    for name in ("compressed-tensors", "gptq", "awq"):
        if portability.holds(model, layers, FORMATS[name]) and not vllm.objection(
            model, layers, name
        ):
            return name
    return None
