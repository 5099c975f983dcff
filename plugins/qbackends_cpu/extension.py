"""The compiled extension, or why there is none."""

import sys

import torch  # noqa: F401  (first, so that the extension finds torch's OpenMP pool)

__all__ = ["ISAS", "MISSING", "native"]

MISSING: str | None = None
"""What is wrong and the remedy, if the extension did not load."""
ISAS: tuple[str, ...] = ()
"""The instruction sets that this machine runs, fastest first."""

try:
    import qbackends_cpu._native as native
except ImportError as error:
    native = None  # type: ignore[assignment]
    if sys.platform == "win32":
        MISSING = (
            "its C extension needs POSIX threads and GNU C, so it is not available on Windows. "
            "For its speed, install qbackends in Linux under WSL; the reference backend runs here"
        )
    else:
        _cause = "was not built" if isinstance(error, ModuleNotFoundError) else f"fails ({error})"
        MISSING = (
            f"its C extension {_cause}. Install a C compiler (gcc or clang) and Python's "
            "headers, then reinstall qbackends with pip's --no-cache-dir; set "
            "QBACKENDS_REQUIRE_NATIVE=1 to see a failed build's error"
        )
else:
    ISAS = native.isas()
