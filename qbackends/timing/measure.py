"""Time contenders in turns, so that a noisy machine slows them all alike."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import torch

from ..errors import BackendError
from .cases import FLOAT, Calls, Case, wait


class Memory:
    """A buffer that is larger than a device's caches. Reading it empties them, and is timed."""

    def __init__(self, device: torch.device) -> None:
        self._values = torch.ones(1 << 26, dtype=torch.float32, device=device)
        self._rates: list[float] = []

    def read(self) -> None:
        wait(self._values.device)
        start = time.perf_counter()
        self._values.sum()
        wait(self._values.device)
        self._rates.append(self._values.nbytes / (time.perf_counter() - start))

    @property
    def bandwidth(self) -> float:
        """The bytes that it has read in a second, as a median."""
        return median(self._rates)


@dataclass(frozen=True)
class Timing:
    """One contender's medians for a case, or else ``refusal``, which says why it has none."""

    case: Case
    contender: str
    seconds: float | None = None
    speedup: float | None = None
    weight_bytes: int | None = None
    refusal: str | None = None


def race(case: Case, backends: Sequence[str], rounds: int, memory: Memory) -> list[Timing]:
    """A speed-up is the median of each round's ratio to float. A first round only warms up."""
    calls, refusals = {}, {}
    for name in (FLOAT, *backends):
        try:
            calls[name] = Calls(case, name)
        except BackendError as error:
            refusals[name] = _reason(error, name)
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + rounds):
        for name in [name for name in calls if name not in refusals]:
            memory.read()
            try:
                seconds[name].append(calls[name].time())
            except BackendError as error:
                refusals[name] = _reason(error, name)

    def timing(name: str) -> Timing:
        if name in refusals:
            return Timing(case, name, refusal=refusals[name])
        ratios = [plain / own for plain, own in zip(seconds[FLOAT], seconds[name], strict=True)]
        return Timing(case, name, median(seconds[name][1:]), median(ratios[1:]), calls[name].nbytes)

    return [timing(name) for name in (FLOAT, *backends)]


def _reason(error: BackendError, name: str) -> str:
    """The backend's own line, from the message that no backend can run the layer."""
    return str(error).partition(f"\n  {name} ")[2].rpartition("\n")[0] or str(error)
