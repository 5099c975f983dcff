"""Build a skeleton: a transformers model whose stored tensors are on the meta device."""

from __future__ import annotations

import copy
import dataclasses
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import CheckpointError, UsageError, describe
from ..integrations import skeleton as internals
from ..integrations.pretrained import NAME_KEY
from . import remote_code
from .containers.jsonfile import read_json, unquoted
from .isolation import Isolated

COUNT_LIMIT = 10_000
"""The most layers, experts or the like that a config may claim."""
LABEL_LIMIT = 1_000_000
BUFFER_LIMIT = 1 << 30
"""The bytes that computed buffers, such as masks, may take beyond the size of the checkpoint."""

_COUNTS = ("layer", "layers", "experts", "blocks", "depth")
_AUTO_CLASSES = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")
_TEXT = ("id2label", "label2id", NAME_KEY, "transformers_version")


def need_transformers(minor: int = 1, what: str = "a checkpoint") -> Any:
    """The transformers module, which must be version 5.``minor`` or later to open ``what``."""
    try:
        import transformers
    except ImportError:
        found = "it is not installed"
    else:
        if tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, minor):
            return transformers
        found = f"this is {transformers.__version__}"
    raise UsageError(
        f"Opening {what} needs transformers 5.{minor} or later, and {found}. Run `pip install -U "
        "transformers`, or load the model yourself and call qbackends.apply(model)."
    )


def make_config(values: dict[str, Any], file: Path) -> Any:
    """transformers' config object for the contents of ``file``. Remote code never runs."""
    classes = need_transformers().CONFIG_MAPPING
    try:
        values = remote_code.translate(values)
        model_type = values.get("model_type")
        if not isinstance(model_type, str) or model_type not in classes:
            raise CheckpointError(
                f"transformers has no model type {model_type!r}, and remote code is never run. "
                "Upgrade transformers, or load the model yourself and call qbackends.apply(model)"
            )
        return classes[model_type].from_dict(_tidy(values, classes[model_type]))
    except Exception as error:
        cause = error if isinstance(error, CheckpointError) else describe(error)
        raise CheckpointError(f"{file} does not describe a model: {cause}.") from error


def _tidy(values: dict[str, Any], config_class: type | None) -> dict[str, Any]:
    """Repair what editing by hand leaves, such as "4" or 4.0 for 4, and keys in capitals.

    ``kind`` is the text of the config class's annotation for a key, where it has one.
    """
    fields = {}
    if config_class is not None and dataclasses.is_dataclass(config_class):
        fields = {field.name.lower(): field for field in dataclasses.fields(config_class)}
    result = {}
    for key, value in values.items():
        key = key.strip()
        field = fields.get(key.lower())
        if key.lower() != key and not any(key == known.name for known in fields.values()):
            key = field.name if field else key.lower() if key[0].isupper() else key
        kind = str(field.type) if field else ""
        if key in _TEXT:
            pass
        elif isinstance(value, dict):
            value = _tidy(value, getattr(config_class, "sub_configs", {}).get(key))
        elif isinstance(value, list):
            value = [unquoted(item) if "str" not in kind else item for item in value]
        elif "str" not in kind or "int" in kind or "float" in kind:
            value = unquoted(value)
        if isinstance(value, str) and key.endswith(("dtype", "_act", "_function", "rope_type")):
            value = value.strip().lower()
        kind = kind or (
            "int" if key.endswith(("_id", "_length", "_tokens", "top_k", "beams")) else ""
        )
        if type(value) is float and value.is_integer() and "int" in kind and "float" not in kind:
            value = int(value)
        if type(value) is int and "float" in kind and "int" not in kind:
            value = float(value)
        limit = LABEL_LIMIT if key == "num_labels" else COUNT_LIMIT
        if type(value) is int and value > limit and key.endswith((*_COUNTS, "num_labels")):
            raise CheckpointError(f"'{key}' is {value}, and the limit is {limit}")
        result[key] = value
    return result


