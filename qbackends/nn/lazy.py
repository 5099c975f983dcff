"""The float ``.weight`` of a layer that holds none.

Its shape, dtype and device cost nothing. Reading its values dequantizes, and writing to it, or to
any view of it, requantizes the layer.

It names the layer's device, but to torch's C++ it is a meta tensor. So code that would take its
memory without asking, as ``other.data = weight`` does, raises instead of reading a null pointer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NoReturn, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import functional

from ..errors import WeightError
from ..integrations import peft, pytorch
from ..integrations.pytorch import tree_leaves, tree_map_only
from ..interface import LayerSpec
from ..process import kept_for_worker


class Owner(Protocol):
    """What a lazy weight needs of its layer."""

    @property
    def spec(self) -> LayerSpec: ...
    def _values(self, dtype: torch.dtype) -> Tensor: ...
    def _checked_forward(self, input: Tensor, bias: Tensor | None) -> Tensor: ...
    def _embed(self, ids: Tensor) -> Tensor: ...
    def _write(self, values: Tensor) -> None: ...
    def _snapshot(self) -> Owner: ...


@dataclass
class _Storage:
    """A stand-in for the memory that a real weight would share with its views."""

    owner: Owner


# Each value keeps its layer alive, so an id in a key cannot be reused.
_storages: WeakValueDictionary[int, _Storage] = WeakValueDictionary()
_weights: WeakValueDictionary[tuple[int, LayerSpec], LazyWeight] = WeakValueDictionary()


def weight_of(owner: Owner) -> LazyWeight:
    """The lazy weight of ``owner``, which is the same object for as long as anyone holds it."""
    spec = owner.spec
    weight = _weights.get((id(owner), spec))
    if weight is None:
        shape = torch.empty(spec.out_features, spec.in_features, dtype=spec.dtype, device="meta")
        weight = LazyWeight(_storages.setdefault(id(owner), _Storage(owner)), (), shape)
        pytorch.pose_as_parameter(weight)
        _weights[id(owner), spec] = weight
    return weight


def owner_of(values: object) -> Owner | None:
    """The layer whose whole weight ``values`` is, if it is one."""
    return values._source.owner if isinstance(values, LazyWeight) and values._is_whole() else None


def release(owner: Owner, before: Owner) -> None:
    """Point the aliases of ``owner``'s old weight at ``before``, since in torch they keep it."""
    if (weight := _weights.pop((id(owner), before.spec), None)) is not None:
        _weights[id(before), before.spec] = weight
    if (storage := _storages.pop(id(owner), None)) is not None:
        storage.owner, _storages[id(before)] = before, storage


