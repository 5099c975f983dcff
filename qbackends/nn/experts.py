"""A mixture of experts as ordinary linear layers, in place of transformers' 3-D parameters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import WeightError
from ..integrations.layers import apply_gate, apply_post_norm
from . import state, to_float
from .derived import Derived


class Arrangement(NamedTuple):
    """How a module stores its experts, by the flags that transformers' experts classes set."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    is_concatenated: bool

    @property
    def projections(self) -> tuple[str, str]:
        return ("gate_up_proj" if self.has_gate else "up_proj", "down_proj")


_BATCHED = Arrangement(has_gate=True, has_bias=False, is_transposed=True, is_concatenated=True)


def arrangement(module: Any) -> Arrangement:
    """How a float or quantized experts module arranges its weights."""
    if not _has_interface(module):
        return _BATCHED
    return Arrangement(*(bool(getattr(module, flag)) for flag in Arrangement._fields))


def is_experts(module: nn.Module) -> bool:
    """Whether ``module`` holds experts that we can split, with their weights still in 3-D."""
    stacks = [module._parameters.get(name) for name in arrangement(module).projections]
    if stacks[0] is None or stacks[1] is None or not stacks[0].ndim == stacks[1].ndim == 3:
        return False
    if _has_interface(module):
        return True
    count, inner, width = stacks[1].shape
    return len(module._parameters) == 2 and stacks[0].shape == (count, width, 2 * inner)


def _has_interface(module: nn.Module) -> bool:
    return all(hasattr(module, flag) for flag in Arrangement._fields)


