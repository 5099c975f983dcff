"""Find out which library has called us, where that library offers no hook."""

from __future__ import annotations

import sys
from types import FrameType


def calling_frame(package: str) -> FrameType | None:
    """The frame in ``package`` that made the call that asks, directly or through torch, if any."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and _package(frame) in ("qbackends", "torch", "copy"):
        frame = frame.f_back
    return frame if frame is not None and _package(frame) == package else None


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
