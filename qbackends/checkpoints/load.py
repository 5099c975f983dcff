"""``load``: open a checkpoint, a layer at a time, without ever building the float model."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .. import integrations
from ..model.plan import SchemeRequest
from ..model.quantize import DEFAULT_HEAD
from ..scheme import Scheme
from ..selection import BackendRequest, Selector
from .assembly import assemble, source_of
from .containers.hub import Hub


def load(
    path: str | os.PathLike[str],
    *,
    scheme: SchemeRequest = None,
    backend: BackendRequest = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int = "cpu",
    calibration: Any = None,
    skip: str | Iterable[str] = (),
    head: Scheme | str | None = DEFAULT_HEAD,
    tokenizer: Any = None,
    model: type | nn.Module | None = None,
    config: Any = None,
    revision: str | None = None,
    ignore: str | Iterable[str] = (),
    subfolder: str = "",
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Any:
    """Open a folder, a weights file or a hub id, and return the model in eval mode.

    Quantized layers load exactly as they are stored. ``scheme`` quantizes the layers that are
    stored in float, and ``head`` a float output layer; they, ``backend``, ``calibration``, ``skip``
    and ``tokenizer`` mean what they do for ``apply``. With neither, floats stay floats.

    Args:
        dtype: of the activations and the float tensors. "auto" is the checkpoint's own. None is
            float32 on a CPU and "auto" elsewhere.
        model: a transformers class or Auto class, instead of the config's architecture; or any
            float module, of which a copy is filled. A class for another task, such as a classifier,
            gets a new float head, with a warning.
        config: a config, or its file, folder or hub id, for weights that come without one.
        revision: a branch, tag or commit on the hub.
        ignore: names or glob patterns of stored tensors to drop.
        subfolder: where the checkpoint is within ``path``. "org/repo/sub" says the same.
        token: for a private or gated repository, instead of the stored login.
        cache_dir: where downloads are kept, instead of the hub's own cache.
    """
    selector = Selector.of(backend)
    hub = Hub(revision, token, cache_dir)
    source = source_of(path, dtype, device, model, config, ignore, hub, subfolder)
    loaded = assemble(source, selector, scheme, skip, head, calibration, {"tokenizer": tokenizer})
    integrations.register(loaded)
    return loaded
