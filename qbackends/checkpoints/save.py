"""``save``: write a model exactly, in a format that other tools open where one can hold it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor, nn

from ..errors import CheckpointError, Error, UsageError, describe, warn
from ..formats import Contents, WritableFormat, registry
from ..formats.own import OwnFormat
from ..formats.registry import FALLBACK, ONE_FILE, UNQUANTIZED
from ..integrations import diffusers, peft, pretrained_saving, pytorch
from ..integrations.pretrained import is_pretrained
from ..model import adopt, budget
from ..model.plan import REMARK
from ..model.size import is_wide, narrow_dtype
from ..nn.embedding import Embedding
from ..nn.linear import Linear
from ..weight import fits
from . import originals, saving_gguf
from .checkpoint import Checkpoint
from .containers import atomic, writing
from .containers.gguf.reading import is_gguf
from .describing import contents_of, rebuild
from .stored_model import StoredModel
from .tokenizer import origin_file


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
            For a model that was given a size, None is the format that the size was counted in.
            "gguf" writes one file for llama.cpp, and a ``path`` that ends in ".gguf" implies it.
            Plugins may add other formats.
        tokenizer: a tokenizer or processor, to save beside the model, in place of an older one.
            A save to or from a GGUF file gets the one that the model came with by default.
    """
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise UsageError(f"tokenizer= takes a tokenizer, not a {type(tokenizer).__name__}.")
    if not isinstance(model, nn.Module) or not isinstance(path, str | os.PathLike):
        raise UsageError("save takes a torch.nn.Module, and then the path of a folder.")
    return save_with(model, Path(path), format_for(Path(path), format), tokenizer=tokenizer)


def format_for(path: Path, name: str | None) -> WritableFormat | None:
    """The format that a caller has named, in so many words or by the suffix of a new file."""
    if name is None and is_gguf(path) and not path.is_dir():
        return registry.ONE_FILE
    return None if name is None else registry.writable(name)


def save_with(
    model: nn.Module,
    path: Path,
    named: WritableFormat | None,
    add_files: Callable[[Path], object] | None = None,
    tokenizer: Any = None,
) -> str:
    """``save``, with a function that puts more files in the new folder."""
    model, path = pytorch.uncompiled(model), path.expanduser()
    counted, limit = budget.noted(model) or (None, None)
    written = _save(model, path, named or counted, add_files, tokenizer)
    if counted is not None and limit is not None and written != UNQUANTIZED.name:
        place = saving_gguf.file_for(path) if written == ONE_FILE.name else path
        if (nbytes := Checkpoint(place).tensor_bytes) > limit:
            warn(
                f"The tensors in {place} take {nbytes:,} bytes, for a size of {limit:,}. "
                f"That was counted in the format '{counted.name}', and in the dtype that the model "
                "had then. For another format, quantize the float model with save_as=.",
                stacklevel=3,
            )
    return written


def _save(
    model: nn.Module,
    folder: Path,
    named: WritableFormat | None,
    add_files: Callable[[Path], object] | None,
    tokenizer: Any,
) -> str:
    if tokenizer is None and named is not ONE_FILE and (source := origin_file(model)):
        try:  # there are no files that the user could copy
            tokenizer = source.tokenizer()
        except CheckpointError as error:
            warn(f"{folder} gets no tokenizer. {error}")
    add_files = getattr(tokenizer, "save_pretrained", add_files)
    if folder.exists() and not folder.is_dir() and not (named is ONE_FILE and is_gguf(folder)):
        raise CheckpointError(f"Cannot save to {folder}: it is a file. Give a folder.")
    if wrapped := [name for name, module in model.named_modules() if peft.is_wrapper(module)]:
        raise CheckpointError(
            f"Cannot save: '{wrapped[0]}' has an adapter. Save the adapter alone with PEFT's "
            "save_pretrained, or merge it exactly: qbackends.dequantize(model).merge_and_unload()."
        )
    if named is ONE_FILE:
        return _save_file(model, saving_gguf.file_for(folder), tokenizer)
    if named is UNQUANTIZED and diffusers.is_model(model):
        raise CheckpointError(
            f"diffusers would not open the format '{UNQUANTIZED.name}'. For a float checkpoint, "
            "call qbackends.dequantize(model).save_pretrained(folder)."
        )
    if named is UNQUANTIZED:
        adopt.refuse_foreign(model, "Cannot save as floats")
    writes_floats = named is UNQUANTIZED or not any(
        isinstance(module, Linear | Embedding) for module in model.modules()
    )
    originals.protect(model, folder, writes_floats)

    stored_model = StoredModel(model)
    for_shared = is_pretrained(model) if named is None else not isinstance(named, OwnFormat)
    contents = contents_of(stored_model, for_shared)
    format = _choose(named, contents)
    metadata = originals.DEQUANTIZED if writes_floats and originals.rounded_layers(model) else {}
    try:
        _write(stored_model, contents, format, folder, add_files, metadata)
    except (OSError, SafetensorError) as error:
        if isinstance(error, Error):
            raise
        raise _failure(folder, error) from error
    # vLLM runs almost no encoder-decoder, in any format.
    may_serve = is_pretrained(model) and not stored_model.model.config.is_encoder_decoder
    if may_serve and contents.layers and named is not FALLBACK:
        _warn_for_vllm(contents, format, folder)
    return format.name


