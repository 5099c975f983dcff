"""Checkpoint formats: how quantized layers are stored as tensors and settings.

A format sees tensors, settings and a plain description of a model. It never sees a file or the
model itself. The names below are what a plugin needs to add one. ``registry`` chooses among the
plugins' formats and the core's own, which ``own`` introduces.
"""

from .base import Format, Settings, Shapes, Tensors, WritableFormat, ending_in, take, take_scales
from .contents import Contents, LayerInfo, split_block

__all__ = [
    "Contents",
    "Format",
    "LayerInfo",
    "Settings",
    "Shapes",
    "Tensors",
    "WritableFormat",
    "ending_in",
    "split_block",
    "take",
    "take_scales",
]
