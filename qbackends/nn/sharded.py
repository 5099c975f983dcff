"""One rank's share of a layer that transformers has split for tensor parallelism."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import Error, WeightError
from ..scheme import Scheme
from ..weight import QuantWeight
from .derived import Derived
from .linear import Linear

_SMALLEST_GROUP = 16


class Sharded(Derived):
    """Mixed into the ``nn.Linear`` that transformers has wrapped with its collectives.

    The wrapper calls ``F.linear`` on ``weight``, which leads to the quantized shard's kernel.
    """

    shard: Linear
    _hf_quantized_needs_local_tp = True

    @classmethod
    def convert(cls, module: nn.Module, shard: Linear) -> None:
        """Change ``module`` in place, since transformers' wrapper refers to this very object."""
        module.add_module("shard", shard)
        module.__class__ = cls.combined_with(type(module))
        del module._parameters["weight"]

    @property
    def weight(self) -> Tensor:
        return self.shard.weight

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        raise WeightError(
            f"Layer {prefix[:-1]!r} holds only this rank's shard, so it cannot be saved. "
            "Quantize and save the model in a single process."
        )


def is_distributed(tensor: object) -> bool:
    return type(tensor).__name__ == "DTensor"


@contextmanager
def together(active: bool) -> Iterator[None]:
    """If one rank refuses, raise on all, so that none is left waiting for it."""
    if not active:
        yield
        return
    refusal = None
    try:
        yield
    except Error as error:
        refusal = error
    refusals: list[Error | None] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(refusals, refusal)
    if first := refusal or next(filter(None, refusals), None):
        raise first


def local_indices(weight: Any) -> tuple[Tensor, Tensor]:
    """The rows and the columns of a distributed [out, in] weight that this rank holds."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    found = []
    for dim, length in enumerate(weight.shape):
        index = torch.arange(length, device=weight.device_mesh.device_type).unsqueeze(1 - dim)
        kept = [p if getattr(p, "dim", -1) == dim else Replicate() for p in weight.placements]
        local = distribute_tensor(index, weight.device_mesh, kept, src_data_rank=None).to_local()
        found.append(local.flatten())
    return found[0], found[1]


def local_scheme(scheme: Scheme, width: int, columns: Tensor, name: str) -> Scheme:
    """The scheme in which ``columns`` of a weight keep their exact values.

    Where the split cuts groups, they are divided into smaller ones that repeat the scale.
    """
    if len(columns) == width:
        return scheme
    group = columns // scheme.group_width(width)
    edges = (torch.nonzero(group.diff()).flatten() + 1).tolist()
    if not edges:
        return replace(scheme, group_size=scheme.group_size and len(columns))
    size = math.gcd(*edges, scheme.group_width(width))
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
    zeros = None if weight.zeros is None else weight.zeros[:, groups]
    return QuantWeight.from_codes(
        scheme, weight.codes()[:, columns], weight.scales[:, groups], zeros
    )
