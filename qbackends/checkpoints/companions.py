"""The files that go with a model's weights: its tokenizer, licence, and other libraries' files."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

TEMPLATES = "additional_chat_templates"
"""The subfolder of a tokenizer's named chat templates."""

_ESSENTIAL = re.compile(
    r"(tokenizer|vocab|merges|special_tokens_map|added_tokens|chat_template|normalizer|tekken"
    rf"|(video_|pre)*processor_config|[^/]+(?=\.(model|spm|tiktoken)$)|LICENSE|NOTICE)[^/]*"
    rf"|{TEMPLATES}/.*"
)
_REWRITTEN = re.compile(r"(generation_|quantize_|quant_|quantization_)?config\.json")
# The same model in other forms, and the state of its training.
_COPIES = re.compile(
    r"((pytorch_|tf_|flax_|rust_|gptq_)?model|consolidated)([-.].*)?"
    r"\.(safetensors|bin|pth?|h5|msgpack|ot|ckpt.*)(\.index(\..+)?\.json)?"
    r"|[^/]*\.(gguf|ggml|tflite|mlmodel|onnx(_data|\.data)?)|openvino_[^/]*"
    r"|(optimizer|scheduler|scaler|rng_state|training_args)[^/]*\.(pt|pth|bin)"
    r"|(onnx|openvino|coreml|original|metal|runs|checkpoint-\d+|[^/]*\.(partial|mlpackage))/.*"
)


def is_essential(name: str) -> bool:
    """Whether a file, by its path in the folder, is a tokenizer's, a processor's or a licence."""
    return bool(_ESSENTIAL.fullmatch(name)) and not name.endswith(".py")


def is_companion(name: str) -> bool:
    """Whether a file is anything but the model's weights or settings, in whatever form."""
    hidden = any(part.startswith((".", "__pycache__")) for part in PurePosixPath(name).parts)
    return not (hidden or _REWRITTEN.fullmatch(name) or _COPIES.fullmatch(name))


def listed(folder: Path, without: Collection[Path]) -> list[str]:
    """The companions in ``folder``, but for these files and subfolders."""
    skipped, names = {path.resolve() for path in without}, []
    for parent, folders, files in os.walk(folder):
        here = Path(parent)
        folders[:] = [
            name
            for name in folders
            if (here / name).resolve() not in skipped
            and is_companion(f"{(here / name).relative_to(folder).as_posix()}/file")
        ]
        names += [
            (here / name).relative_to(folder).as_posix()
            for name in files
            if (here / name).resolve() not in skipped
        ]
    return [name for name in names if is_companion(name)]


def copy(source: Path, names: Iterable[str], out: Path, stage: Path) -> None:
    """Copy files into ``stage``, which will become ``out``. Documents that ``out`` has stay."""
    for name in names:
        is_read = is_essential(name) or name.endswith((".json", ".safetensors", ".bin", ".pt"))
        if is_read or not (out / name).exists():
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, stage / name)
