"""Decoders: plugins that run a whole step of a language model, in place of its own ``forward``.

The names below are what such a plugin uses. The rest of the package is private. A call goes from
``attach`` through ``forward`` or ``loop`` to ``session``, ``engine`` and the plugin.
"""

from .interface import Block, Decoder, DecoderSpec, KeyValues, Mlp, Norm, Part, Run

__all__ = ["Block", "Decoder", "DecoderSpec", "KeyValues", "Mlp", "Norm", "Part", "Run"]
