"""Write a GGUF file a tensor at a time, and put it in place in one step."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....progress import track
from .header import ARRAY, STRING, need_gguf

_TYPES = {str: STRING, bool: 7, int: 4, float: 6}
_ITEM_TYPES = _TYPES | {int: 5}


class Stored(NamedTuple):
    """A tensor to write. ``read`` gives the tensors whose bytes, one after another, are its own."""

    name: str
    shape: tuple[int, ...]
    type: str
    read: Callable[[], Sequence[Tensor]]


def write(
    file: Path,
    values: Mapping[str, Any],
    types: Mapping[str, tuple[int, ...]],
    tensors: Sequence[Stored],
) -> None:
    """``types`` has those of the values that came from another file."""
    gguf = need_gguf()
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{file.name}.", dir=file.parent) as folder:
        new = Path(folder, file.name)
        with closing(gguf.GGUFWriter(new, values["general.architecture"])) as writer:
            for key, value in values.items():
                if key != "general.architecture" and value != []:
                    kinds = map(gguf.GGUFValueType, types.get(key) or _types_of(value))
                    writer.add_key_value(key, value, *kinds)
            for tensor in tensors:
                kind = gguf.GGMLQuantizationType[tensor.type]
                shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
                size = int(np.prod(shape))
                writer.add_tensor_info(tensor.name, shape, np.dtype(np.uint8), size, kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for tensor in track(tensors, "Saving", "tensor"):
                parts = [part.contiguous().flatten().view(torch.uint8) for part in tensor.read()]
                writer.write_tensor_data(torch.cat(parts).numpy())
        with new.open("rb+") as stream:
            os.fsync(stream.fileno())
        new.replace(file)


def _types_of(value: Any) -> tuple[int, ...]:
    return (ARRAY, _ITEM_TYPES[type(value[0])]) if type(value) is list else (_TYPES[type(value)],)
