"""An embedding that reads its rows from the quantized head that it is tied to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from . import state
from .derived import Derived
from .linear import Linear
from .thawing import Thawing


class Embedding(Thawing, Derived):
    """Mixed into an ``nn.Embedding`` or a subclass, whose own forward then reads the head's table.

    The head is not a child module, so that it has one place and one name in the model.
    """

    head: Linear

    @classmethod
    def tie(cls, embedding: nn.Module, head: Linear) -> Embedding:
        """A stand-in for ``embedding`` that holds no weight of its own."""
        plain = type(embedding).forward is nn.Embedding.forward
        tied = (_PlainEmbedding if plain else cls).derive(embedding, without={"weight"})
        vars(tied)["head"] = head
        head._tied = True
        return tied

    @property
    def weight(self) -> Tensor:
        return _Rows(self.head) if is_compiling() else self.head.weight  # type: ignore[return-value]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self.head.weight = value  # type: ignore[misc]
        else:
            super().__setattr__(name, value)

    def _as_float(self) -> nn.Module:
        untied = object.__new__(self._origin[1])
        parameters = {**self._parameters, "weight": self.head._as_float().weight}
        vars(untied).update(vars(self), _parameters=parameters)
        del vars(untied)["head"]
        return untied

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, tied to a head in {self.head.scheme}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.head._apply(fn)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        state.write(self.head, destination, prefix, is_head=False)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *rest: Any,
    ) -> None:
        table = state_dict.get(prefix + "weight")
        if table is None:
            missing_keys.append(prefix + "weight")
        elif table.is_floating_point() or prefix + "packed" in state_dict:
            assign = local_metadata.get("assign_to_params_buffers", False)
            self.head._load_weight(state_dict, prefix, assign)
        others = state.without_weight(state_dict, prefix)
        super()._load_from_state_dict(others, prefix, local_metadata, strict, missing_keys, *rest)


class _PlainEmbedding(Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return self.head._embed(input)


class _Rows:
    """The table in a traced graph, where a subclass's lookup must not dequantize all of it."""

    def __init__(self, head: Linear) -> None:
        self.head, self.dtype, self.device = head, head.spec.dtype, head.spec.device

    def __getattr__(self, name: str) -> Any:
        return getattr(self.head.weight, name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.embedding:
            return args[1].head._embed(args[0])
        real = [arg.head.weight if isinstance(arg, _Rows) else arg for arg in args]
        return func(*real, **(kwargs or {}))
