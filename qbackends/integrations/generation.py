"""transformers' tokenizers, and its settings for ``generate``."""

from __future__ import annotations

import os
from typing import Any

from ..errors import UsageError, describe


def load_tokenizer(place: str | os.PathLike[str]) -> Any:
    """The tokenizer of a folder or a hub id. The caller adds a remedy to the ``UsageError``."""
    try:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
    except Exception as error:
        cause = describe(error).splitlines()[0]
        raise UsageError(f"no tokenizer loads from '{place}' ({cause})") from error
    # With no files, transformers makes one up that knows its special tokens and at most one more.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UsageError(f"'{place}' has no tokenizer")
    return tokenizer


def response_template(tokenizer: Any, config: Any) -> dict[str, Any] | None:
    """How transformers' own server finds tool calls and reasoning in this model's answers."""
    from transformers.cli.serving.utils import get_response_template

    return get_response_template(tokenizer, config)  # type: ignore[no-any-return]


def compile_config() -> Any:
    """The ``compile_config`` with which ``generate`` compiles its decode step, on a CPU too."""
    from transformers import CompileConfig

    config = CompileConfig(mode="default", dynamic=False)
    config._compile_all_devices = True
    return config
