"""A mixture of experts as ordinary linear layers, in place of transformers' 3-D parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .derived import Derived

_LAYOUT = ("has_gate", "has_bias", "is_transposed", "is_concatenated")


def is_experts(module: nn.Module) -> bool:
    """Whether ``module`` follows transformers' experts interface, with its weights still in 3-D."""
    return all(hasattr(module, flag) for flag in _LAYOUT) and all(
        getattr(module._parameters.get(name), "ndim", 0) == 3 for name in _projections(module)
    )


def _projections(module: nn.Module) -> tuple[str, str]:
    return ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")


class Experts(Derived):
    """Mixed into a transformers experts class, whose gate and norm it keeps.

    Expert ``i`` is the child ``str(i)``. That holds ``down_proj`` and one of: ``gate_up_proj``;
    ``gate_proj`` and ``up_proj``; or, with no gate, ``up_proj``.
    """

    _count: int

    @classmethod
    def of(cls, module: Any, layers: Sequence[Mapping[str, nn.Module]]) -> Experts:
        """A stand-in for ``module`` that has the given layers for each expert."""
        names = _projections(module)
        experts = cls.derive(module, without={*names, *(f"{name}_bias" for name in names)})
        experts._count = len(layers)
        for index, expert in enumerate(layers):
            experts.add_module(str(index), nn.ModuleDict(expert).train(module.training))
        return experts

    @classmethod
    def split(cls, module: Any) -> Experts:
        """A stand-in for ``module`` whose float layers are views of its parameters."""
        names, indices = _projections(module), range(len(module.down_proj))
        return cls.of(module, [{name: _slice(module, name, i) for name in names} for i in indices])

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # A float model expects a 3-D tensor here, so it raises instead of keeping random experts.
        destination[prefix + "down_proj"] = torch.tensor([self._count], dtype=torch.int32)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        others = {k: v for k, v in state_dict.items() if k != prefix + "down_proj" or v.ndim != 1}
        super()._load_from_state_dict(others, prefix, *rest)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[tokens, hidden], and each token's experts and their weights, both [tokens, k]."""
        wide = torch.promote_types(hidden_states.dtype, torch.float32)
        total = torch.zeros_like(hidden_states, dtype=wide)
        tracing = torch.compiler.is_compiling()
        for index in range(self._count) if tracing else top_k_index.unique().tolist():
            if index >= self._count:  # transformers' mark for "no expert here"
                continue
            tokens, slots = torch.where(top_k_index == index)
            y = self._expert(index, hidden_states[tokens])
            total.index_add_(0, tokens, y.to(wide) * top_k_weights[tokens, slots, None].to(wide))
        return total.to(hidden_states.dtype)

    def _expert(self: Any, index: int, x: Tensor) -> Tensor:
        layers = self._modules[str(index)]
        if not self.has_gate:
            hidden = self.act_fn(layers["up_proj"](x))
        elif "gate_up_proj" in layers:
            hidden = self._apply_gate(layers["gate_up_proj"](x))
        else:
            halves = (layers["gate_proj"](x), layers["up_proj"](x))
            joined = torch.stack(halves, dim=1 if self.is_concatenated else 2)
            hidden = self._apply_gate(joined.flatten(1))
        y: Tensor = layers["down_proj"](hidden)
        if getattr(self, "has_post_expert_norm", False):
            y = self._apply_post_expert_norm(y, torch.full((y.shape[0],), index, device=y.device))
        return y


def _slice(module: Any, name: str, index: int) -> nn.Linear:
    stack = getattr(module, name)
    weight = stack.detach()[index].T if module.is_transposed else stack.detach()[index]
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, stack.requires_grad)
    if module.has_bias:
        biases = getattr(module, f"{name}_bias")
        layer.bias = nn.Parameter(biases.detach()[index].clone(), biases.requires_grad)
    return layer
