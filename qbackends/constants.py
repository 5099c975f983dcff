"""Constants in arithmetic on any device, with the CPU's rounding and no wait for the host."""

import torch
from torch import Tensor

from .integrations.pytorch import is_intercepted

_tables: dict[tuple[tuple[float, ...], torch.device], Tensor] = {}


def divide(values: Tensor, divisor: float) -> Tensor:
    """``values / divisor``, correctly rounded, for float32 or float64 values.

    Given a Python number, CUDA multiplies by its reciprocal, which often changes the last bit.
    """
    return values / values.new_full((), divisor)


def table(values: tuple[float, ...], device: torch.device) -> Tensor:
    """``values`` in float32 on ``device``. Never write to it: all callers share one tensor.

    A copy from the host would wait for the device on every call.
    """
    if is_intercepted():
        return torch.tensor(values, dtype=torch.float32, device=device)
    found = _tables.get((values, device))
    if found is not None:
        return found
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        # A graph cannot copy from the host, and what it makes has no values until it is replayed.
        return torch.stack([torch.full((), v, dtype=torch.float32, device=device) for v in values])
    with torch.inference_mode(False):
        made = torch.tensor(values, dtype=torch.float32, device=device)
    return _tables.setdefault((values, device), made)
