"""Checkpoint formats: how quantized layers are stored as tensors and settings.

Each format is one file, and ``registry`` lists them. A format sees tensors, settings and a plain
description of a model. It never sees a file or the model itself.
"""

from .base import Format, Settings, Tensors
from .contents import Contents, LayerInfo

__all__ = ["Contents", "Format", "LayerInfo", "Settings", "Tensors"]
