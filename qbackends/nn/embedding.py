"""An embedding that reads its rows from the quantized head that it is tied to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from ..errors import WeightError
from ..integrations import peft
from . import lazy, state, ties, to_float
from .derived import Derived
from .linear import Linear


class Embedding(state.SavesWeight, Derived):
    """An embedding with no table of its own, mixed into the class of the one that it replaces.

    The head is not a child module, so that it has one place and one name in the model.
    """

    head: Linear
    perm = state.ENTRY

    @classmethod
    def tie(cls, embedding: nn.Module, head: Linear) -> Embedding:
        """A stand-in for ``embedding`` that holds no weight of its own."""
        plain = type(embedding).forward is nn.Embedding.forward
        tied = (_PlainEmbedding if plain else cls).derive(embedding, without={"weight"})
        ties.attach(tied, head)
        return tied

    @property
    def weight(self) -> Tensor:
        return _Rows(self.head) if is_compiling() else self.head.weight  # type: ignore[return-value]

    def __setattr__(self, name: str, value: Any) -> None:
        """A new ``weight`` unties the embedding, and leaves the head as it is."""
        if name != "weight":
            super().__setattr__(name, value)
        elif isinstance(head := lazy.owner_of(value), Linear):
            ties.attach(self, head)
        elif isinstance(value, nn.Parameter):
            old = self.head
            to_float.become({self: self._as_float(value)})
            old._tied = bool(ties.embeddings(old))
        else:
            raise WeightError(
                f"An embedding's weight must be an nn.Parameter, not a {type(value).__name__}. "
                "To change the table that it shares with the head, assign to weight.data."
            )

    def _as_float(self, weight: Tensor | None = None) -> nn.Module:
        """A float embedding with this one's values and hooks."""
        weights = {"weight": self.head._parameter() if weight is None else weight}
        return to_float.rebuilt(self, self._origin[1], weights, {"head"})

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if peft.is_copying():
            return to_float.reduced(self._as_float())
        return super().__reduce_ex__(protocol)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        super().__setstate__(fields)  # type: ignore[no-untyped-call]
        ties.attach(self, self.head)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, tied to a head in {self.head.scheme}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.head._apply(fn)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _weight_owner(self) -> Linear:
        return self.head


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
