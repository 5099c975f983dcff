"""Open one safetensors file or pickle, to read it a tensor, or a few rows, at a time."""

from __future__ import annotations

import json
import math
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...errors import CheckpointError, describe
from .base import Entry as Entry

_HEADER_LIMIT = 100_000_000  # that of safetensors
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


def _open_safetensors(file: Path) -> dict[str, Entry]:
    """The library parses and checks the header. The values are read with plain reads.

    Its own readers cannot stream. One maps the whole file writable, which Linux refuses for a file
    larger than memory, and the other reads a whole tensor to give a few of its rows.
    """
    try:
        with safe_open(file, "numpy") as opened:
            slices = [(name, opened.get_slice(name)) for name in opened.offset_keys()]
            records = [(name, part.get_dtype(), tuple(part.get_shape())) for name, part in slices]
    except SafetensorError as error:
        raise CheckpointError(
            f"{file} is truncated or damaged{_cut_tensor(file)} ({error}). {_FETCH_AGAIN}"
        ) from error
    # The library has checked that the tensors follow one another up to the end of the file.
    entries, offset = {}, file.stat().st_size
    for name, kind, shape in reversed(records):
        if kind not in _DTYPES or math.prod(size or 1 for size in shape) >= 1 << 48:
            raise CheckpointError(
                f"{file}: '{name}' has an unknown dtype or an impossible size: {kind} "
                f"{list(shape)}. {_FETCH_AGAIN}"
            )
        offset -= math.prod(shape) * _DTYPES[kind].itemsize
        entries[name] = Entry(file, name, _DTYPES[kind], shape, partial(_read, offset))
    return dict(reversed(entries.items()))


def _cut_tensor(file: Path) -> str:
    """Words that name the tensor in which a truncated file ends, since the library does not."""
    with file.open("rb") as stream, suppress(Exception):  # the header may be the damaged part
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(min(length, _HEADER_LIMIT)))
        held = file.stat().st_size - 8 - length
        for name, record in header.items():
            if name != "__metadata__" and held in range(*record["data_offsets"]):
                return f": it ends within '{name}'"
    return ""


def _read(offset: int, entry: Entry, rows: slice | None) -> Tensor:
    shape = entry.shape
    if rows is not None:
        start, stop, _ = rows.indices(shape[0])
        offset += start * math.prod(shape[1:]) * entry.dtype.itemsize
        shape = (stop - start, *shape[1:])
    tensor = torch.empty(shape, dtype=entry.dtype, device="cpu")
    try:
        with entry.file.open("rb") as stream:
            stream.seek(offset)
            count = stream.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
    except OSError as error:
        raise CheckpointError(f"{entry.file}: cannot read {entry}: {error}") from error
    if count != tensor.nbytes:
        raise CheckpointError(f"{entry.file}: {entry} was truncated while it was being read.")
    return tensor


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
