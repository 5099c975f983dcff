"""Replace the checkpoint in a folder all at once, or not at all."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import sys
import uuid
from collections.abc import Callable, Collection, Iterator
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
    """An empty folder whose files, if the block ends well, become the checkpoint in ``folder``.

    An older checkpoint's weights and settings go, and its tokenizer or processor if the new one
    brings its own. Every other file in ``folder`` stays.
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
    """What must leave ``folder`` when ``names`` arrive. Readers would blend two tokenizers."""
    kinds = [kind for kind in (TOKENIZER, _PROCESSOR) if any(map(kind.fullmatch, names))]
    return [
        old
        for old in folder.iterdir()
        if old.name in names or any(kind.fullmatch(old.name) for kind in (_OLD_CHECKPOINT, *kinds))
    ]


def _merge_subfolders(stage: Path, folder: Path) -> None:
    """A new subfolder takes the place of the old one of its name, so it must have its files too."""
    for new in stage.iterdir():
        old = folder / new.name
        if new.is_dir() and old.is_dir() and new.name != TEMPLATES:
            shutil.copytree(old, new, symlinks=True, dirs_exist_ok=True, ignore=_in(old, new))


def _in(old: Path, new: Path) -> Callable[[str, list[str]], list[str]]:
    def replaced(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if (new / Path(parent).relative_to(old) / name).is_file()]

    return replaced


def _swap(stage: Path, folder: Path) -> bool:
    """Exchange the folders in one system call. False where the system cannot."""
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
    """A few renames. The config goes first and comes last, so that a mixture never opens."""
    old = _superseded(folder, {file.name for file in files})
    previous = folder / f".previous-{uuid.uuid4().hex[:12]}"
    moves = [(f, previous / f.name) for f in sorted(old, key=lambda f: f.name != "config.json")]
    moves += [(f, folder / f.name) for f in sorted(files, key=lambda f: f.name == "config.json")]

    def undo() -> None:
        """It goes by the files, since an interruption may come between a rename and any record."""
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
    """Whether we got the lock on ``folder``. The system frees it if its holder is killed."""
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
    # An empty one may belong to a save that has yet to take its lock.
    with suppress(OSError), _held(stage) as abandoned:
        if abandoned and any(stage.iterdir()):
            shutil.rmtree(stage)
