"""Tensor files, checked when they are opened and read a tensor, or a few rows, at a time.

safetensors files are read with plain reads and not through that library, which maps them: mapped
pages count against a load's memory, and its errors do not say which tensor is damaged.
"""

from __future__ import annotations

import json
import math
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import CheckpointError, describe
from .base import Entry as Entry

HEADER_LIMIT = 100_000_000
_FETCH_AGAIN = "Copy or download the file again."
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


def _copy(tensor: Tensor, rows: slice | None) -> Tensor:
    view = tensor if rows is None else tensor[rows]
    return view.detach().clone(memory_format=torch.contiguous_format)


def _read(entry: Entry, offset: int, rows: slice | None) -> Tensor:
    shape = entry.shape
    if rows is not None:
        start, stop, _ = rows.indices(shape[0])
        offset += start * math.prod(shape[1:]) * entry.dtype.itemsize
        shape = (stop - start, *shape[1:])
    tensor = torch.empty(shape, dtype=entry.dtype, device="cpu")
    if tensor.numel():
        buffer = tensor.view(-1).view(torch.uint8).numpy()
        try:
            with entry.file.open("rb") as stream:
                stream.seek(offset)
                complete = stream.readinto(buffer.data) == len(buffer)
        except OSError as error:
            raise CheckpointError(f"{entry.file}: cannot read {entry}: {error}") from error
        if not complete:
            raise CheckpointError(f"{entry.file}: {entry} was truncated while it was being read.")
    return tensor


def open_tensors(file: Path) -> dict[str, Entry]:
    """The tensors of a safetensors file or a pickled state dict."""
    try:
        with file.open("rb") as stream:
            start = stream.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise CheckpointError(f"{file} is a Git LFS pointer, not weights. Run `git lfs pull`.")
        return _open_safetensors(file) if file.suffix == ".safetensors" else _open_pickle(file)
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"{file} cannot be read: {error}") from error


def _open_safetensors(file: Path) -> dict[str, Entry]:
    size = file.stat().st_size
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > min(size - 8, HEADER_LIMIT):
            raise CheckpointError(
                f"{file} is truncated or is not a safetensors file: it has {size} bytes and "
                f"claims a header of {length}. {_FETCH_AGAIN}"
            )
        text = stream.read(length)
    try:
        header = json.loads(text, object_pairs_hook=_without_repeats)
        header.pop("__metadata__", None)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(
            f"{file} has a damaged header ({describe(error)}). {_FETCH_AGAIN}"
        ) from error
    entries = [_entry(file, name, record, 8 + length) for name, record in header.items()]
    end = 8 + length
    for offset, entry in sorted(entries, key=lambda pair: (pair[0], pair[1].nbytes)):
        if offset != end:
            raise CheckpointError(
                f"{file}: {entry} overlaps another tensor or follows a gap. {_FETCH_AGAIN}"
            )
        end += entry.nbytes
        if end > size:
            raise CheckpointError(
                f"{file} is truncated: {entry} ends at byte {end}, and the file at byte {size}. "
                + _FETCH_AGAIN
            )
    if end != size:
        raise CheckpointError(f"{file} has {size - end} bytes after its tensors. {_FETCH_AGAIN}")
    return {entry.name: entry for _, entry in entries}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"'{key}' is there twice")
        table[key] = value
    return table


def _entry(file: Path, name: str, record: Any, base: int) -> tuple[int, Entry]:
    try:
        dtype, shape = _DTYPES[record["dtype"]], tuple(record["shape"])
        start, stop = record["data_offsets"]
        valid = len(shape) <= 16 and all(
            type(number) is int and 0 <= number < 1 << 48 for number in (*shape, start, stop)
        )
    except (KeyError, TypeError, ValueError):
        valid = False
    if not valid or math.prod(size or 1 for size in shape) >= 1 << 56:
        raise CheckpointError(
            f"{file}: '{name}' has an unknown dtype or an impossible size: {str(record)[:200]}. "
            + _FETCH_AGAIN
        )
    entry: Entry = Entry(file, name, dtype, shape, lambda rows: _read(entry, base + start, rows))
    if entry.nbytes != stop - start:
        raise CheckpointError(
            f"{file}: {entry} needs {entry.nbytes} bytes and has {stop - start}. {_FETCH_AGAIN}"
        )
    return base + start, entry


def _open_pickle(file: Path) -> dict[str, Entry]:
    size = file.stat().st_size
    try:
        if zipped := zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                records = archive.infolist()
            if any(r.compress_type != zipfile.ZIP_STORED or r.file_size > size for r in records):
                raise ValueError("its records are compressed, which torch.save never does")
        state = torch.load(file, map_location="cpu", weights_only=True, mmap=zipped)
    except Exception as error:
        # torch's own message goes on to suggest loading without weights_only.
        lines = describe(error).splitlines()
        cause = next((line for line in lines if "Unsupported" in line), lines[0])
        raise CheckpointError(
            f"{file} is truncated, or is not a plain state dict ({cause.strip().split('. ')[0]}). "
            f"Pickles load as weights only, and code in them never runs. {_FETCH_AGAIN}"
        ) from None
    if isinstance(state, dict) and isinstance(state.get("state_dict"), dict):
        state = state["state_dict"]
    if not isinstance(state, dict):
        raise CheckpointError(f"{file} holds a {type(state).__name__}, not a state dict.")
    entries = {}
    for name, tensor in state.items():
        if not isinstance(name, str) or not _is_plain(tensor):
            raise CheckpointError(f"{file}: {name!r} is not a named, dense tensor with values.")
        entry = entries[name] = Entry(
            file, name, tensor.dtype, tuple(tensor.shape), partial(_copy, tensor)
        )
        if entry.nbytes > size:
            raise CheckpointError(f"{file}: {entry} claims more bytes than the file has.")
    return entries


def _is_plain(tensor: object) -> bool:
    return (
        isinstance(tensor, Tensor)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)
    )
