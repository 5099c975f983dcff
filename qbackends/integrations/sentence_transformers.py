"""The models of sentence-transformers, whose ``forward`` takes and returns one dict of features."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from ..errors import CalibrationError

OUTPUTS = ("sentence_embedding", "scores", "token_embeddings")
"""The features that can be a model's result. The first one that is present is."""


def is_model(model: object) -> bool:
    """Whether ``model`` is a SentenceTransformer, or one of its siblings such as CrossEncoder."""
    return _is_a(
        model, "SentenceTransformer", "SparseEncoder", "MultiVectorEncoder", "CrossEncoder"
    )


def takes_pairs(model: object) -> bool:
    """Whether ``model`` scores a query and a document together."""
    return _is_a(model, "CrossEncoder")


def own_layers(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """The layers of modules such as ``Dense``, which the library can open only in float."""
    for module in modules:
        if type(module).__module__.startswith("sentence_transformers."):
            yield from (child for child in module.children() if isinstance(child, nn.Linear))


def _is_a(model: object, *names: str) -> bool:
    library = sys.modules.get("sentence_transformers")
    return isinstance(model, tuple(getattr(library, n) for n in names if hasattr(library, n)))


def features(model: Any, text: str | tuple[str, str]) -> dict[str, Any]:
    """The argument that ``encode`` gives to ``forward`` for one text, with the default prompt."""
    if not hasattr(model, "preprocess"):
        raise CalibrationError(
            "This release of sentence-transformers has no `preprocess`, which turns texts into a "
            "model's inputs. Upgrade it to version 6."
        )
    return dict(model.preprocess([text], prompt=model.prompts.get(model.default_prompt_name)))
