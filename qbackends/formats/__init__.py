"""One layer's stored tensors <-> QuantWeight, a file for each format. Nothing here does I/O."""

from .base import Contents, Format, Settings, Tensors

__all__ = ["Contents", "Format", "Settings", "Tensors"]
