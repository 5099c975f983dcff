"""A call of a model's body with a cache, on the decoder."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..integrations import decoding as hf
from .cache import Cache
from .families import Family
from .guard import Declined
from .interface import KeyValues, Run
from .session import Session, embed

_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


class Batch(NamedTuple):
    """The rows of a call: each one's padding, cache, and position at its first new token."""

    pads: tuple[int, ...]
    pasts: tuple[KeyValues | None, ...]
    positions: list[int]

    def runs(self, session: Session, cache: Cache, x: Tensor, is_whole: bool) -> list[Run]:
        """The runs for embeddings [batch, columns, hidden], to get all rows or only the last."""
        x, runs = x.float().contiguous(), []
        starts = [max(0, pad - cache.length) for pad in self.pads]
        ends = [at + x.shape[1] - start for at, start in zip(self.positions, starts, strict=True)]
        rotary = session.rotary.at(max(ends))
        for row, (pad, past, position) in enumerate(zip(*self, strict=True)):
            rows = x[row, starts[row] :]
            kept = len(rows) if is_whole else 1
            cached = max(0, cache.length - pad)
            runs.append(Run(rows, past, cached, position, rotary, kept, cache.keeps_past))
        return runs


def read_batch(cache: Cache, rows: int, columns: int, mask: Any, positions: Any) -> Batch:
    """Decline unless padding is all on the left, and each row's positions count up by one."""
    if not rows or columns < 1:
        raise Declined("it has no new tokens")
    total, pads = cache.length + columns, (0,) * rows
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.shape != (rows, total):
            raise Declined("its attention mask is not [batch, tokens]")
        seen = mask.bool().cpu().numpy()
        if (seen[:, :-1] > seen[:, 1:]).any():
            raise Declined("it has padding that is not on the left")
        pads = tuple((total - seen.sum(axis=1)).tolist())
    starts = [min(max(0, pad - cache.length), columns - 1) for pad in pads]
    if positions is None:
        return Batch(pads, cache.read(pads), [cache.length + start for start in starts])
    if positions.shape not in ((1, columns), (rows, columns)) or positions.is_floating_point():
        raise Declined("its position_ids are not integers of the shape of its tokens")
    lists = positions.expand(rows, columns).tolist()
    own = [row[start:] for row, start in zip(lists, starts, strict=True)]
    if any(row != list(range(row[0], row[0] + len(row))) for row in own):
        raise Declined("its position_ids do not count up by one")
    return Batch(pads, cache.read(pads), [row[0] for row in own])


def check_options(config: Any, options: Mapping[str, Any]) -> None:
    """Decline a call that asks for more than the last hidden state, or has unknown arguments."""
    for name in _OUTPUTS:
        if getattr(config, name, False) if options.get(name) is None else options[name]:
            raise Declined(f"it asks for {name}")
    for name, value in options.items():
        is_default = value is None or (value is True and name in ("use_cache", "return_dict"))
        if not is_default and name not in (*_OUTPUTS, *hf.IDLE_ARGUMENTS):
            raise Declined(f"it has the argument {name}")
    if options.get("return_dict") is None and not config.return_dict:
        raise Declined("config.return_dict is off")


def forward(session: Session, body: Any, family: Family, arguments: Mapping[str, Any]) -> Any:
    """What the body's own ``forward`` would return. Padded positions get zeros."""
    options = dict(arguments)
    ids, x = options.pop("input_ids", None), options.pop("inputs_embeds", None)
    mask, positions = options.pop("attention_mask", None), options.pop("position_ids", None)
    given = hf.pop_cache(options)
    cache, spec = session.open(given), session.engine.decoder.spec
    tokens = x if ids is None else ids
    if (ids is None) == (x is None) or tokens.ndim != (3 if ids is None else 2):
        raise Declined("it needs either input_ids or inputs_embeds, with a batch dimension")
    rows, columns = tokens.shape[:2]
    slots = options.pop("cache_position", None)
    if slots is not None and slots.tolist() == list(range(cache.length, cache.length + columns)):
        slots = None
    check_options(body.config, options | {"cache_position": slots})
    batch = read_batch(cache, rows, columns, mask, positions)
    x = checked_input(session, embed(body, family, ids, x), rows, columns)
    results = session.advance(
        cache, batch.runs(session, cache, x, True), batch.pads, columns, False
    )
    hidden = x.new_zeros(x.shape, dtype=spec.dtype)
    for row, pieces in enumerate(results):
        if pieces:
            found = torch.cat(pieces)
            hidden[row, columns - len(found) :] = found
    return hf.body_output(body.config, hidden, given)


def checked_input(session: Session, x: Tensor, rows: int, columns: int) -> Tensor:
    weight = session.engine.decoder.spec.norm.weight
    if (type(x), x.shape, x.dtype, x.device) != (
        (Tensor, (rows, columns, len(weight)), weight.dtype, weight.device)
    ):
        raise Declined("its embeddings do not have the model's width, dtype and device")
    return x
