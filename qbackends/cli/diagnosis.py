"""What ``doctor`` finds: the machine, the versions, and each backend's verdict from a real run.

Each backend runs in a process of its own, since a fatal signal or a device-side assert cannot be
survived. This module is also that process's entry point.
"""

from __future__ import annotations

import json
import os
import platform
import signal
import subprocess
import sys
from contextlib import redirect_stdout
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from .. import __version__, registry, trial
from ..errors import describe
from ..interface import LayerSpec
from ..scheme import Scheme

_LIBRARIES = ("torch", "transformers", "accelerate", "bitsandbytes", "triton", "peft")
_SCHEMES = ("int8", "int4", "nf4")
_MARK = "qbackends-verdict:"


def versions() -> dict[str, str | None]:
    """The version of each library that matters, or None where it is not installed."""
    found: dict[str, str | None] = {"qbackends": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        found[name] = next((dist.version for dist in metadata.distributions(name=name)), None)
    return found


def devices() -> list[torch.device]:
    """The CPU and each accelerator that torch sees."""
    kind = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    count = torch.accelerator.device_count() if kind else 0
    return [torch.device("cpu"), *(torch.device(str(kind), index) for index in range(count))]


def machine() -> dict[str, Any]:
    """The system, the processor and the accelerators."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": next(names, platform.processor() or platform.machine()),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "accelerators": [
            torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
            for device in devices()[1:]
        ],
    }


def examine(name: str, timeout: float) -> dict[str, Any]:
    """Try one backend in a subprocess. Its status is "ok", "unavailable" or "failed"."""
    # Without "-c" and the path, a clone that is the working directory could hide the install.
    start = (
        f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import _child; _child({name!r})"
    )
    try:
        child = subprocess.run(
            [sys.executable, "-c", start], capture_output=True, timeout=timeout, errors="replace"
        )
    except subprocess.TimeoutExpired:
        return failure(name, f"it gave no answer in {timeout:g} s; uninstall it or raise --timeout")
    answers = [line for line in child.stdout.splitlines() if line.startswith(_MARK)]
    if answers and child.returncode == 0:
        return dict(json.loads(answers[-1].removeprefix(_MARK)))
    code = child.returncode
    cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
    last = "".join(f": {line}" for line in child.stderr.strip().splitlines()[-1:])
    return failure(
        name, f"it killed its process ({cause}{last}); uninstall it, or name other backends"
    )


def failure(name: str, reason: str) -> dict[str, Any]:
    """The verdict on a backend that never got as far as answering."""
    return {"name": name, "status": "failed", "details": "", "reasons": [reason], "runs": []}


def _dtypes(device: torch.device) -> tuple[torch.dtype, ...]:
    """The dtypes in which models are run on ``device``."""
    if device.type == "cpu":
        return torch.float32, torch.bfloat16
    try:
        torch.empty(1, dtype=torch.bfloat16, device=device)
    except (TypeError, RuntimeError):  # an older Mac has none, which is no backend's fault
        return torch.float32, torch.float16
    return torch.float32, torch.float16, torch.bfloat16


def _verdict(name: str) -> dict[str, Any]:
    backend = registry.find(name)
    runs, reasons = [], []
    for device in devices():
        for dtype in _dtypes(device):
            for scheme in _SCHEMES:
                why = trial.refusal(
                    backend, LayerSpec(Scheme.parse(scheme), 256, 128, device, dtype)
                )
                if why is None:
                    runs.append({"device": str(device), "dtype": str(dtype)[6:], "scheme": scheme})
                elif why not in reasons:
                    reasons.append(why)
    try:
        details = backend.describe()
    except Exception as error:
        details = f"describe() raised {describe(error)}"
    broken = any(not reason.startswith("declined") for reason in reasons)
    status = "failed" if broken else "ok" if runs else "unavailable"
    return {"name": name, "status": status, "details": details, "reasons": reasons, "runs": runs}


def _child(name: str) -> None:
    with redirect_stdout(sys.stderr):
        verdict = _verdict(name)
    print(f"\n{_MARK}{json.dumps(verdict)}")
