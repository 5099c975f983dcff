"""Compare a decoder with the model's own forward before trusting it with that model."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .guard import Declined
from .interface import Decoder, Part, Run
from .rotary import Rotary

TOKENS = 6
POSITION = 40
"""Where the tokens start, so that a wrong frequency has turned the keys far enough to show."""
FIRST_BLOCK, LATER_BLOCKS = 0.04, 0.3
"""The relative error that the median token may have. Backends round their inputs to 8 bits, so the
smallest difference grows to the size of that rounding, and then on through the blocks."""

OwnForward = Callable[[Tensor], tuple[Tensor, Tensor, list[tuple[Tensor, Tensor]]]]
"""From positions [1, n], the embeddings, the hidden states, and each block's keys and values."""


def check(decoder: Decoder, rotary: Rotary, own_forward: OwnForward) -> None:
    """Run a prompt and then one token through both, and decline if they disagree."""
    x, wanted, blocks = own_forward(torch.arange(POSITION, POSITION + TOKENS)[None])
    x, tables, last = x[0].float().contiguous(), rotary.at(POSITION + TOKENS), TOKENS - 1
    (past,), prompt, _ = decoder.step([Run(x[:last], None, 0, POSITION, tables, last)], False)
    head = decoder.spec.head
    run = Run(x[last:], past, last, POSITION + last, tables, 1)
    (past,), hidden, logits = decoder.step([run], bool(head))
    for block, pair in enumerate(blocks):
        found = past.read(block, 0, TOKENS)
        for name, ours, theirs in zip(("keys", "values"), found, pair, strict=True):
            by_token = (tensor.transpose(0, 1).flatten(1) for tensor in (ours, theirs[0]))
            limit = LATER_BLOCKS if block else FIRST_BLOCK
            _compare(f"the {name} of block {block}", *by_token, limit=limit)
    _compare("the hidden states", torch.cat([prompt, hidden]), wanted[0], limit=LATER_BLOCKS)
    if head:
        own = torch.cat([_apply(part, hidden.to(decoder.spec.dtype)) for part in head], dim=1)
        _compare("the logits", logits, own, limit=FIRST_BLOCK)  # type: ignore[arg-type]


def _apply(part: Part, x: Tensor) -> Tensor:
    x = x if part.perm is None else x[:, part.perm]
    y = x @ part.matrix.T if isinstance(part.matrix, Tensor) else part.matrix.matmul(x)
    return y if part.bias is None else y + part.bias


def _compare(what: str, *pair: Tensor, limit: float) -> None:
    """The median leaves room for a token that a near tie sends to another expert."""
    ours, theirs = (tensor.double() for tensor in pair)
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-30)
    if not (error := float(errors.median())) <= limit:
        raise Declined(f"{what} differ from the model's own by {error:.0%}")
