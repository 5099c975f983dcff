"""Replace the checkpoint in a folder all at once, or not at all.

The new files are written to a staging folder, which is then exchanged with the old folder in one
system call. Python has no function for that: ``os.replace`` refuses a folder that has files, and a
kill between two renames would leave no checkpoint at the path. Where the exchange is impossible,
the files are renamed one at a time, in an order in which a mixture of old and new never opens.
"""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import sys
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...errors import CheckpointError
from ...process import complete
from .companions import TEMPLATES

_OLD_CHECKPOINT = re.compile(
    r"(model|pytorch_model)(-\d{5}-of-\d{5})?\.(safetensors|bin)(\.index\.json)?"
    r"|gptq_model.*\.(safetensors|bin|pth?)(\.index\.json)?"  # `load` would prefer these to ours
    r"|(quantize_|quant_|generation_)?config\.json"
)
# Only the names that transformers reads, since whatever matches may be deleted.
TOKENIZER = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|vocab|normalizer|tekken)\.json"
    r"|(tokenizer|spiece|spm|sentencepiece(\.bpe)?|tiktoken)\.model|(source|target)\.spm"
    rf"|(vocab|merges)\.txt|chat_template\.(jinja|json)|{TEMPLATES}"
)
_PROCESSOR = re.compile(r"(pre|video_pre)?processor_config\.json")


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder whose files become the checkpoint in ``folder`` if the block succeeds.

    An older checkpoint's weights and settings are deleted. So is its tokenizer or processor, if
    the new one has its own. Every other file in ``folder`` stays.
    """
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    # A mount point cannot be renamed, and a shell would be left in the folder that was swapped out.
    in_place = folder.is_dir() and (
        os.path.ismount(folder)
        or not os.access(folder.parent, os.W_OK)
        or Path.cwd().is_relative_to(folder)
    )
    home, prefix = folder if in_place else folder.parent, f".{folder.name[:100]}.saving-"
    for leftover in home.iterdir():
        if leftover.name.startswith(prefix):
            _remove_if_abandoned(leftover)
    stage = home / f"{prefix}{uuid.uuid4().hex[:12]}"
    stage.mkdir()
    try:
        with _held(stage):
            yield stage
            for path in (*stage.rglob("*"), stage):
                _flush(path)
            written = list(stage.iterdir())
            _merge_subfolders(stage, folder)
            if not folder.exists():
                stage.rename(folder)
            elif in_place or not _swap(stage, folder):
                _move_in(written, folder)
            _flush(folder.parent)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def is_weights(file: Path) -> bool:
    """Whether ``file`` holds weights that a save to its folder would replace."""
    return file.suffix != ".json" and bool(_OLD_CHECKPOINT.fullmatch(file.name))


def _superseded(folder: Path, names: Collection[str]) -> list[Path]:
    """The files that ``names`` replace. An old tokenizer goes whole, or readers would mix two."""
    kinds = [kind for kind in (TOKENIZER, _PROCESSOR) if any(map(kind.fullmatch, names))]
    return [
        old
        for old in folder.iterdir()
        if old.name in names or any(kind.fullmatch(old.name) for kind in (_OLD_CHECKPOINT, *kinds))
    ]


def _merge_subfolders(stage: Path, folder: Path) -> None:
    """Copy each old subfolder's other files into the new subfolder that will replace it."""

    def replaced(parent: str, names: list[str]) -> list[str]:
        return [n for n in names if (stage / Path(parent).relative_to(folder) / n).is_file()]

    for new in stage.iterdir():
        old = folder / new.name
        if new.is_dir() and old.is_dir() and new.name != TEMPLATES:
            shutil.copytree(old, new, symlinks=True, dirs_exist_ok=True, ignore=replaced)


def _swap(stage: Path, folder: Path) -> bool:
    """Link the files that stay into ``stage``, and exchange the folders. False if impossible."""
    try:
        for old in {*folder.iterdir()} - {*_superseded(folder, os.listdir(stage))}:
            new = stage / old.name
            if old.is_dir() and not old.is_symlink():
                shutil.copytree(old, new, symlinks=True, copy_function=os.link)
            else:
                os.link(old, new, follow_symlinks=False)
        shutil.copymode(folder, stage)
        libc, one, other = ctypes.CDLL(None), os.fsencode(stage), os.fsencode(folder)
        if sys.platform == "darwin":
            return bool(libc.renamex_np(one, other, 2) == 0)  # RENAME_SWAP
        return bool(libc.renameat2(-100, one, -100, other, 2) == 0)  # AT_FDCWD, RENAME_EXCHANGE
    except (OSError, AttributeError, TypeError, NotImplementedError):
        return False


def _move_in(files: list[Path], folder: Path) -> None:
    """Rename the old files away and ``files`` in. The config leaves first and arrives last."""
    old = _superseded(folder, {file.name for file in files})
    previous = folder / f".previous-{uuid.uuid4().hex[:12]}"
    moves = [(f, previous / f.name) for f in sorted(old, key=lambda f: f.name != "config.json")]
    moves += [(f, folder / f.name) for f in sorted(files, key=lambda f: f.name == "config.json")]

    def undo() -> None:
        # This looks at the files, since an interruption may come between a rename and any record.
        for source, target in reversed(moves):
            if os.path.lexists(target) and not os.path.lexists(source):
                target.rename(source)
        if previous.exists():
            previous.rmdir()

    try:
        previous.mkdir()
        for source, target in moves:
            source.rename(target)
    except BaseException:
        try:
            complete(undo)
        except OSError as error:
            raise CheckpointError(
                f"Cannot save to {folder}, nor put back what was there ({error}). "
                f"Move the files in {previous} back into it."
            ) from error
        raise
    complete(lambda: shutil.rmtree(previous, ignore_errors=True))


def _flush(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
    if path.is_file():
        with path.open("rb+") as stream:
            os.fsync(stream.fileno())
        return
    with suppress(OSError):  # not every system can flush a folder
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _held(folder: Path) -> Iterator[bool]:
    """Try to lock ``folder``, and yield whether that worked. A kill releases the lock."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    descriptor, locked = os.open(folder, os.O_RDONLY), False
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = True
        yield locked
    finally:
        os.close(descriptor)


def _remove_if_abandoned(stage: Path) -> None:
    """Delete what a killed save left. An empty folder may be a save's that has no lock yet."""
    with suppress(OSError), _held(stage) as abandoned:
        if abandoned and any(stage.iterdir()):
            shutil.rmtree(stage)
