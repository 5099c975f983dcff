"""The private methods and flags of transformers' layers that quantized layers rely on."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class RunsOnLocalTensors:
    """A mix-in that makes transformers give a tensor-parallel layer plain tensors, not DTensors."""

    _hf_quantized_needs_local_tp = True


def apply_gate(experts: Any, gate_up: Tensor) -> Tensor:
    """The gated activation of an experts module, from the output of ``gate_up_proj``."""
    hidden: Tensor = experts._apply_gate(gate_up)
    return hidden


def apply_post_norm(experts: Any, y: Tensor, index: int) -> Tensor:
    """The output ``y`` of expert ``index``, normalized if this kind of experts module does that."""
    if getattr(experts, "has_post_expert_norm", False):
        y = experts._apply_post_expert_norm(y, torch.full((y.shape[0],), index, device=y.device))
    return y
