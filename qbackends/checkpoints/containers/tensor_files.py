"""Open one safetensors file or pickle, to read it a tensor, or a few rows, at a time."""

from __future__ import annotations

import json
import math
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import CheckpointError, describe
from .base import Entry, read_from_file
from .jsonfile import SIZE_LIMIT, json_table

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


def read_header(file: Path) -> tuple[dict[str, Any], int]:
    """A safetensors file's header, and the offset at which its values start.

    The library cannot be used. It refuses metadata that is not text, which other writers store.
    And it cannot stream: one reader maps the whole file writable, which Linux refuses for a file
    larger than memory, and the other reads a whole tensor to give a few of its rows.
    """
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        try:
            if length > min(file.stat().st_size - 8, SIZE_LIMIT):
                raise ValueError(f"it claims a header of {length} bytes")
            return {**json.loads(stream.read(length), object_pairs_hook=json_table)}, 8 + length
        except (ValueError, TypeError, RecursionError) as error:
            raise _damaged(file, describe(error)) from error


def _damaged(file: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{file} is truncated or damaged ({cause}). {_FETCH_AGAIN}")


def _open_safetensors(file: Path) -> dict[str, Entry]:
    header, base = read_header(file)
    header.pop("__metadata__", None)
    spans = [_span(file, name, record, base) for name, record in header.items()]
    end, held = 0, file.stat().st_size - base
    for start, stop, entry in sorted(spans, key=lambda span: span[:2]):
        if start != end or stop - start != entry.nbytes:
            raise _damaged(file, f"{entry} has a wrong size, overlaps another or follows a gap")
        if (end := stop) > held:
            raise _damaged(file, f"it ends within '{entry.name}'")
    if end != held:
        raise _damaged(file, f"it has {held - end} bytes after its tensors")
    return {entry.name: entry for _, _, entry in spans}


def _span(file: Path, name: str, record: Any, base: int) -> tuple[int, int, Entry]:
    """Where a tensor's bytes start and stop, and its entry."""
    with suppress(KeyError, TypeError, ValueError):
        dtype, shape = _DTYPES[record["dtype"]], tuple(record["shape"])
        start, stop = record["data_offsets"]
        are_sizes = all(type(n) is int and 0 <= n < 1 << 48 for n in (*shape, start, stop))
        if are_sizes and len(shape) <= 16 and math.prod(size or 1 for size in shape) < 1 << 56:
            return (
                start,
                stop,
                Entry(file, name, dtype, shape, partial(read_from_file, base + start)),
            )
    cause = f"'{name}' has an unknown dtype or an impossible size: {str(record)[:200]}"
    raise _damaged(file, cause)


def _copy(tensor: Tensor, entry: Entry, rows: slice | None) -> Tensor:
    view = tensor if rows is None else tensor[rows]
    return view.detach().clone(memory_format=torch.contiguous_format)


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