def _save_file(model: nn.Module, file: Path, tokenizer: Any) -> str:
    adopt.refuse_foreign(model, "Cannot save as GGUF")
    stored = StoredModel(model)
    contents = contents_of(stored, for_shared=False)
    # A layer that was widened as it was read is copied from its file, whatever its scheme.
    own = (layer for layer in contents.layers if REMARK not in vars(stored.modules[layer.name]))
    _choose(ONE_FILE, replace(contents, layers=tuple(own)))
    try:
        saving_gguf.save(model, file, tokenizer)
    except CheckpointError as error:
        raise CheckpointError(
            f"The format '{ONE_FILE.name}' cannot hold this model: {str(error).rstrip('.')}. "
            f"The format '{FALLBACK.name}' holds any model exactly."
        ) from None
    except OSError as error:
        raise _failure(file, error) from error
    return ONE_FILE.name


def _choose(named: WritableFormat | None, contents: Contents) -> WritableFormat:
    """The format that was named, or else the first candidate that can hold the model."""
    for format in [named] if named else registry.candidates(contents):
        if (cause := registry.refusal(format, contents)) is None:
            return format
    text = f"The format '{format.name}' cannot hold this model: {cause}."
    if not isinstance(format, OwnFormat):
        text += (
            " For another scheme or skip=, start again from the float model; or, at the cost of a "
            "second rounding, call qbackends.dequantize(model) and then qbackends.apply."
        )
        if other := next(
            (f for f in registry.shared(contents) if not registry.refusal(f, contents)), None
        ):
            text += f" The format '{other.name}' holds this one as it is."
    if not registry.refusal(FALLBACK, contents):
        text += f" The format '{FALLBACK.name}' holds any model exactly."
    raise CheckpointError(text)


def _write(
    stored_model: StoredModel,
    contents: Contents,
    format: WritableFormat,
    folder: Path,
    add_files: Callable[[Path], object] | None,
    metadata: dict[str, str],
) -> None:
    """Fill a new container, and check it before it replaces the checkpoint in ``folder``."""
    model, tensors = stored_model.model, stored_model.tensors(format, contents)
    with atomic.replacing(folder) as new:
        try:
            if add_files is not None:
                add_files(new)
        except Exception as error:  # the tokenizers library raises a bare Exception
            raise _failure(folder, error) from error
        writing.write_tensors(
            new, _narrowed_floats(model, tensors) if contents.layers else tensors, metadata
        )
        # sentence-transformers opens any model that has this file as an encoder.
        if any((each / "modules.json").exists() for each in (folder, new)):
            contents = replace(contents, is_encoder=True)
        quantization = format.describe(contents)
        settings = pretrained_saving.model_settings(model, quantization, stored_model.is_untied())
        if format.settings_file and quantization:
            settings[format.settings_file] = quantization
        writing.write_settings(new, settings)
        try:
            if pretrained_saving.can_rebuild(model):
                rebuild(model, Checkpoint(new), settings.get("generation_config.json"))
        except CheckpointError as error:
            if not isinstance(format, OwnFormat):  # other tools would open it with random weights
                raise _failure(folder, error) from None
            _refuse_or_warn(model, folder, error)


def _failure(folder: Path, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"Cannot save to {folder} ({describe(error)}). What was there is unchanged."
    )


def _refuse_or_warn(model: nn.Module, folder: Path, error: CheckpointError) -> None:
    """A model that differs from its config opens only with ``model=``, so it replaces nothing."""
    text = f"This {type(model).__name__} and its settings do not fit together: {error}."
    remedy = "Correct model.config or model.generation_config, as with num_hidden_layers"
    if originals.has_weights(folder):
        raise CheckpointError(
            f"{text} The checkpoint in {folder} is unchanged. {remedy}, or save to a new folder."
        ) from None
    warn(
        f"{text} {remedy} and save again; or open {folder} with qbackends.load(..., model=), "
        "given a float model that has been changed in the same way.",
        stacklevel=6,
    )


def _warn_for_vllm(contents: Contents, format: WritableFormat, folder: Path) -> None:
    if cause := format.vllm_refusal(contents):
        warn(
            f"vLLM will not open {folder}, which is in the format '{format.name}': {cause}. "
            + _vllm_remedy(contents),
            stacklevel=5,
        )


def _vllm_remedy(contents: Contents) -> str:
    body = replace(contents, layers=tuple(layer for layer in contents.layers if not layer.is_head))
    for kept, how in ((contents, ""), (body, " with a float head (head=None, or --head float)")):
        for format in registry.shared(contents):
            if not registry.refusal(format, kept) and not format.vllm_refusal(kept):
                return f"It takes this model{how} in the format '{format.name}'."
    remedy = f"It takes the format '{UNQUANTIZED.name}', at full size."
    fits = all(layer.in_features % 32 == layer.out_features % 8 == 0 for layer in body.layers)
    if fits and not body.irregular_experts and not body.scaled_activations:
        remedy += " For a small file, use the scheme 'int4-g32-sym', head=None and no format."
    return remedy


def _narrowed_floats(
    model: nn.Module, tensors: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """A 16-bit checkpoint is run in float32 on a CPU. Its parameters are stored in 16 bits again,
    where that is exact."""
    dtype = narrow_dtype(model.parameters())
    for name, tensor in tensors:
        narrows = dtype is not None and is_wide(tensor) and fits(tensor, dtype)
        yield name, tensor.detach().to(dtype) if narrows else tensor
