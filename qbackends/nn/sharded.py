"""One rank's share of a layer that transformers has split for tensor parallelism."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..errors import WeightError
from ..integrations.layers import RunsOnLocalTensors
from .derived import Derived
from .linear import Linear


class Sharded(Derived, RunsOnLocalTensors):
    """A tensor-parallel ``nn.Linear`` whose part of the weight is the quantized layer ``shard``.

    transformers wraps its forward in collectives. That calls ``F.linear`` on ``weight``, which
    leads to the shard's kernel.
    """

    shard: Linear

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
