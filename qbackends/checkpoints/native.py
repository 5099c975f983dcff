"""Our own format, under the names by which ``matching`` imports it."""

from ..formats.registry import FALLBACK as FORMAT

__all__ = ["FORMAT", "NAME", "is_marker"]
NAME, is_marker = FORMAT.name, FORMAT.is_header
