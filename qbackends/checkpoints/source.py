"""A model's skeleton and its checkpoint, from which tensors are read as they are needed."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import CheckpointError, Error, UsageError, describe
from ..integrations import diffusers, skeleton
from ..nn.scaled import Scaled
from ..progress import track
from ..weight import FLOATS, QuantWeight, block_elements
from .checkpoint import Checkpoint, Layer, dotted, files_of
from .config import check_limits, load_generation_config, make_config
from .containers import Entry
from .matching import Match
from .routes import EXPERT, Route, id_matrix, ids_in, is_transposed, row_ids, rows_named

_CHUNK = 1 << 21
"""How many weights are read at once, to be quantized on the CPU."""


@dataclass(frozen=True)
class Rows:
    """A matrix as it is stored: the rows of ``parts`` concatenated, then indexed by ``order``."""

    parts: list[QuantWeight | Tensor]
    order: Tensor | None = None


class Source:
    """A skeleton, ``model``, and the means to read each of its tensors from a checkpoint.

    The skeleton has its stored tensors on the meta device, and its ties in place. A key is a name
    in its state dict, or a name like ``experts.3.down_proj.weight`` for one expert's [out, in].

    Args:
        model: a class to build, instead of the config's architecture, or a module to copy.
        in_place: whether ``model`` is a skeleton that ``from_pretrained`` has built. That is not
            copied, keeps its own dtype, name and generation config, and may lack the stored head.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: torch.dtype | str,
        device: torch.device,
        model: type | nn.Module | None = None,
        in_place: bool = False,
    ) -> None:
        self.checkpoint, self.device = checkpoint, device
        self.model: Any
        if in_place:
            self._check_config(getattr(model, "config", None))
            self.model = skeleton.adopt(model)
        elif isinstance(model, nn.Module):
            self.model = _meta_copy(model) if dtype == "auto" else _meta_copy(model).to(dtype)
        elif diffusers.CLASS_KEY in checkpoint.config and "model_type" not in checkpoint.config:
            self.model = model = _meta_copy(self._build_diffusers(dtype, model))
        else:
            self._build(dtype, model)
        other_task = (in_place or isinstance(model, type)) and self._is_other_task()
        self.match = Match(checkpoint, self.model, other_task, drops_head=in_place)
        self._transposed = {
            key: is_transposed(self.match.owner(key))
            for key, tensor in self.match.state.items()
            if tensor.ndim > 1
        }
        self._converted: Callable[[Route], dict[str, Tensor]] = lru_cache(2)(self._convert)
        self._row_ids: Callable[[Route], dict[str, Tensor]] = lru_cache(4)(self._convert_ids)
        if in_place or not isinstance(model, nn.Module):
            size = sum(entry.nbytes for entry in checkpoint.entries.values())
            try:
                skeleton.compute_buffers(self.model, self.match.absent, device, size)
            except CheckpointError as error:
                raise CheckpointError(f"{checkpoint.config_file}: {error}.") from None
            skeleton.initialize(self.model, self.match.new, device)
        if not isinstance(model, nn.Module):
            load_generation_config(self.model, checkpoint.container)

    def _check_config(self, config: Any) -> None:
        vars(config).pop("quantization_config", None)
        check_limits(config.to_dict(), self.checkpoint.config_file)

    def _is_other_task(self) -> bool:
        """Whether the model is of another class than the stored one, and is no language model."""
        stored = self.checkpoint.config.get("architectures")
        own = {cls.__name__ for cls in type(self.model).__mro__}
        is_other = isinstance(stored, list) and bool(stored) and own.isdisjoint(map(str, stored))
        return is_other and self.model.get_output_embeddings() is None

    def _build(self, dtype: torch.dtype | str, wanted: type | None) -> None:
        file = self.checkpoint.config_file
        if "model_type" not in self.checkpoint.config:
            raise CheckpointError(
                f"{file} is missing, or has no 'model_type'. Pass the float model's folder or hub "
                "id as config=, or an instance of the model as model=."
            )
        config = copy.deepcopy(self.checkpoint.given_config)
        if config is None or not (wanted or type(config).__module__.startswith("transformers.")):
            config = make_config(self.checkpoint.config, file)
        self._check_config(config)
        config.name_or_path = str(self.checkpoint.location)
        if dtype == "auto":
            dtype = config.dtype if config.dtype in FLOATS else self.checkpoint.float_dtypes()[0]
        model_class = skeleton.choose_class(config, wanted)
        try:
            self.model = skeleton.build(model_class, config, dtype, len(self.checkpoint.entries))  # type: ignore[arg-type]
        except Exception as error:
            cause = error if isinstance(error, Error) else describe(error)
            raise CheckpointError(f"{file} does not describe a model: {cause}.") from error

    def _build_diffusers(self, dtype: Any, wanted: type | None) -> nn.Module:
        checkpoint = self.checkpoint
        dtype = checkpoint.float_dtypes()[0] if dtype == "auto" else dtype
        try:
            return diffusers.build(checkpoint.config, wanted, dtype, len(checkpoint.entries))
        except Exception as error:
            cause = error if isinstance(error, Error) else describe(error)
            raise CheckpointError(
                f"Cannot build from {checkpoint.config_file}: {cause}."
            ) from error

    def close(self) -> None:
        """Free the cached results of conversions."""
        del self._converted, self._row_ids

    def fill(self, but: Collection[nn.Module] = ()) -> None:
        """Read each tensor that is still on the meta device, except the weights of ``but``."""
        places: dict[int, list[tuple[str, nn.Module, str, Tensor]]] = {}
        for path, module in self.model.named_modules(remove_duplicate=False):
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None and tensor.is_meta:
                    places.setdefault(id(tensor), []).append((path, module, name, tensor))
        for group in track(list(places.values()), "Reading", "tensor"):
            if all(module in but and name == "weight" for _, module, name, _ in group):
                continue
            path, owner, name, old = group[0]
            values = self.read(dotted(path, name), old.dtype)
            if isinstance(owner, Scaled) and not bool((values.isfinite() & (values != 0)).all()):
                raise self.error(dotted(path, name), "holds NaN, inf or 0")
            new = skeleton.like(old, values.to(self.device))
            for _, module, name, _ in group:
                skeleton.place(module, name, new)

    def fill_bias(self, name: str, layer: nn.Module) -> None:
        """Read the bias of the layer ``name``, and give it to every module that shares it."""
        old = layer._parameters.get("bias")
        if old is not None and old.is_meta:
            key = dotted(name, "bias")
            new = skeleton.like(old, self.read(key, old.dtype).to(self.device))
            skeleton.place(layer, "bias", new)
            for other in self.match.ties.get(key, ()):
                skeleton.place(self.model, other, new)

    def read(self, key: str, dtype: torch.dtype) -> Tensor:
        """The tensor ``key`` in float, on the CPU."""
        whole, expert = self._resolve(key)
        route, name = self.match.origins[whole]
        item = self.match.stored[route.keys[0]]
        if expert is None and route.convert is None and isinstance(item, Entry) and item.shape:
            if item.dtype == dtype:
                return self.checkpoint.read(item)
            # A few rows at a time, so that a large table is never held in both dtypes.
            values = torch.empty(item.shape, dtype=dtype, device="cpu")
            for block in item.blocks():
                stored = self.checkpoint.read(item, block)
                values[block] = self._cast(key, stored, dtype) if dtype.itemsize < 4 else stored
        elif expert is None and route.convert is None:
            values = self._read_stored(route.keys[0])
            if route.keys[0] in self.match.inputs and self._transposed[whole]:
                values = values.T
        elif key.endswith(".weight") and (rows := self.rows(key)) is not None:
            values = torch.cat([_dense(part).to(dtype) for part in rows.parts])
            values = values if rows.order is None else values[rows.order]
            values = values.T if expert is None and self._transposed[whole] else values
        elif expert is None:
            values = self._converted(route)[name]
        else:
            values = self._converted(route)[name][expert]
            values = values.T if values.ndim == 2 and self._transposed[whole] else values
            values = values.clone()
        return self._cast(key, values, dtype).contiguous()

    def matrix_blocks(self, name: str, dtype: torch.dtype) -> Iterator[Tensor]:
        """The weight [out, in] of the layer ``name``, in blocks of rows if the file allows it."""
        key = dotted(name, "weight")
        whole, expert = self._resolve(key)
        route = self.match.origins[whole][0]
        entry = self.match.stored[route.keys[0]]
        if expert is None and self._transposed[whole]:
            yield self.read(key, dtype).T
        elif expert is None and route.convert is None and isinstance(entry, Entry):
            chunk = _CHUNK if self.device.type == "cpu" else block_elements(self.device)
            step = max(1, chunk // entry.shape[1])
            for start in range(0, entry.shape[0], step):
                yield self._cast(key, entry.read(slice(start, start + step)), dtype)
        else:
            yield self.read(key, dtype)

    def rows(self, key: str, device: torch.device | None = None) -> Rows | None:
        """The matrix ``key`` as it is stored, or None if it is not made of whole stored rows.

        Its quantized parts are decoded on ``device``, if that is given.
        """
        whole, expert = self._resolve(key)
        route, name = self.match.origins[whole]
        if route.convert is None:
            item = self.match.stored[route.keys[0]]
            if isinstance(item, Layer):
                return Rows([self._decode(route.keys[0], device)])
            if expert is None:
                return None
            matrix = self.checkpoint.read(item, slice(expert, expert + 1))[0]
            return Rows([matrix.T if self._transposed[whole] else matrix])
        ids = self._row_ids(route).get(name)
        if ids is None or ids.ndim != (1 if expert is None else 2):
            return None
        pieces, order = rows_named(ids if expert is None else ids[expert])
        keys = route.keys
        parts = [
            self._decode(keys[index], device).select(rows)
            if keys[index] in self.match.inputs
            else self._read_stored(keys[index])[rows]
            for index, rows in pieces
        ]
        return Rows(parts, order)

    def error(self, key: str, cause: str) -> CheckpointError:
        """An error about the stored tensors behind ``key``."""
        entries = self.match.entries(self.match.origins[self._resolve(key)[0]][0].keys)
        what = entries[0] if len(entries) == 1 else f"'{key}'"
        return CheckpointError(f"{files_of(entries)}: {what} {cause}.")

    def _resolve(self, key: str) -> tuple[str, int | None]:
        """The tensor in the state dict that holds ``key``, and which expert of it is meant."""
        if key in self.match.origins:
            return key, None
        if match := EXPERT.fullmatch(key):
            whole = f"{match[1]}.{match[3]}{'_bias' * (match[4] == 'bias')}"
            if whole in self.match.origins:
                return whole, int(match[2])
        raise UsageError(
            f"'{key}' is on the meta device, and checkpoints never store it. "
            "Pass a model whose buffers have values."
        )

    def _cast(self, key: str, values: Tensor, dtype: torch.dtype) -> Tensor:
        result = values.to(dtype)
        narrows = dtype == torch.float16 != values.dtype
        if narrows and not torch.equal(result.isinf(), values.isinf()):
            raise self.error(key, "overflows float16. Load it with dtype=torch.bfloat16")
        return result

    def _decode(self, key: str, device: torch.device | None = None) -> QuantWeight:
        layer = self.match.stored[key]
        assert isinstance(layer, Layer)
        weight = layer.decode(self.match.inputs[key], device)
        if weight.out_features != self.match.outputs[key]:
            raise layer.error("its scales and its codes differ in their number of rows")
        return weight

    def _read_stored(self, key: str) -> Tensor:
        item = self.match.stored[key]
        if isinstance(item, Layer):
            return self._decode(key).dequantize()
        return self.checkpoint.read(item)

    def _convert(self, route: Route) -> dict[str, Tensor]:
        return route.run(self._read_stored)

    def _convert_ids(self, route: Route) -> dict[str, Tensor]:
        """The row ids of each result of ``route`` that is made of whole stored rows."""
        index = {key: number for number, key in enumerate(route.keys)}

        def stand_in(key: str) -> Tensor:
            item = self.match.stored[key]
            count, _ = (self.match.outputs[key], 0) if isinstance(item, Layer) else item.shape
            return id_matrix(row_ids(index[key], count))

        try:
            results = route.run(stand_in)
        except Exception:  # It needs the real matrices, so its layers are dequantized and reported.
            return {}
        return {
            name: ids
            for name, result in results.items()
            if (ids := ids_in(result.mT if self._transposed.get(name) else result)) is not None
        }


def _dense(part: QuantWeight | Tensor) -> Tensor:
    return part.dequantize() if isinstance(part, QuantWeight) else part


def _meta_copy(model: nn.Module) -> nn.Module:
    """A copy of ``model`` whose stored tensors are on the meta device."""
    tensors = model.state_dict(keep_vars=True).values()
    if any(hasattr(module, "kernel") and hasattr(module, "unpack") for module in model.modules()):
        raise UsageError("model= takes a float model, and this one is quantized. Build a new one.")
    memo = {id(t): skeleton.on_meta(t) for t in tensors}
    return copy.deepcopy(model, memo).eval()
