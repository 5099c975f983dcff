"""Fetch the files of a checkpoint from the Hugging Face hub, or find them in its cache."""

from __future__ import annotations

import glob
import os
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm


class _NoBar(tqdm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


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

    def fetch(self, repo: str, names: Collection[str]) -> Path:
        """Download the files ``names``, and return the cache's folder, named after its commit."""
        from huggingface_hub import snapshot_download

        options: dict[str, Any] = asdict(self)
        if all(self.cached(repo, name) for name in names):  # It would still draw empty bars.
            options["tqdm_class"] = _NoBar
        return Path(snapshot_download(repo, allow_patterns=[*map(glob.escape, names)], **options))

    def cached(self, repo: str, name: str) -> Path | None:
        """The file ``name``, if it was fetched before."""
        from huggingface_hub import try_to_load_from_cache

        cache = None if self.cache_dir is None else Path(self.cache_dir)
        file = try_to_load_from_cache(repo, name, cache, self.revision)
        return Path(file) if isinstance(file, str) else None
