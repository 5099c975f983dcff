"""The arguments of a call to the model, and the joining of many into batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import CalibrationError, Error, describe

BATCH_TOKENS = 2048


@dataclass(frozen=True)
class Batch:
    """The arguments of one call. If ``joins``, they are [rows, tokens] and can be stacked."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    joins: bool = False

    def items(self) -> list[tuple[int | str, Any]]:
        """The arguments by place or name. A dict that is the only one stands for its entries."""
        if len(self.args) == 1 and not self.kwargs and isinstance(self.args[0], Mapping):
            return list(self.args[0].items())
        return [*enumerate(self.args), *self.kwargs.items()]

    def run(self, model: nn.Module, device: torch.device) -> Any:
        """Call ``model`` on a copy of the arguments, since it may write into them."""
        return model(*_copy(self.args, device), **_copy(self.kwargs, device))

    def blamed(self, problem: str, remedy: str) -> AbstractContextManager[None]:
        """``blamed``, with a description of this batch."""
        return blamed(f"{problem} ({self})", remedy)

    @property
    def tokens(self) -> int:
        """The rows that a layer is likely to see."""
        first = next((value for _, value in self.items() if isinstance(value, Tensor)), None)
        if first is None:
            return 1
        return first.shape[:-1].numel() if first.is_floating_point() else first.numel()

    def real_rows(self, x: Tensor) -> Tensor | None:
        """Which rows of a layer's input are not padding, where padding could not be cut off."""
        mask = dict(self.items()).get("attention_mask")
        fits = isinstance(mask, Tensor) and x.shape[:-1] in (mask.shape, (mask.numel(),))
        return mask.flatten() != 0 if fits and mask is not None else None

    def __str__(self) -> str:
        return ", ".join(
            f"{key}: {value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else str(key)
            for key, value in self.items()
        )


@contextmanager
def blamed(problem: str, remedy: str) -> Iterator[None]:
    """Turn a model's own error into a CalibrationError."""
    try:
        yield
    except (Error, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise CalibrationError(f"{problem}: {describe(error)}. {remedy}") from error


def join(samples: Iterable[Batch], tokens: int = BATCH_TOKENS) -> list[Batch]:
    """Put sequences of the same length together, up to ``tokens`` tokens a batch."""
    kinds: dict[object, list[Batch]] = {}
    for index, sample in enumerate(samples):
        kinds.setdefault(str(sample) if sample.joins else index, []).append(sample)
    batches = []
    for kind in kinds.values():
        step = max(1, tokens // kind[0].tokens)
        for first, *rest in (kind[start : start + step] for start in range(0, len(kind), step)):
            args = [_cat(a, [r.args[i] for r in rest]) for i, a in enumerate(first.args)]
            kwargs = {k: _cat(v, [r.kwargs[k] for r in rest]) for k, v in first.kwargs.items()}
            batches.append(Batch(tuple(args), kwargs, first.joins))
    return batches


def _copy(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to(device, copy=True)
    if isinstance(value, Mapping):
        return {key: _copy(item, device) for key, item in value.items()}
    return type(value)(_copy(v, device) for v in value) if type(value) in (list, tuple) else value


def _cat(first: Any, rest: list[Any]) -> Any:
    if rest and isinstance(first, Mapping):
        return {key: _cat(value, [other[key] for other in rest]) for key, value in first.items()}
    return torch.cat([first, *rest]) if rest and isinstance(first, Tensor) else first
