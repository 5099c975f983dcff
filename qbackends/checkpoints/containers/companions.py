"""The files that go with a model's weights: its tokenizer, licence, and other libraries' files."""

from __future__ import annotations

import filecmp
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath

from ...errors import warn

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
    r"((pytorch_|tf_|flax_|rust_)?model|gptq_model[^/]*|consolidated)([-.](\d+|of|[bf][fp]\d\d))*"
    r"\.(safetensors|bin|pth?|h5|msgpack|ot|ckpt.*)(\.index(\..+)?\.json)?"
    r"|[^/]*\.(gguf|ggml|tflite|mlmodel)|[^/]*model[^/]*\.onnx(_data|\.data)?|openvino_[^/]*"
    r"|(optimizer|scheduler|rng_state|training_args)[^/]*\.(pt|pth|bin)"
    r"|(onnx|openvino|coreml|original|metal|runs|checkpoint-\d+|[^/]*\.(partial|mlpackage))/.*"
)
_PIPELINE = re.compile(
    r"(modules|sentence_\w+_config|config_sentence_transformers)\.json|\d+_\w+/.*"
)
"""The files of sentence-transformers. An older model's are replaced, as they would not fit."""


def is_essential(name: str) -> bool:
    """Whether a file, by its path in the folder, is a tokenizer's, a processor's or a licence."""
    return bool(_ESSENTIAL.fullmatch(name)) and not name.endswith(".py")


def is_companion(name: str) -> bool:
    """Whether a file is anything but the model's weights or settings, in whatever form."""
    hidden = any(part.startswith((".", "__pycache__")) for part in PurePosixPath(name).parts)
    return not (hidden or _REWRITTEN.fullmatch(name) or _COPIES.fullmatch(name))


def listed(
    folder: Path, is_copy: Callable[[Path], bool], within: tuple[Path, ...] = ()
) -> Iterator[tuple[str, bool]]:
    """The path of each visible file under ``folder``, and whether to copy it.

    A subfolder that is not copied is listed as one item. ``is_copy`` recognizes further files and
    subfolders that hold the model itself.
    """
    here, prefix = (within or (folder,))[-1], "".join(f"{part.name}/" for part in within)
    for path in sorted(here.iterdir()):
        name = prefix + path.name
        if path.name.startswith((".", "__pycache__")) or _REWRITTEN.fullmatch(name):
            continue
        if not path.is_dir():
            yield name, is_companion(name) and path.is_file() and not is_copy(path)
        elif here.resolve().is_relative_to(path.resolve()) or is_copy(path):  # a link may loop
            yield name, False
        elif is_companion(f"{name}/file"):
            yield from listed(folder, is_copy, (*within, path))
        else:
            yield name, False


def copy(source: Path, names: Iterable[str], out: Path, stage: Path) -> None:
    """Copy files into ``stage``, which will become ``out``. What the user has in ``out`` stays."""
    kept = []
    for name in names:
        if is_essential(name) or _PIPELINE.fullmatch(name) or not (out / name).exists():
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, stage / name)
        elif not filecmp.cmp(source / name, out / name, shallow=False):
            kept.append(name)
    if kept:
        warn(
            f"{out} has its own {', '.join(kept)}, so those of {source} were not copied. "
            "To have them, move the old ones away and run the command again."
        )
