"""What Triton needs before it can launch a kernel, with the remedy for each thing that is missing.

Triton itself finds these out at the first launch, which would be in a user's first request.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

import torch

from .tiles import Card

_OLDEST_TRITON = (3, 6)
_OLDEST_CAPABILITY = (7, 0)
_INSTALL = "run `pip install 'triton>=3.6'` (Linux only)"


def interpreting() -> bool:
    """Whether TRITON_INTERPRET is on, read as Triton reads it but without importing Triton."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def triton_problem() -> str | None:
    """Why Triton cannot be used at all."""
    try:
        version = importlib.import_module("triton").__version__
    except Exception as error:
        return f"Triton does not import ({type(error).__name__}: {error}); {_INSTALL}"
    if tuple(int(part) for part in re.findall(r"\d+", version)[:2]) < _OLDEST_TRITON:
        return f"Triton {version} is older than 3.6; upgrade torch and Triton together"
    return None


def card_problem(device: torch.device) -> str | None:
    """Why this card must not reach the compiler, which can abort the process on an old one."""
    if torch.version.hip:
        target = card_of(device).target
        if target in ("gfx90a", "gfx942", "gfx950"):
            return None
        return f"the kernels are not built for {target}; use another backend, or an MI200 or later"
    capability = torch.cuda.get_device_capability(device)
    if capability >= _OLDEST_CAPABILITY:
        return None
    return (
        f"this card has compute capability {capability[0]}.{capability[1]}, and Triton needs 7.0 "
        "(V100) or later; use another backend or a newer card"
    )


def missing_tools() -> list[str]:
    """What is lacking to build Triton's launcher. This needs no GPU, and imports nothing."""
    problems = []
    if sys.modules.get("triton") is None and importlib.util.find_spec("triton") is None:
        problems.append(f"Triton is not installed; {_INSTALL}")
    if not torch.version.hip and not _finds_libcuda():
        problems.append(
            "libcuda.so.1 was not found; install the NVIDIA driver (in Docker, pass --gpus all), "
            "run ldconfig, or set TRITON_LIBCUDA_PATH to the folder that holds it"
        )
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(shutil.which(compiler) for compiler in compilers):
        problems.append(
            f"no C compiler was found (looked for {' and '.join(compilers)}); "
            "install gcc, or set CC to a compiler"
        )
    # Debian's default scheme names a folder under /usr/local that does not hold the headers.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    headers = Path(sysconfig.get_paths(scheme)["include"])
    if not (headers / "Python.h").is_file():
        problems.append(
            f"Python's headers are missing (no Python.h in {headers}); "
            "install python3-dev or python3-devel"
        )
    return problems


def driver_problem() -> str | None:
    """Build and load Triton's driver module for real, and say why if that fails."""
    try:
        importlib.import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:
        return "; ".join(missing_tools()) or (
            f"Triton cannot build or load its launcher ({type(error).__name__}: {error}); check "
            "that the C compiler works and that TRITON_CACHE_DIR (~/.triton) can be written"
        )
    return None


@functools.cache
def card_of(device: torch.device) -> Card:
    found: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Card(found.gcnArchName.partition(":")[0], found.multi_processor_count, 64 << 10)
    target = f"sm_{found.major}{found.minor}"
    return Card(target, found.multi_processor_count, found.shared_memory_per_block_optin)


def _finds_libcuda() -> bool:
    """Look where Triton looks. Its own search is cached, and trusts TRITON_LIBCUDA_PATH blindly."""
    if folder := os.environ.get("TRITON_LIBCUDA_PATH"):
        return Path(folder, "libcuda.so.1").exists()
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    return any(Path(folder, "libcuda.so.1").exists() for folder in folders) or _linker_has_libcuda()


@functools.cache
def _linker_has_libcuda() -> bool:
    try:
        listing = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, check=False).stdout
    except OSError:
        return False
    return b"libcuda.so.1" in listing
