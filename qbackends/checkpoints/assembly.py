"""The former home of two functions that are now in ``load``."""

from .load import assemble, parse_dtype

__all__ = ["assemble", "parse_dtype"]