def choose_class(config: Any, wanted: type | None) -> Any:
    """The class to build: ``wanted``, its choice if it is an Auto class, or the config's own."""
    transformers = need_transformers()
    if wanted is not None:
        if isinstance(wanted, type) and issubclass(wanted, transformers.PreTrainedModel):
            return wanted
        tables = [internals.classes_of(wanted)]
    else:
        names = config.architectures if isinstance(config.architectures, list) else []
        for name in names:
            found = getattr(transformers, str(name), None)
            if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
                return found
        tables = [getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in _AUTO_CLASSES]
        tables.append(transformers.MODEL_MAPPING)
    for table in tables:
        if type(config) in table:
            found = table[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise UsageError(
        f"No model class of {wanted or 'transformers'} takes a {type(config).__name__}. "
        "Pass a transformers model class as model=."
    )


def build(model_class: Any, config: Any, dtype: torch.dtype, tensors: int) -> Any:
    """A new skeleton. It may not have many more tensors than the checkpoint's ``tensors``."""
    with torch.device("meta"), Isolated(dtype, max_tensors=1000 + 8 * tensors):
        model = internals.construct(model_class, copy.deepcopy(config))
    return prepare(model, dtype)


def prepare(model: Any, dtype: torch.dtype) -> Any:
    """Make a skeleton of a model that was just constructed in ``dtype``, in place."""
    for module in model.modules():
        if hasattr(own := vars(module).get("config"), "sub_configs"):
            for part in (own, *(getattr(own, name, None) for name in own.sub_configs)):
                if part is not None:
                    part.dtype = dtype
    # torch.normal and torch.Tensor ignore the meta device, and only meta tensors get read.
    twins: dict[int, Tensor] = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        if not tensor.is_meta:
            twin = like(tensor, torch.empty_like(tensor, device="meta"))
            place(model, key, twins.setdefault(id(tensor), twin))
    for pattern in internals.float32_patterns(model, dtype):
        for key, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and re.search(pattern, key):
                tensor.data = tensor.data.float()
    return model.eval()


def place(model: nn.Module, name: str, tensor: Tensor) -> None:
    """Put ``tensor`` in the place of the model's parameter or buffer ``name``."""
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    if attribute in module._buffers:
        module._buffers[attribute] = tensor
    else:
        setattr(module, attribute, tensor)


def like(old: Tensor, values: Tensor) -> Tensor:
    """``values``, wrapped as a parameter if ``old`` is one."""
    return nn.Parameter(values, old.requires_grad) if isinstance(old, nn.Parameter) else values


def compute_buffers(model: Any, absent: Collection[str], device: torch.device, size: int) -> None:
    """Have the model compute the buffers that are never stored, and the constants ``absent``.

    ``size`` is the checkpoint's size in bytes. Parameters stay on the meta device.
    """
    state = model.state_dict(keep_vars=True)
    wanted = {
        name: buffer
        for name, buffer in model.named_buffers(remove_duplicate=False)
        if name not in state
    } | {name: state[name] for name in absent}
    if not wanted:
        return
    distinct = {id(tensor): tensor for tensor in wanted.values()}
    if sum(tensor.nbytes for tensor in distinct.values()) > BUFFER_LIMIT + size:
        largest = max(wanted, key=lambda name: wanted[name].nbytes)
        raise CheckpointError(
            f"it asks for '{largest}' of shape {list(wanted[largest].shape)}, and computed "
            f"buffers may take only {BUFFER_LIMIT >> 20} MiB more than the checkpoint does"
        )
    internals.mark_initialized(state.values())
    fresh = {
        key: like(old, torch.zeros_like(old, device="cpu") if old.is_meta else old)
        for key, old in distinct.items()
    }
    for name, old in wanted.items():
        place(model, name, fresh[id(old)])
    with torch.no_grad(), Isolated(torch.get_default_dtype()):
        internals.initialize(model)
    tensors = dict(model.named_buffers(remove_duplicate=False)) | model.state_dict(keep_vars=True)
    moved: dict[int, Tensor] = {}
    for name in wanted.keys() & tensors.keys():
        tensor = tensors[name]
        if tensor.is_floating_point() and not tensor.is_meta and bool(tensor.isnan().any()):
            raise CheckpointError(f"its settings make '{name}' NaN. Restore the published config")
        place(model, name, moved.setdefault(id(tensor), like(tensor, tensor.to(device))))


def initialize(model: Any, names: Collection[str], device: torch.device) -> None:
    """Give the tensors of a new head the random values that ``from_pretrained`` would."""
    state = model.state_dict(keep_vars=True)
    for name in names:
        place(model, name, like(state[name], torch.zeros_like(state[name], device=device)))
    with torch.no_grad():
        for path in dict.fromkeys(name.rpartition(".")[0] for name in names):
            internals.initialize_module(model, model.get_submodule(path))


def load_generation_config(model: Any, folder: Path) -> None:
    """Give ``model`` the folder's generation settings, if it has both."""
    file = folder / "generation_config.json"
    if model.can_generate() and file.is_file():
        values = _tidy(read_json(file), None)
        try:
            model.generation_config = type(model.generation_config).from_dict(values)
        except Exception as error:
            raise CheckpointError(f"{file} is not usable: {describe(error)}.") from error
