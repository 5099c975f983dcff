"""Write a checkpoint's files: tensors in shards, and the model's settings."""

from __future__ import annotations

import copy
import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from ...errors import CheckpointError
from ...weight import block_elements
from .finite import not_finite, spoils
from .jsonfile import write_json

SHARD_BYTES = 2_000_000_000
"""Also the most that a save holds in memory beside the model, but for one larger tensor."""

_STALE = ("quantization_config", "compression_config", "wbits", "groupsize", "quantization_bit")


def write_tensors(
    folder: Path, tensors: Iterable[tuple[str, Tensor]], metadata: dict[str, str]
) -> None:
    """``model.safetensors``, or numbered shards and their index."""
    shards: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    storages: set[int] = set()
    size = total = 0

    def flush() -> None:
        save_file(shard, folder / f"{len(shards)}.part", {"format": "pt"} | metadata)
        shards.append(list(shard))
        shard.clear()
        storages.clear()

    for name, tensor in tensors:
        if not isinstance(tensor, Tensor) or tensor.is_meta:
            raise CheckpointError(
                f"Cannot save '{name}': it is not a tensor with values. "
                "Load the model onto one device first."
            )
        if shard and size + tensor.nbytes > SHARD_BYTES:
            flush()
            size = 0
        tensor = tensor.detach().cpu().contiguous()
        if (found := not_finite(tensor)) and spoils(name, found):
            raise CheckpointError(
                f"Cannot save '{name}': it holds {found}, so the checkpoint would not open. "
                "Go back to earlier weights, or keep these with torch.save(model.state_dict(), f)."
            )
        storage = tensor.untyped_storage().data_ptr()
        shard[name] = tensor.clone() if storage in storages else tensor  # safetensors shares none
        storages.add(storage)
        size, total = size + tensor.nbytes, total + tensor.nbytes
    flush()
    names = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    for number, name in enumerate(names if len(shards) > 1 else ["model.safetensors"]):
        (folder / f"{number}.part").rename(folder / name)
    if len(shards) > 1:
        homes = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        write_json(folder / "model.safetensors.index.json", index)


def is_pretrained(model: nn.Module) -> bool:
    """Whether ``model`` is one of transformers', without importing that."""
    return any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__)


def narrowed_floats(
    model: nn.Module, tensors: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """A 16-bit checkpoint is run in float32 on a CPU. Its parameters are stored in 16 bits again.

    The largest float matrix says which dtype that was. A tensor is narrowed only if that is exact.
    """

    def fits(tensor: Tensor, dtype: torch.dtype) -> bool:
        parts = tensor.detach().flatten().split(block_elements(tensor.device))
        return all(torch.equal(part.to(dtype).float(), part) for part in parts)

    def is_wide(tensor: object) -> bool:
        return type(tensor) is nn.Parameter and tensor.dtype == torch.float32 and not tensor.is_meta

    matrices = [p for p in model.parameters() if is_wide(p) and p.ndim > 1]
    largest = max(matrices, key=Tensor.numel, default=None)
    halves = () if largest is None else (torch.bfloat16, torch.float16)
    dtype = next((half for half in halves if fits(largest, half)), None)  # type: ignore[arg-type]
    for name, tensor in tensors:
        narrows = dtype is not None and is_wide(tensor) and fits(tensor, dtype)
        yield name, tensor.detach().to(dtype) if narrows else tensor


def write_settings(
    folder: Path, model: Any, quantization: dict[str, Any] | None, untied: bool = False
) -> None:
    """Write ``model_settings`` to ``folder``."""
    settings = model_settings(model, quantization, untied)
    if quantization is not None and quantization["quant_method"] == "gptq":
        settings["quantize_config.json"] = quantization
    for name, values in settings.items():
        write_json(folder / name, values)
    for file in folder.glob("*.safetensors"):  # some releases write them for their owner alone
        shutil.copymode(folder / "config.json", file)


def model_settings(
    model: Any, quantization: dict[str, Any] | None, untied: bool = False
) -> dict[str, dict[str, Any]]:
    """The config, and the generation settings of a model that generates, by file name."""
    settings = {}
    values: dict[str, Any] = {}
    if is_pretrained(model):
        config = copy.deepcopy(model.config)
        for part in (config, config.get_text_config()):
            for key in (*_STALE, "_pre_quantization_dtype", "_is_quantized"):
                vars(part).pop(key, None)
            if untied:
                part.tie_word_embeddings = False
        values = json.loads(config.to_json_string())
        dtype = str(model.dtype).removeprefix("torch.")
        values |= {"architectures": [type(model).__name__], "dtype": dtype, "torch_dtype": dtype}
        _spell_for_old_readers(values)
        if model.can_generate() and model.generation_config is not None:
            settings["generation_config.json"] = json.loads(
                model.generation_config.to_json_string()
            )
    if quantization is not None:
        values["quantization_config"] = quantization
    return settings | {"config.json": values}


def _spell_for_old_readers(values: dict[str, Any]) -> None:
    """transformers 4 passes over ``rope_parameters`` in silence, and would use its defaults."""
    for value in values.values():
        if isinstance(value, dict) and "model_type" in value:
            _spell_for_old_readers(value)
    rope = values.get("rope_parameters")
    if not isinstance(rope, dict):
        return
    if (
        isinstance(local := rope.get("sliding_attention"), dict)
        and "gemma3" in values["model_type"]
    ):
        values["rope_local_base_freq"] = local["rope_theta"]
        values["rope_theta"] = rope["full_attention"]["rope_theta"]
        if rope["full_attention"]["rope_type"] != "default":
            values["rope_scaling"] = rope["full_attention"]
    if "rope_theta" not in rope:
        return
    is_neox = values["model_type"].startswith("gpt_neox")
    values.setdefault("rotary_emb_base" if is_neox else "rope_theta", rope["rope_theta"])
    if "partial_rotary_factor" in rope:
        key = "rotary_pct" if is_neox else "partial_rotary_factor"
        values.setdefault(key, rope["partial_rotary_factor"])
    if rope.get("rope_type", "default") != "default" or "mrope_section" in rope:
        values.setdefault("rope_scaling", rope)
