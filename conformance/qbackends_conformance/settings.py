"""torch's process-wide settings. A backend that changed them could widen its own tolerance."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

_Setting = tuple[Callable[[], Any], Callable[[Any], object]]


def _attribute(owner: object, name: str) -> _Setting:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _table() -> dict[str, _Setting]:
    backends: Any = torch.backends
    table: dict[str, _Setting] = {
        "the default dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "the handling of subnormal numbers": (
            lambda: not torch.tensor(1e-39, dtype=torch.float32) * 2 > 0,
            torch.set_flush_denormal,
        ),
        "the use of deterministic algorithms": (
            torch.are_deterministic_algorithms_enabled,
            torch.use_deterministic_algorithms,
        ),
        "the use of oneDNN": _attribute(backends.mkldnn, "enabled"),
    }
    precision = "the float32 matmul precision"
    if hasattr(backends.cuda.matmul, "fp32_precision"):
        table[f"{precision} on the CPU"] = _attribute(backends.mkldnn.matmul, "fp32_precision")
        table[f"{precision} on CUDA"] = _attribute(backends.cuda.matmul, "fp32_precision")
    else:
        table[precision] = torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    return table


@contextmanager
def kept() -> Iterator[list[str]]:
    """Put the settings back afterwards. The list then names those that had changed."""
    changed: list[str] = []
    table = _table()
    before = {name: read() for name, (read, _) in table.items()}
    try:
        yield changed
    finally:
        for name, (read, write) in table.items():
            if read() != before[name]:
                changed.append(name)
                write(before[name])


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Run torch on so many threads. Small layers are quickest, and repeat exactly, on one."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def poisoned() -> Iterator[None]:
    """Make ``torch.empty`` return NaNs, so that a value that is read but never written shows."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
