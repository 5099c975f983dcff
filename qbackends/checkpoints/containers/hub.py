"""Fetch the files of a checkpoint from the Hugging Face hub, or find them in its cache."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from ...errors import CheckpointError, describe
from . import companions
from .base import CONFIG, shards_of
from .folder import INDEX, Folder, choose_weights, has_only_gguf, read_index
from .gguf import reading as gguf


@dataclass(frozen=True)
class Hub:
    """How to reach the hub. The names are those of ``from_pretrained``."""

    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None

    def download(
        self,
        repo: str,
        inside: PurePosixPath,
        with_weights: bool = True,
        whole: bool = False,
        tag: str | None = None,
    ) -> Path:
        """Fetch the settings and one set of weights: many repositories hold several.

        It gives their folder, or the first file of a GGUF model. ``inside`` may name such a file.
        """
        try:
            from huggingface_hub import list_repo_files

            try:
                listing = list_repo_files(repo, revision=self.revision, token=self.token)
            except Exception:
                if not tag and (cached := self._cached(repo, inside, with_weights)):
                    return cached
                if with_weights and (snapshot := self._cached_snapshot(repo)):
                    held = [str(path.relative_to(snapshot)) for path in snapshot.rglob("*.gguf")]
                    if held and (shards := _gguf_shards(repo, held, inside, tag)):
                        return snapshot / shards[0]
                raise
            if with_weights and (shards := _gguf_shards(repo, listing, inside, tag)):
                return self._fetch(repo, map(PurePosixPath, shards)) / shards[0]
            paths = map(PurePosixPath, listing)
            files = [str(path.relative_to(inside)) for path in paths if path.is_relative_to(inside)]
            if not files:
                raise CheckpointError(
                    f"'{repo}' has no folder '{inside}'. Check its name on the hub."
                )
            names = [name for name in files if "/" not in name]
            wanted = companions.is_companion if whole else companions.is_essential
            small = [n for n in files if (n in names and n.endswith(".json")) or wanted(n)]
            snapshot = self._fetch(repo, [inside / name for name in small or files[:1]])
            folder = snapshot / inside
            if with_weights:
                weights = choose_weights(folder, names, None)
                if weights[0].endswith(INDEX):
                    weights = sorted(set(read_index(folder / weights[0]).values()))
                self._fetch(repo, [inside / name for name in weights], snapshot)
            return folder
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(
                f"'{repo / inside}' is not a local folder, and the hub did not give it "
                f"({describe(error)}). Check the name, the network and your login."
            ) from error

    def _fetch(
        self, repo: str, names: Iterable[PurePosixPath], snapshot: Path | None = None
    ) -> Path:
        """Download the files ``names``, and return the cache's folder, named after its commit.

        ``snapshot_download`` would list the commit's tree first, which some mirrors cannot do.
        """
        from huggingface_hub import hf_hub_download

        options: dict[str, Any] = {"token": self.token, "cache_dir": self.cache_dir}
        for name in names:
            revision = self.revision if snapshot is None else snapshot.name
            file = Path(hf_hub_download(repo, str(name), revision=revision, **options))
            snapshot = file.parents[len(name.parts) - 1]
        assert snapshot is not None
        return snapshot

    def _cached_snapshot(self, repo: str) -> Path | None:
        """The cache's folder for this revision, whatever part of it was fetched."""
        from huggingface_hub import scan_cache_dir
        from huggingface_hub.errors import CacheNotFound

        cache = None if self.cache_dir is None else Path(self.cache_dir)
        wanted = self.revision or "main"
        with suppress(CacheNotFound):
            for found in scan_cache_dir(cache).repos:
                for revision in found.revisions if found.repo_id == repo else ():
                    if wanted in (revision.commit_hash, *revision.refs):
                        return Path(revision.snapshot_path)
        return None

    def _cached(self, repo: str, inside: PurePosixPath, with_weights: bool) -> Path | None:
        """The folder that was fetched before, if it is complete."""
        from huggingface_hub import try_to_load_from_cache

        cache = None if self.cache_dir is None else Path(self.cache_dir)
        config = try_to_load_from_cache(repo, str(inside / CONFIG), cache, self.revision)
        with suppress(CheckpointError):
            if isinstance(config, str):
                folder = Path(config).parent
                if not with_weights or Folder(folder).entries():
                    return folder
        return None


def _gguf_shards(
    repo: str, listing: Collection[str], inside: PurePosixPath, tag: str | None
) -> list[str]:
    """The files of the GGUF model that is meant, or none if another container is."""
    names = [name for name in listing if PurePosixPath(name).is_relative_to(inside)]
    if not tag and not has_only_gguf(names):
        return []
    return shards_of(gguf.choose(repo, names, tag))
