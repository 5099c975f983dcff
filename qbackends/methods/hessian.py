"""A layer's input statistics, damped, ordered and factored for GPTQ."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import pad

from ..constants import divide

DAMPING = 0.01
"""The least share of the median diagonal that is added to every diagonal entry."""
TIED_DAMPING = 0.1
"""The same for a head that is also the embedding table, where every input counts alike."""
SAMPLING = 0.25
"""Each input's own diagonal entry also grows, by the share ``SAMPLING * inputs / tokens``."""


@dataclass(frozen=True)
class Hessian:
    """XᵀX of a layer's inputs X [tokens, in]. An error ``e`` in a row of weights costs e H eᵀ.

    Attributes:
        matrix: [in, in], damped, and divided by ``unit`` so that its median diagonal is about 1.
        order: int64 [in], the columns in the order in which they are rounded: the groups with the
            largest inputs first, and so too within each group.
        root: upper triangular [in, in], with ``root @ root.T == matrix[order][:, order]``.
    """

    matrix: Tensor
    order: Tensor
    root: Tensor
    unit: float


def factor(
    gram: Tensor, tokens: int, damping: float = DAMPING, group: int | None = None
) -> Hessian:
    """Damp and factor a finite XᵀX, which may be singular or zero, for groups of this size.

    Correlations seen in few tokens are mostly chance, so the fewer there are for each
    input, the closer the result is to plain rounding. Otherwise errors would be pushed onto
    inputs that are idle in this text, but not in the next. A dead input is simply rounded.
    """
    # With the mean for a unit, one token's massive activations would damp every input.
    live = gram.diagonal()[gram.diagonal() > 0]
    unit = max(float(live.median()), 1e-12 * float(live.max())) if len(live) else 1.0
    ridge = SAMPLING * len(gram) / tokens
    damping += min(1, len(gram) / tokens) ** 0.5
    last_first = _order(gram.diagonal(), group or len(gram)).flip(0)
    while True:
        matrix = divide(gram, unit)
        matrix.diagonal().mul_(1 + ridge).add_(damping)
        try:
            lower = torch.linalg.cholesky(matrix[last_first[:, None], last_first])
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            if damping > 1e18:  # far above every entry, so the matrix cannot be finite
                raise
            damping *= 10
        else:
            return Hessian(matrix, last_first.flip(0), lower.flip(0, 1), unit)


def costs(hessian: Hessian) -> Tensor:
    """The cost [in] of each column's squared error, after later columns compensate for it."""
    return hessian.root.diagonal().square()[hessian.order.argsort()]


def regress(hessian: Hessian, halves: Tensor) -> Tensor:
    """The change of weights [out, in] that best adds E [tokens, out] to the layer's outputs.

    ``halves`` is EᵀX [2, out, in] for two halves of the tokens. Their difference is all
    noise, so each direction is shrunk by the share of it that is noise (James-Stein).
    Otherwise every layer would overfit the data, and add that error to the residual stream.
    """
    whitened = solve_triangular(
        hessian.root, divide(halves[..., hessian.order], hessian.unit).mT, upper=True
    )
    total, noise = whitened[0] + whitened[1], whitened[0] - whitened[1]
    signal = (1 - noise.square().sum(1) / total.square().sum(1)).nan_to_num(0).clamp(0, 1)
    change: Tensor = solve_triangular(hessian.root.T, total * signal[:, None], upper=False)
    return change[hessian.order.argsort()].T


def _order(sizes: Tensor, group: int) -> Tensor:
    """The smallest inputs go last, where nothing can compensate for their errors."""
    totals = pad(sizes, (0, -len(sizes) % group)).view(-1, group).sum(1)
    ranks = totals.argsort(descending=True, stable=True).argsort()
    columns = sizes.argsort(descending=True, stable=True)
    return columns[ranks[columns // group].argsort(stable=True)]
