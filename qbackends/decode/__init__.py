"""Decoders: plugins that run a whole step of a language model, in place of its own ``forward``.

The names below are what such a plugin uses. The rest of the package is private.

A model's body is what transformers calls its base model, such as ``LlamaModel``. ``attach`` puts
``forward`` in front of the body and ``loop`` inside ``generate``. At the first call, a ``session``
reads the body (``families``, ``reading``), picks a plugin and gives it a ``trial``. Each call then
checks that the model is unchanged (``guard``), and turns each row of its batch into a ``Run``. The
``engine`` puts the runs of all callers into steps, and ``cache`` shows transformers the result.
"""

from .interface import Block, Decoder, DecoderSpec, KeyValues, Mlp, Norm, Part, Run

__all__ = ["Block", "Decoder", "DecoderSpec", "KeyValues", "Mlp", "Norm", "Part", "Run"]
