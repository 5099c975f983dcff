"""Join quantized weights and cut parts out of them, without changing any value."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import gcd

import torch
from torch import Tensor

from ..errors import WeightError
from ..scheme import Scheme
from ..weight import QuantWeight, narrowed

_SMALLEST_GROUP = 16


def concatenate(weights: Sequence[QuantWeight]) -> QuantWeight | None:
    """The weights as one, joined along ``out``; None if their schemes or permutations differ."""
    first, *rest = weights
    if not rest:
        return first
    if not all(_alike(first, other) for other in rest):
        return None
    tensors = {
        name: torch.cat([getattr(weight, name) for weight in weights])
        for name in first.tensors().keys() - {"perm"}
    }
    return replace(first, **tensors | {"scales": narrowed(tensors["scales"])})  # type: ignore[arg-type]


def _alike(one: QuantWeight, other: QuantWeight) -> bool:
    if (one.scheme, one.in_features) != (other.scheme, other.in_features):
        return False
    if one.perm is None or other.perm is None:
        return one.perm is other.perm
    return torch.equal(one.perm, other.perm)


def local_scheme(scheme: Scheme, width: int, columns: Tensor, name: str) -> Scheme:
    """The scheme in which ``columns`` of a weight keep their exact values.

    Where the split cuts groups, they are divided into smaller ones that repeat the scale.
    Two-level scales are multiplied out.
    """
    if len(columns) == width:
        return scheme
    scheme = replace(scheme, multipliers=None)
    group = columns // scheme.group_width(width)
    edges = (torch.nonzero(group.diff()).flatten() + 1).tolist()
    if not edges:
        return replace(scheme, group_size=scheme.group_size and len(columns))
    size = gcd(*edges, scheme.group_width(width))
    if size < min(_SMALLEST_GROUP, scheme.group_width(width)):
        raise WeightError(
            f"Tensor parallelism gives this rank {len(columns)} of the {width} inputs of layer "
            f"{name!r}, which cuts the groups of {scheme} into pieces of {size}. Use a group size "
            f"that divides {len(columns)}, or skip this layer."
        )
    return replace(scheme, group_size=size)


def cut(weight: QuantWeight, rows: Tensor, columns: Tensor, name: str) -> QuantWeight:
    """The part of ``weight`` at ``rows`` and ``columns``, with the same values."""
    weight = weight.select(rows)
    width = weight.in_features
    if len(columns) == width:
        return weight
    if weight.perm is not None:
        raise WeightError(
            f"Layer {name!r} has act-order groups, which a split along its inputs would cut. "
            "Quantize the float model again with qbackends, whose groups are not shuffled."
        )
    scheme = local_scheme(weight.scheme, width, columns, name)
    groups = columns[:: scheme.group_width(len(columns))] // weight.scheme.group_width(width)
    grids = {k: t[:, groups] for k, t in weight.one_level().tensors().items() if k != "packed"}
    return QuantWeight.from_codes(scheme, weight.codes()[:, columns], **grids)
