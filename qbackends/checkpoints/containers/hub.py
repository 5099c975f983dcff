"""Fetch the files of a checkpoint from the Hugging Face hub, or find them in its cache."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Hub:
    """How to reach the hub. The names are those of ``from_pretrained``."""

    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None

    def files(self, repo: str) -> list[str]:
        """The paths of all the files in the repository."""
        from huggingface_hub import list_repo_files

        return list(list_repo_files(repo, revision=self.revision, token=self.token))

    def fetch(self, repo: str, names: Iterable[str], snapshot: Path | None = None) -> Path:
        """Download the files ``names``, and return the cache's folder, named after its commit.

        ``snapshot_download`` would list the commit's tree first, which some mirrors cannot do.
        """
        from huggingface_hub import hf_hub_download

        for name in names:
            revision = self.revision if snapshot is None else snapshot.name
            options: dict[str, Any] = {"token": self.token, "cache_dir": self.cache_dir}
            file = Path(hf_hub_download(repo, name, revision=revision, **options))
            snapshot = file.parents[name.count("/")]
        assert snapshot is not None
        return snapshot

    def cached(self, repo: str, name: str) -> Path | None:
        """The file ``name``, if it was fetched before."""
        from huggingface_hub import try_to_load_from_cache

        cache = None if self.cache_dir is None else Path(self.cache_dir)
        file = try_to_load_from_cache(repo, name, cache, self.revision)
        return Path(file) if isinstance(file, str) else None