class LazyWeight(Tensor):
    """A layer's weight, or a view of it."""

    _source: _Storage
    _steps: tuple[Callable[[Tensor], Tensor], ...]
    _shape: Tensor

    @staticmethod
    def __new__(
        cls, source: _Storage, steps: tuple[Callable[[Tensor], Tensor], ...], shape: Tensor
    ) -> LazyWeight:
        """``steps`` lead from the whole weight to this view; ``shape`` is it on the meta device."""
        self = pytorch.without_storage(cls, shape)
        self._source, self._steps, self._shape = source, steps, shape
        return self

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._source.owner.spec.device

    def _is_whole(self) -> bool:
        return not self._steps

    def _view(self, whole: Tensor) -> Tensor:
        for step in self._steps:
            whole = step(whole)
        return whole

    def _whole(self) -> Tensor:
        owner = self._source.owner
        return owner._values(owner.spec.dtype)

    def _values(self) -> Tensor:
        return self._view(self._whole())

    @property
    def data(self) -> Tensor:
        return LazyWeight(self._source, self._steps, self._shape)

    @data.setter
    def data(self, values: Tensor) -> None:
        if not self._is_whole():
            raise WeightError("Cannot rebind a view of a quantized weight. Use copy_() on it.")
        owner = self._source.owner
        if owner_of(values) is owner:
            return
        before = owner._snapshot()
        owner._write(values)
        release(owner, before)
        _weights.pop((id(before), before.spec), None)  # this object stays with the layer
        fresh = weight_of(owner)
        Tensor.data.__set__(self, fresh)  # type: ignore[attr-defined]  # its shape may be new
        self._source, self._shape = fresh._source, fresh._shape
        if isinstance(self, torch.nn.Parameter):
            _weights[id(owner), owner.spec] = self

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if requires_grad:
            raise WeightError(
                "A quantized weight cannot be trained. Train an adapter such as LoRA on it, "
                "call qbackends.dequantize on the layer, or take a copy with weight.clone()."
            )
        return self

    def numpy(self, *, force: bool = False) -> Any:
        array = self._values().numpy(force=force)
        array.flags.writeable = False  # a write to this copy would be lost
        return array

    def tolist(self) -> Any:
        return self._values().tolist()

    def __float__(self) -> float:
        return float(self._values())  # torch.tensor([...]) calls this with dispatch turned off

    def new_tensor(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.new_empty(0).new_tensor(*args, **kwargs)  # torch's own would be on meta

    def new(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        return self.new_empty(0).new(*args, **kwargs)

    def __dlpack__(self, **options: Any) -> Any:
        if not options.get("copy"):  # a write through shared memory would be lost
            self._refuse_memory()
        return self._values().__dlpack__(**options)

    def data_ptr(self) -> int:
        # After a merge, PEFT only compares the head's pointer with the embedding's.
        return id(self._source) if peft.is_caller() else self._refuse_memory()

    def _refuse_memory(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise WeightError(
            "A quantized weight has no float memory to share. Take a copy of its values with "
            "weight.clone(), or call qbackends.dequantize on the layer."
        )

    apply_ = map_ = map2_ = share_memory_ = storage = const_data_ptr = _refuse_memory

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Dequantized {self._values()!r}"

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._values()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return kept_for_worker(self._values()).__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Send the two usual uses of a whole weight to the kernel, with no float copy."""
        kwargs = kwargs or {}
        weight = args[1] if len(args) > 1 else None
        if isinstance(weight, LazyWeight) and weight._is_whole():
            if func is functional.embedding and kwargs.get("max_norm") is None:
                return weight._source.owner._embed(args[0])
            if func is functional.linear and not isinstance(args[0], LazyWeight):
                bias = args[2] if len(args) > 2 else kwargs.get("bias")
                return weight._source.owner._checked_forward(args[0], bias)
        with pytorch.without_torch_function():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return args[0].device
        if func.namespace == "c10d":  # collectives write later, and their schemas do not say so
            for tensor in tree_leaves(args[0]):
                if isinstance(tensor, LazyWeight) and func is not torch.ops.c10d.send.default:
                    tensor._refuse_memory()
        if func.is_view:
            # reshape and to() only sometimes give a view; their decompositions say when.
            result = func.decompose(*args, **kwargs)
            return _lazy_view(func, args, kwargs) if result is NotImplemented else result
        if torch.Tag.inplace_view in func.tags:
            raise WeightError(f"A quantized weight cannot change shape in place ({func}).")
        return _run(func, args, kwargs)


def _lazy_view(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    base, *rest = args
    if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
        return base.data

    def step(tensor: Tensor) -> Any:
        return func(tensor, *rest, **kwargs)

    shapes = step(base._shape)
    if isinstance(shapes, Tensor):
        return LazyWeight(base._source, (*base._steps, step), shapes)
    return [
        LazyWeight(base._source, (*base._steps, step, itemgetter(i)), shape)
        for i, shape in enumerate(shapes)
    ]


def _run(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an operator on real values, then requantize each layer that it wrote to."""
    wholes: dict[int, Tensor] = {}
    stands_for: dict[int, LazyWeight] = {}

    def real(lazy: LazyWeight) -> Tensor:
        if id(lazy._source) not in wholes:
            wholes[id(lazy._source)] = lazy._whole()
        values = lazy._view(wholes[id(lazy._source)])
        stands_for[id(values)] = lazy
        return values

    real_args, real_kwargs = tree_map_only(LazyWeight, real, (args, kwargs))
    result = func(*real_args, **real_kwargs)
    written = pytorch.written_arguments(func, args, kwargs)
    sources = {id(t._source): t._source for t in tree_leaves(written) if isinstance(t, LazyWeight)}
    for key, source in sources.items():
        source.owner._write(wholes[key])
    return tree_map_only(Tensor, lambda t: stands_for.get(id(t), t), result) if sources else result
