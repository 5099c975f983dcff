"""``calibrate``: from the caller's data to a quantized weight for each layer."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UsageError, warn
from ..integrations import distributed
from ..methods import calls, rtn
from ..methods.base import Method
from ..model.plan import Target
from ..progress import track
from ..scheme import Scheme
from ..weight import QuantWeight
from . import own_text, packed, temporary
from .data import batches, sources
from .data.batches import Batch
from .journal import Journal, digest

SAMPLES = 64


@dataclass(frozen=True)
class Data:
    """This process's calibration samples, and where to work on them.

    Attributes:
        keys: a hash of each process's samples. It is empty if the caller gave no data.
        device: where the caller asked to compute, if anywhere. ``entry`` is where inputs go.
        folder: where this process keeps the journal, if it keeps one.
        count: with ``length``, how many samples the caller asked for.
    """

    samples: list[Batch]
    keys: list[str]
    device: torch.device | None
    entry: torch.device
    folder: Path | None
    count: int | None
    length: int | None

    @contextmanager
    def running(self, model: nn.Module) -> Iterator[None]:
        """Put torch and ``model`` in the modes that calibration needs."""
        with (
            temporary.undone_on_interrupt(model),
            temporary.plain_modes(self.entry),
            temporary.evaluating(model),
        ):
            yield

    def journal(self, model: nn.Module, settings: Iterable[object]) -> Journal:
        """The journal of a run on this data, with these settings and the model's float tensors."""
        floats = [tensor for tensor in model.parameters() if not tensor.is_meta]
        key = chain(self.keys, settings, [getattr(model, "config", None)], floats)
        with distributed.together():
            return Journal(self.folder, key)


def read(
    model: nn.Module,
    targets: Sequence[Target],
    data: Any,
    *,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
    resume: str | os.PathLike[str] | None = None,
    samples: int | None = None,
    length: int | None = None,
) -> Data:
    """Read calibration data for the layers ``targets``. None gives no samples.

    Args:
        data: anything that ``apply`` takes as ``calibration``.
        device: where to compute, a block at a time. The default is where the model is.
        resume: a folder that keeps finished layers, so that a killed run can resume.
        samples: the windows of text to use.
        length: the tokens in a window.
    """
    for name, value in (("samples", samples), ("length", length)):
        if value is not None and (type(value) is not int or value < 1):
            raise UsageError(f"{name} cannot be {value!r}. Use a positive integer.")
    chosen = None if device is None else distributed.usable(device)
    entry = chosen or next((p.device for p in model.parameters() if not p.is_meta), None)
    entry = entry or torch.device("cpu")
    folder = None if resume is None or distributed.rank() else Path(resume)
    empty = Data([], [], chosen, entry, folder, samples, length)
    if data is None:
        return empty
    with empty.running(model):
        if isinstance(data, str) and data == "self":
            data, length = _write_texts(model, targets, empty), None  # they are already cut to fit
        with distributed.together():
            found = sources.samples(model, data, tokenizer, length, samples or SAMPLES, spread=True)
    found, keys = _share(found)
    return replace(empty, samples=found, keys=keys)


def _write_texts(model: nn.Module, targets: Sequence[Target], data: Data) -> dict[str, Tensor]:
    """Each token needs every layer, so those that are not loaded are packed in int8."""
    absent = [t for t in targets if t.module.weight.is_meta and own_text.can_write(model)]
    with (
        temporary.moved(model.modules(), data.device),
        packed.standing_in(packed.copy(absent, Scheme(), data.entry)),
    ):
        return own_text.generate_texts(model, targets, data.entry, data.count, data.length)


def calibrate(
    model: nn.Module, targets: Sequence[Target], method: Method, data: Any, **options: Any
) -> dict[str, QuantWeight]:
    """Quantize ``targets`` by ``method``, and return their weights by name. The model is unchanged.

    ``data`` is what ``read`` gave, or else is read with ``options``. A target whose weight is on
    the meta device is read with ``matrix()`` when the data reaches its block, and dropped
    afterwards. In a process group, every process must make this call.
    """
    from .sequential import Scheduler  # only this needs greenlet

    data = data if isinstance(data, Data) else read(model, targets, data, **options)
    _warn_if_little(sum(distributed.gather(sum(each.tokens for each in data.samples))), targets)
    settings = [f"{target.name} {target.spec.scheme}" for target in targets]
    if method.name.lower() != calls.GPTQ:  # released journals are all GPTQ's, and do not name it
        settings.append(method.name)
    with data.running(model):
        scheduler = Scheduler(model, targets, method, data.journal(model, settings), data.device)
        with scheduler.running(batches.join(data.samples), data.entry) as steps:
            for _ in track(targets, "Calibrating"):
                next(steps, None)
        weights = scheduler.weights
        del scheduler, steps
        unseen = [target for target in targets if target.name not in weights]
        for target in unseen:
            weights[target.name] = rtn.quantize(target.matrix(), target.spec.scheme)
    _warn_of_unseen(unseen, method)
    return weights


def _share(samples: list[Batch]) -> tuple[list[Batch], list[str]]:
    """This process's samples, and a hash of each process's data.

    Processes that were given the same data split it. Otherwise each keeps its own.
    """
    keys = distributed.gather(
        digest(x for sample in samples for item in sample.items() for x in item)
    )
    if len(set(keys)) == 1:
        samples = samples[distributed.rank() :: distributed.count()]
    return samples, keys


def _warn_if_little(tokens: int, targets: Sequence[Target]) -> None:
    widest = max((target.spec.in_features for target in targets), default=0)
    if tokens < widest:
        warn(
            f"The calibration data has only {tokens} tokens, too few for layers of {widest} "
            "inputs, so the result will be little better than rounding. Use tens of thousands of "
            "tokens: give more data, and raise the samples or their length if you set them.",
            stacklevel=5,
        )


def _warn_of_unseen(unseen: Sequence[Target], method: Method) -> None:
    if unseen:
        names = ", ".join(repr(target.name) for target in unseen[:8])
        more = f" and {len(unseen) - 8} more" if len(unseen) > 8 else ""
        warn(
            f"No calibration token reached {names}{more}, so rounding was used there instead of "
            f"{method.name}. More varied data reaches more experts.",
            stacklevel=5,
        )
