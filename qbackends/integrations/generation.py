"""transformers' tokenizers, and its settings for ``generate``."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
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


def as_text(value: Any, tokens: Collection[str]) -> Any:
    """``value``, with each of ``tokens`` in its strings marked for ``encode_chat`` as plain text.

    Older releases of transformers have no such marks, and read them all as tokens.
    """
    from transformers.utils import chat_template_utils as utils

    if not tokens or not hasattr(utils, "mark_control_tokens"):
        return value
    pattern = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
    return utils.mark_control_tokens(value, re.compile(pattern))


def encode_chat(tokenizer: Any, text: str) -> list[int]:
    """The tokens of a rendered chat template, which has written its own special tokens."""
    from transformers.utils import chat_template_utils as utils

    if hasattr(utils, "encode_marked_chat"):
        return list(utils.encode_marked_chat(tokenizer, text))
    return list(tokenizer.encode(text, add_special_tokens=False))


def template_variables(template: str) -> set[str]:
    """The variables that a chat template reads, and that transformers does not define."""
    from jinja2 import Environment, meta

    plain = re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", template)  # transformers' own tag
    parsed = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    return meta.find_undeclared_variables(parsed) - {"raise_exception", "strftime_now"}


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