class Experts(Derived):
    """Experts as linear layers, mixed into a transformers class whose gate and norm it keeps.

    Expert ``i`` is the child ``str(i)``. That holds ``down_proj`` and one of: ``gate_up_proj``;
    ``gate_proj`` and ``up_proj``; or, with no gate, ``up_proj``.
    """

    _count: int
    down_proj: Any = state.ENTRY

    @classmethod
    def of(cls, module: Any, layers: Sequence[Mapping[str, nn.Module]]) -> Experts:
        """A stand-in for ``module`` that has the given layers for each expert."""
        names = arrangement(module).projections
        kind = Experts if _has_interface(module) else _Batched
        experts = kind.derive(module, without={*names, *(f"{name}_bias" for name in names)})
        experts._count = len(layers)
        for index, expert in enumerate(layers):
            experts.add_module(str(index), nn.ModuleDict(expert).train(module.training))
        return experts

    @classmethod
    def split(cls, module: Any) -> Experts:
        """A stand-in for ``module`` whose float layers are views of its parameters."""
        names, indices = arrangement(module).projections, range(len(module.down_proj))
        return cls.of(module, [{name: _slice(module, name, i) for name in names} for i in indices])

    def __setattr__(self, name: str, value: Any) -> None:
        if name.removesuffix("_bias") in arrangement(self).projections:
            raise WeightError(
                f"Quantized experts have no {name!r} to replace. Write to one expert's layer, or "
                "call qbackends.dequantize on the experts first."
            )
        super().__setattr__(name, value)

    def _as_float(self) -> nn.Module:
        """The module that this one stands in for, with 3-D float parameters."""
        held, stacks = arrangement(self), {}

        def read(projection: str, name: str) -> Iterator[Tensor]:
            for parts in self._layers(projection):
                tensors = [getattr(part, name) for part in parts]
                yield torch.stack(tensors, dim=0 if held.is_concatenated else 1).flatten(0, 1)

        for projection in held.projections:
            matrices = read(projection, "weight")
            stacks[projection] = torch.stack([m.T if held.is_transposed else m for m in matrices])
            if held.has_bias:
                stacks[f"{projection}_bias"] = torch.stack(list(read(projection, "bias")))
        without = {"_count", *map(str, range(self._count))}
        return to_float.rebuilt(self, self._origin[1], to_float.parameters(stacks), without)

    def _layers(self: Any, projection: str) -> list[list[nn.Linear]]:
        """For each expert, its layer for ``projection``, or else the gate and up halves of that."""
        experts = [self._modules[str(index)] for index in range(self._count)]
        return [[e[projection]] if projection in e else [e.gate_proj, e.up_proj] for e in experts]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # A float model expects a 3-D tensor here, so it raises instead of keeping random experts.
        destination[prefix + "down_proj"] = torch.tensor([self._count], dtype=torch.int32)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        others = {k: v for k, v in state_dict.items() if k != prefix + "down_proj" or v.ndim != 1}
        super()._load_from_state_dict(others, prefix, *rest)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Run [tokens, hidden] through each token's experts. The other two are [tokens, k]."""
        wide = torch.promote_types(hidden_states.dtype, torch.float32)
        if torch.compiler.is_compiling() or not top_k_index.numel():
            return self._traceable(hidden_states, top_k_index, top_k_weights.to(wide))
        count, k = top_k_index.shape
        if count == 1:  # a decode step has nothing to sort
            y = self._each(top_k_index[0], [hidden_states] * k)
        else:
            experts, order = top_k_index.flatten().sort(stable=True)
            chosen, sizes = experts.unique_consecutive(return_counts=True)
            parts = hidden_states.index_select(0, order // k).split(sizes.tolist())
            y = self._each(chosen, parts).index_select(0, order.argsort())
        weighted = y.to(wide).view(count, k, -1) * top_k_weights.unsqueeze(2)
        return weighted.sum(1).to(hidden_states.dtype)

    def _each(self, chosen: Tensor, parts: Sequence[Tensor]) -> Tensor:
        results = [  # an index past the end is transformers' mark for "no expert here"
            self._expert(index, x) if index < self._count else torch.zeros_like(x)
            for index, x in zip(chosen.tolist(), parts, strict=True)
        ]
        return torch.cat(results)

    def _traceable(self, hidden_states: Tensor, top_k_index: Tensor, weights: Tensor) -> Tensor:
        """The forward for a tracer. Every expert runs, so routing cannot change the graph."""
        total = torch.zeros_like(hidden_states, dtype=weights.dtype)
        for index in range(self._count):
            tokens, slots = torch.where(top_k_index == index)
            y = self._expert(index, hidden_states[tokens])
            total.index_add_(0, tokens, y.to(weights.dtype) * weights[tokens, slots, None])
        return total.to(hidden_states.dtype)

    def _expert(self: Any, index: int, x: Tensor) -> Tensor:
        layers = self._modules[str(index)]._modules
        if not self.has_gate:
            hidden = self.act_fn(layers["up_proj"](x))
        elif "gate_up_proj" in layers:
            hidden = apply_gate(self, layers["gate_up_proj"](x))
        else:
            halves = (layers["gate_proj"](x), layers["up_proj"](x))
            joined = torch.stack(halves, dim=1 if self.is_concatenated else 2)
            hidden = apply_gate(self, joined.flatten(1))
        return apply_post_norm(self, layers["down_proj"](hidden), index)


class _Batched(Experts):
    """Experts without transformers' interface, whose own forward multiplies by 3-D weights."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super(Experts, self).forward(*args, **kwargs)

    @property
    def gate_up_proj(self) -> _Stack:
        return _Stack(self._layers("gate_up_proj"))

    @property
    def down_proj(self) -> _Stack:
        return _Stack(self._layers("down_proj"))


class _Stack:
    """A stand-in for [experts, in, out]. ``bmm`` runs the layers; other uses dequantize."""

    def __init__(self, experts: list[list[nn.Linear]]) -> None:
        self.experts = experts
        outputs = sum(part.out_features for part in experts[0])
        self.shape = (len(experts), experts[0][0].in_features, outputs)

    def _values(self) -> Tensor:
        return torch.stack([torch.cat([p.weight for p in parts]).T for parts in self.experts])

    def __getitem__(self, index: Any) -> Tensor:
        return self._values()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name.endswith("_") or name == "data":
            raise AttributeError(f"The weights of quantized experts have no {name!r}.")
        return getattr(self._values(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.bmm and isinstance(args[0], Tensor) and not kwargs:
            pairs = zip(args[0].unbind(), args[1].experts, strict=True)
            return torch.stack([torch.cat([part(x) for part in parts], -1) for x, parts in pairs])
        if not args or (isinstance(args[0], _Stack) and func.__name__.endswith("_")):
            raise WeightError("Cannot write to quantized experts. Write to one layer's weight.")
        real = [arg._values() if isinstance(arg, _Stack) else arg for arg in args]
        return func(*real, **(kwargs or {}))


def _slice(module: Any, name: str, index: int) -> nn.Linear:
    stack, held = getattr(module, name), arrangement(module)
    weight = stack.detach()[index].T if held.is_transposed else stack.detach()[index]
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, stack.requires_grad)
    if held.has_bias:
        biases = getattr(module, f"{name}_bias")
        layer.bias = nn.Parameter(biases.detach()[index].clone(), biases.requires_grad)
    return layer
