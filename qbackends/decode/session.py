"""A model's decoder: chosen at the first call, and again whenever the model has changed."""

from __future__ import annotations

import logging
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import registry
from ..errors import BackendError, describe, warn
from ..integrations import decoding as hf
from ..interface import QuantLinear
from ..process import complete, fork_safe
from ..trial import is_out_of_memory
from . import trial
from .cache import Cache
from .engine import Cancelled, Engine, Job
from .families import Family
from .guard import Declined, Snapshot, check_functions, is_original
from .interface import Decoder, DecoderSpec, Part, Run
from .reading import Reader, parts_of

_lock = fork_safe(threading.RLock())
_log = logging.getLogger("qbackends")


def embed(body: Any, family: Family, ids: Tensor | None, x: Tensor | None = None) -> Tensor:
    """What the first block gets, from ``ids`` or from their embeddings."""
    found: Tensor = getattr(body, family.embedding)(ids) if x is None else x
    return found * body.embedding_multiplier if family.has_multipliers else found


class Session:
    """One reading of a model, with the decoder that serves it or the reason why none does.

    It does not refer to the body that holds it, so dropping a model frees its memory at once.
    """

    def __init__(self, body: Any, family: Family, head: nn.Module | None) -> None:
        self.head, self.owner = head, object()
        self.obstacle: str | None = None
        self.head_obstacle: str | None = None
        self.last_declined: str | None = None
        try:
            with torch.no_grad():
                self._choose(body, family)
        except Declined as reason:
            self.obstacle = str(reason)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.obstacle = f"reading it failed ({describe(error)})"
            warn(f"The model decodes with its own slower code, since {self.obstacle}.")
        roots = [child for name, child in body.named_children() if name != family.embedding]
        self.children = _outline(body)
        roots += [] if head is None else [head]
        self.snapshot = Snapshot(roots, body.config, type(body).__module__)

    def is_current(self, body: Any, head: nn.Module | None) -> bool:
        return (
            head is self.head
            and _outline(body) == self.children
            and self.snapshot.is_current(body.config)
        )

    def _choose(self, body: Any, family: Family) -> None:
        if hf.has_global_hooks():
            raise Declined("torch has a hook for every module")
        if not is_original(body._origin[1].forward):
            raise Declined(f"{type(body).__name__}.forward has been patched")
        check_functions(type(body))
        head: tuple[Part, ...] = ()
        try:
            head = parts_of(self.head, "the head")
        except Declined as reason:
            self.head_obstacle = str(reason)
        reader = Reader(body, family)
        spec, self.rotary = reader.spec(head), reader.rotary
        kind = _decoder_for(spec)
        try:
            decoder = kind(spec)
            trial.check(decoder, self.rotary, partial(_own_forward, body, family))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            fault = str(error) if isinstance(error, Declined) else describe(error)
            reason_text = f"the {kind.name} decoder failed its trial: {fault}"
            warn(f"The model decodes with its own slower code, since {reason_text}.")
            raise Declined(reason_text) from None
        self.engine = Engine(decoder)

    def open(self, cache: Any) -> Cache:
        if self.obstacle is not None:
            raise Declined(self.obstacle)
        return Cache(cache, self.engine.decoder, self.owner)

    def note(self, reason: Declined) -> None:
        """Keep, for ``report``, why a call took a slower path."""
        self.last_declined = str(reason)
        _log.debug("A call was left to transformers, since %s.", reason)

    def advance(
        self,
        cache: Cache,
        runs: Sequence[Run],
        pads: tuple[int, ...],
        columns: int,
        logits: bool,
        cancelled: threading.Event | None = None,
    ) -> list[list[Tensor]]:
        """Add ``columns`` to ``cache``, and give each run's results in pieces.

        After an error or an interruption, the cache is as it was.
        """
        job = Job(runs, logits, cancelled)
        try:
            self.engine.run(job)
        except Exception as error:
            if isinstance(error, Cancelled) or is_out_of_memory(error):
                raise
            raise BackendError(
                f"The {self.engine.decoder.name} decoder failed ({describe(error)}). To use the "
                "model's own code, set QBACKENDS_FUSE=0 and call qbackends.apply again."
            ) from error
        complete(partial(cache.write, job.pasts, pads, cache.length + columns))
        return job.results


def _outline(body: Any) -> list[Any]:
    return [body.training, body._origin[1].forward, *body.children()]


def _decoder_for(spec: DecoderSpec) -> type[Decoder]:
    names = {part.matrix.name for part in spec.parts() if isinstance(part.matrix, QuantLinear)}
    found = registry.discover().decoders
    if not names:
        raise Declined("none of its layers is quantized")
    reason = f"no decoder serves layers on {', '.join(sorted(names))}"
    for kind in (found[name] for name in sorted(names) if name in found and found[name].automatic):
        if (declined := kind.decline(spec)) is None:
            return kind
        reason = f"the {kind.name} decoder declined: {declined}"
    raise Declined(reason)


def _own_forward(body: Any, family: Family, positions: Tensor) -> Any:
    """It skips the embedding, which may have hooks, by starting from random rows of its size."""
    from transformers import DynamicCache

    weight = getattr(body, family.norm).weight
    shape, generator = (*positions.shape, len(weight)), torch.Generator().manual_seed(0)
    x = torch.randn(shape, generator=generator, dtype=torch.float32).to(weight)
    cache = DynamicCache()
    hidden = hf.plain_forward(body, body._origin[1], x, positions.to(weight.device), cache)
    layers: list[Any] = cache.layers
    return embed(body, family, None, x), hidden, [(layer.keys, layer.values) for layer in layers]


class Holder:
    """Where a body keeps its session. A copy or a pickle of it has none yet."""

    def __init__(self, family_name: str, head: nn.Module | None) -> None:
        self.family_name, self.head = family_name, head
        self.session: Session | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Holder, (self.family_name, self.head)

    def current(self, body: Any, family: Family) -> Session:
        """The session for ``body`` as it is now."""
        session = self.session
        if session is None or not session.is_current(body, self.head):
            with _lock:
                if self.session is session or self.session is None:
                    self.session = session = None  # frees what the old one kept alive
                    self.session = Session(body, family, self.head)
                session = self.session
        return session
