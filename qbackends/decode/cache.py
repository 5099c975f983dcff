"""Keeps a decoder's keys and values inside a transformers ``DynamicCache``.

After a step, each layer of the cache is a view of the decoder's own ``KeyValues``. Cropping,
copying and reordering only edit the view. Anything that needs ``keys`` or ``values`` turns the
layer back into an ordinary one, and ordinary layers are read in again by the next step.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from .guard import Declined
from .interface import Decoder, KeyValues


class View(NamedTuple):
    """A batch of ``length`` columns. Each row has some columns of padding, and then its tokens."""

    owner: object
    """Stands for the decoder that can continue ``pasts``."""
    pasts: tuple[KeyValues | None, ...]
    pads: tuple[int, ...]
    length: int


def _plain_tensor(name: str) -> Any:
    return property(
        lambda layer: vars(layer.make_plain())[name],
        lambda layer, value: vars(layer.make_plain()).update({name: value}),
    )


class _Viewing(DynamicLayer):
    """Mixed into a cache layer. Its ``__dict__`` holds empty tensors of the right kind."""

    plain: Any
    view: View
    block: int
    held: int
    """How many of the last columns the ordinary layer would hold."""
    keys, values = _plain_tensor("keys"), _plain_tensor("values")

    def make_plain(self) -> Any:
        view, fields = self.view, self.__dict__
        _, heads, _, width = fields["keys"].shape
        shape = (len(view.pasts), heads, self.held, width)
        keys, values = fields["keys"].new_zeros(shape), fields["keys"].new_zeros(shape)
        for row, (past, pad) in enumerate(zip(view.pasts, view.pads, strict=True)):
            stop = view.length - pad
            if past is not None and (count := min(stop, self.held)) > 0:
                found = past.read(self.block, stop - count, stop)
                keys[row, :, -count:], values[row, :, -count:] = found
        fields.update(keys=keys, values=values)
        self.__class__ = self.plain
        for name in ("view", "block", "held"):
            fields.pop(name, None)
        return self

    def show(self, view: View, held: int) -> None:
        self.view, self.held = view, held
        if self.plain is DynamicSlidingWindowLayer:
            self.cumulative_length = view.length

    def get_seq_length(self) -> int:
        return self.view.length

    def crop(self: Any, tokens_to_remove: int) -> None:
        view, count = self.view, -int(tokens_to_remove)
        window = getattr(self, "sliding_window", view.length + 1)
        length = view.length - count
        held = min(length, window - 1)
        may_crop = view.length < window or getattr(self, "record_past", False)
        if CROPS_FROM_THE_END and may_crop and count >= 0 and 0 < held <= self.held - count:
            pads = tuple(min(pad, length) for pad in view.pads)
            self.show(View(view.owner, view.pasts, pads, length), held)
        else:  # transformers decides what else a crop means, and which errors it raises
            self.make_plain().crop(tokens_to_remove)

    def _select(self, rows: Tensor) -> None:
        view, chosen = self.view, rows.tolist()
        pasts, pads = (tuple(items[row] for row in chosen) for items in (view.pasts, view.pads))
        self.view = View(view.owner, pasts, pads, view.length)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._select(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._select(torch.arange(len(self.view.pasts))[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select(torch.arange(len(self.view.pasts)).repeat_interleave(repeats))

    def __copy__(self) -> Any:
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.make_plain().__reduce_ex__(protocol)


CROPS_FROM_THE_END = hasattr(DynamicCache, "activate_past_recording")
"""In earlier releases of transformers, ``crop(0)`` empties the cache."""
_VIEWING: dict[type, Any] = {
    plain: type(plain.__name__, (_Viewing, plain), {"plain": plain})
    for plain in (DynamicLayer, DynamicSlidingWindowLayer)
}


class Cache:
    """A ``DynamicCache`` during one call. Nothing in it changes before ``write``."""

    def __init__(self, cache: Any, decoder: Decoder, owner: object) -> None:
        if cache is None:
            raise Declined("it has no cache")
        if type(cache) is not DynamicCache:
            raise Declined(f"its cache is a {type(cache).__name__}, not a DynamicCache")
        if cache.offloading or any("update" in vars(each) for each in (cache, *cache.layers)):
            raise Declined("its cache is offloaded, or has been patched")
        blocks = decoder.spec.blocks
        self.cache, self.decoder, self.owner = cache, decoder, owner
        self.layers: list[Any] = cache.layers
        if not self.layers and cache.layer_class_to_replicate is DynamicLayer:
            self.layers = [DynamicLayer() for _ in blocks]
        if len(self.layers) != len(blocks):
            raise Declined("its cache has another number of layers than the model")
        self.length, self.keeps_past = self.layers[0].get_seq_length(), False
        for layer, block in zip(self.layers, blocks, strict=True):
            window = getattr(layer, "sliding_window", None)
            if (
                (type(layer) not in _VIEWING and not isinstance(layer, _Viewing))
                or window not in (None, block.window)
                or window == 1
                or layer.get_seq_length() != self.length
            ):
                raise Declined("the layers of its cache do not match the model's, or each other")
            if block.window and (window is None or getattr(layer, "record_past", False)):
                self.keeps_past = True

    def read(self, pads: tuple[int, ...]) -> tuple[KeyValues | None, ...]:
        """Each row's keys and values, without its first ``pads`` columns."""
        if not self.length:
            return (None,) * len(pads)
        view: Any = vars(self.layers[0]).get("view")
        if (
            view is not None
            and view.owner is self.owner
            and view.pads == tuple(min(pad, self.length) for pad in pads)
            and all(vars(layer).get("view") == view for layer in self.layers)
        ):
            return view.pasts  # type: ignore[no-any-return]
        spec = self.decoder.spec
        for layer in self.layers:
            least = min(self.length, getattr(layer, "sliding_window", self.length + 1) - 1)
            for tensor in (layer.keys, layer.values):
                wanted = (len(pads), spec.kv_heads, layer.keys.shape[-2], spec.head_width)
                if (tensor.shape, tensor.dtype, tensor.device) != (
                    (wanted, spec.dtype, spec.norm.weight.device)
                ) or not least <= wanted[2] <= self.length:
                    raise Declined("the tensors in its cache do not fit the model or the batch")
        return tuple(self._row(row, self.length - pad) for row, pad in enumerate(pads))

    def _row(self, row: int, count: int) -> KeyValues | None:
        if count <= 0:
            return None
        blocks = [(x.keys[row, :, -count:], x.values[row, :, -count:]) for x in self.layers]
        return self.decoder.key_values(blocks, count)

    def write(self, pasts: Sequence[KeyValues | None], pads: tuple[int, ...], length: int) -> None:
        """Make the cache show ``pasts``. It is safe to repeat."""
        view = View(self.owner, tuple(pasts), tuple(min(pad, length) for pad in pads), length)
        for block, layer in enumerate(self.layers):
            if isinstance(layer, _Viewing):
                held = layer.held + length - layer.view.length
            else:
                held = (layer.keys.shape[-2] if self.length else 0) + length - self.length
                self._make_viewing(layer, block, view, held)
            if (window := getattr(layer, "sliding_window", None)) and not getattr(
                layer, "record_past", False
            ):
                held = min(held, window - 1)
            layer.show(view, held)
        self.cache.layers, self.length, self.view = self.layers, length, view

    def is_as_written(self) -> bool:
        """Whether nobody has read or edited the cache since ``write``."""
        layers = self.cache.layers
        return layers is self.layers and all(vars(x).get("view") is self.view for x in layers)

    def _make_viewing(self, layer: Any, block: int, view: View, held: int) -> None:
        spec = self.decoder.spec
        empty = spec.norm.weight.new_empty(len(view.pasts), spec.kv_heads, 0, spec.head_width)
        if not layer.is_initialized:
            layer.lazy_initialization(empty, empty)
        vars(layer).update(view=view, block=block, held=held)
        layer.__class__ = _VIEWING[type(layer)]
        vars(layer).update(keys=empty, values=empty)
