"""The metadata and the table of tensors at the start of a GGUF file.

The ``gguf`` package's reader is not used. It takes seconds over a vocabulary, and it believes the
counts in a file, so a damaged one can use up all memory.
"""

from __future__ import annotations

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

from ....errors import CheckpointError, UsageError

ITEM_LIMIT = 1 << 16
"""The most settings, and the most tensors, in one file."""
ARRAY_LIMIT = 1 << 22
HEADER_LIMIT = 1 << 28
"""The most bytes that they may take together."""

STRING, ARRAY = 8, 9
_NUMBERS = dict(zip([0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12], "BbHhIif?Qqd", strict=True))


class TensorInfo(NamedTuple):
    """``shape`` is in torch's order, and ``start`` counts from the start of the file."""

    file: Path
    name: str
    shape: tuple[int, ...]
    type: str
    start: int
    row_bytes: int


class Header(NamedTuple):
    values: dict[str, Any]
    types: dict[str, tuple[int, ...]]
    """The type of each value, and for an array that of its items."""
    tensors: list[TensorInfo]


def need_gguf() -> Any:
    try:
        import gguf
    except ImportError:
        raise UsageError("GGUF files need the gguf package. Run `pip install gguf`.") from None
    return gguf


def damaged(file: Path, cause: str) -> CheckpointError:
    return CheckpointError(
        f"{file} is truncated or damaged: {cause}. Copy or download the file again."
    )


def read_header(file: Path) -> Header:
    """Every tensor that it lists is known to lie within the file."""
    try:
        with file.open("rb") as stream:
            if (start := stream.read(64)).startswith(b"version https://git-lfs"):
                raise CheckpointError(f"{file} is a Git LFS pointer. Run `git lfs pull`.")
            if not start.startswith(b"GGUF"):
                raise damaged(file, "it does not start as a GGUF file does")
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(file, data).header()
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"{file} cannot be read: {error}") from error


class _Parser:
    def __init__(self, file: Path, data: mmap.mmap) -> None:
        self.file, self.data, self.at, self.place = file, data, 4, "its header"
        self.end = min(len(data), HEADER_LIMIT)

    def skip(self, size: int) -> int:
        """Move on by ``size`` bytes, and give the place where they start."""
        if size > self.end - self.at:
            limit = "the file" if self.end == len(self.data) else f"{HEADER_LIMIT >> 20} MiB"
            raise damaged(self.file, f"{self.place} runs past the end of {limit}")
        self.at += size
        return self.at - size

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        start = self.skip(count * struct.calcsize(f"<{code}"))
        return struct.unpack_from(f"<{count}{code}", self.data, start)

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        count: int = self.numbers(code)[0]
        if count > limit:
            raise damaged(self.file, f"{self.place} claims {count} {what}; the limit is {limit}")
        return count

    def string(self) -> str:
        start = self.skip(8)
        start = self.skip(int.from_bytes(self.data[start : self.at], "little"))
        return self.data[start : self.at].decode(errors="replace")

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == STRING:
            return [self.string() for _ in range(count)]
        if kind not in _NUMBERS:
            raise damaged(self.file, f"{self.place} has the unknown type {kind}")
        return list(self.numbers(_NUMBERS[kind], count))

    def header(self) -> Header:
        if (version := self.numbers("I")[0]) not in (2, 3):
            found = "is big-endian" if version & 0xFFFF == 0 else f"has version {version}"
            raise CheckpointError(
                f"{self.file} {found}, and we read little-endian GGUF 2 and 3. Convert it anew."
            )
        tensors, settings = self.count("tensors", ITEM_LIMIT), self.count("settings", ITEM_LIMIT)
        header = Header({}, {}, [])
        for _ in range(settings):
            key = self.string()
            self.place, (kind,) = f"the setting {key[:80]!r}", self.numbers("I")
            if key in header.values:
                raise damaged(self.file, f"{self.place} appears twice")
            if kind == ARRAY:
                header.types[key] = kind, (item := self.numbers("I")[0])
                header.values[key] = self.values(item, self.count("items", ARRAY_LIMIT))
            else:
                header.types[key], header.values[key] = (kind,), self.values(kind, 1)[0]
        listed = [self.tensor() for _ in range(tensors)]
        alignment = header.values.get("general.alignment", 32)
        if type(alignment) is not int or alignment.bit_count() != 1 or alignment < 0:
            raise damaged(self.file, f"'general.alignment' is {alignment!r:.40}")
        end = base = self.at + -self.at % alignment
        for info in sorted(listed, key=lambda info: info.start):
            start, stop = base + info.start, math.prod(info.shape[:-1]) * info.row_bytes
            if start != end + -end % alignment:
                raise damaged(self.file, f"'{info.name}' overlaps another tensor, or follows a gap")
            if (end := start + stop) > len(self.data):
                raise damaged(self.file, f"it ends within '{info.name}'")
            header.tensors.append(info._replace(start=start))
        return header

    def tensor(self) -> TensorInfo:
        gguf, name = need_gguf(), self.string()[:200]
        self.place = f"the tensor {name!r}"
        shape = self.numbers("Q", self.count("dimensions", 4, "I"))[::-1]
        (number,), (start,) = self.numbers("I"), self.numbers("Q")
        if number not in gguf.GGML_QUANT_SIZES:
            raise CheckpointError(
                f"{self.file}: {self.place} has the ggml type {number}, which we do not know. "
                "Use the model in another type, such as Q4_K_M."
            )
        kind = gguf.GGMLQuantizationType(number)
        width, size = gguf.GGML_QUANT_SIZES[kind]
        if not shape or 0 in shape or shape[-1] % width:
            raise damaged(self.file, f"{self.place} is {kind.name}, in the shape {list(shape)}")
        return TensorInfo(self.file, name, shape, kind.name, start, shape[-1] // width * size)


class Metadata:
    """Checked access to a file's settings. It remembers which ones have been asked for."""

    def __init__(self, file: Path, values: dict[str, Any]) -> None:
        self.file, self.values, self.used = file, values, set[str]()

    def get(self, key: str, kind: Any, default: Any = ..., items: type | None = None) -> Any:
        """With no ``default``, the key must be there. ``items`` is the type of a list's items."""
        self.used.add(key)
        if (value := self.values.get(key, default)) is ...:
            raise self.error(f"it lacks the setting '{key}'")
        is_right = type(value) is kind and not (items and value and type(value[0]) is not items)
        if key in self.values and not is_right:
            wanted = kind.__name__ + (f" of {items.__name__}" if items else "")
            raise self.error(f"'{key}' is {value!r:.60}, and we read one {wanted} there")
        return value

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(
            f"{self.file}: {cause}. Use another copy of the model, such as its safetensors."
        )
