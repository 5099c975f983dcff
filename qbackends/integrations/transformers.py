"""The quantizer that ``from_pretrained`` calls. Importing this registers it with transformers.

With a float checkpoint, transformers reads the tensors, and each weight is rounded as it arrives.
With one of our folders, transformers only builds the skeleton, which ``load``'s code then fills.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..checkpoints.routes import is_transposed
from ..errors import CheckpointError, UsageError
from ..methods import calls, rtn
from ..model import request
from ..model.dequantize import dequantize
from ..model.mark import METHOD, is_quantized
from ..model.plan import NEW, Plan, make_plan
from ..model.quantize import finish, quantize
from ..model.request import DEFAULT_HEAD, SchemeRequest
from ..nn import state
from ..scheme import Scheme
from ..selection import BackendRequest, Selector, layer_name
from ..weight import QuantWeight
from . import placement, tensor_parallel
from .placement import is_spread
from .pretrained import PLACEHOLDER, hide_contents, pretrained

_GROUP_BYTES = 5  # at most: a float32 scale and a zero point
_UNLIMITED = 1 << 60


@register_quantization_config(METHOD)
class QuantConfig(QuantizationConfigMixin):
    """The ``quantization_config=`` of ``from_pretrained``: ``apply``'s arguments, less the data."""

    embedding: Scheme | str | None = None

    def __init__(
        self,
        scheme: SchemeRequest = None,
        *,
        backend: BackendRequest = None,
        skip: str | Iterable[str] = (),
        head: Scheme | str | None = DEFAULT_HEAD,
        embedding: Scheme | str | None = None,
        quant_method: str = METHOD,
        version: int = state.VERSION,
    ) -> None:
        self.quant_method, self.version = quant_method, version
        self.scheme, self.backend, self.head = scheme, backend, head
        self.skip = [skip] if isinstance(skip, str) else list(skip or ())
        if embedding is not None:
            self.embedding = embedding
        request.check(scheme, head, embedding)

    def to_dict(self) -> dict[str, Any]:
        """The settings that JSON can hold: a function or a backend's class is left out."""
        values = {k: str(v) if isinstance(v, Scheme) else v for k, v in vars(self).items()}
        mapping = self.scheme.items() if isinstance(self.scheme, Mapping) else ()
        schemes = {"scheme": {k: v and str(v) for k, v in mapping}} if mapping else {}
        return schemes | {
            key: value
            for key, value in values.items()
            if all(
                isinstance(item, str | int | None)
                for item in (value if isinstance(value, list) else [value])
            )
        }


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    """Rounds a float checkpoint's weights as transformers reads them, or opens one of ours."""

    quantization_config: QuantConfig
    is_trainable = True
    is_compileable = True
    _device_map: Any = None
    _max_memory: Any = None

    def is_serializable(self, safe_serialization: bool | None = None) -> bool:
        return True

    def get_state_dict_and_metadata(self, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        """The ``state_dict=`` given to ``save_pretrained``, which would otherwise discard it."""
        return sys._getframe(1).f_locals.get("state_dict"), {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """The implementation of ``model.dequantize()``."""
        return dequantize(model if dtype is None else nn.Module.to(model, dtype))

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if not hasattr(HfQuantizer, "get_quantize_ops"):
            raise UsageError(
                "from_pretrained needs transformers 5 for qbackends. Upgrade it, or load the float "
                "model and call qbackends.apply(model)."
            )
        # A second call brings the map that "auto" inferred, which means nothing for a hidden model.
        if self._device_map is None or not self.pre_quantized:
            self._device_map = device_map

    def update_device_map(self, device_map: Any) -> Any:
        is_late = self.pre_quantized and isinstance(device_map, dict) and is_spread(device_map)
        return {"": "cpu"} if is_late else device_map

    def adjust_max_memory(self, max_memory: Any) -> Any:
        self._max_memory = dict(max_memory)
        return {"cpu": _UNLIMITED} if self.pre_quantized else max_memory

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        # transformers cuts each card's limit down to a share of the model. A hidden model claims
        # to be huge until then, so that `adjust_max_memory` sees the caller's own limits.
        if param_name == PLACEHOLDER and isinstance(self._device_map, str):
            return _UNLIMITED if self._max_memory is None else 0
        if self.pre_quantized or param_name not in self._streamed:
            return param.element_size()
        scheme = self._specs[self._streamed[param_name][0]].scheme
        return scheme.bits / 8 + _GROUP_BYTES / (scheme.group_size or param.shape[-1])

    def update_weight_conversions(self, conversions: list[Any], *args: Any) -> list[Any]:
        return [] if self.pre_quantized else conversions

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **kwargs: Any
    ) -> None:
        self._is_sharded = tensor_parallel.is_requested(model.config)
        if self.pre_quantized:
            if not checkpoint_files:
                raise UsageError("A quantized state dict goes through model.load_state_dict.")
            # transformers would not check what it read, so it is given nothing to read into.
            self._file, self._reveal = Path(checkpoint_files[0]), hide_contents(model)
            return
        # Tied weights wait for transformers to tie them, and shards for their other parts. The
        # rest are rounded as they arrive.
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        plan = self._plan(model)
        for target in plan.targets:
            calls.check(calls.find(calls.ROUNDING), target.spec.scheme, layer_name(target.name))
        self._specs = {t.name: t.spec for t in plan.targets if f"{t.name}.weight" not in tied}
        parameters = dict(model.named_parameters())
        self._streamed = {f"{n}.weight": [n] for n in self._specs if f"{n}.weight" in parameters}
        for names, experts in plan.experts:
            for projection in experts.get_submodule("0")._modules:
                layers = [f"{names[0]}.{index}.{projection}" for index in range(experts._count)]
                if all(layer in self._specs for layer in layers):
                    self._streamed[f"{names[0]}.{projection}"] = layers
        self._weights: dict[str, QuantWeight] = {}

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return not self.pre_quantized and self._streams(param_name)

    def _streams(self, key: str) -> bool:
        """Whether ``key`` is rounded as it arrives. What accelerate offloads must arrive float."""
        if key not in self._streamed or self._is_sharded:
            return False
        return not placement.is_offloaded(key, self._device_map or {})

    def get_quantize_ops(self) -> Quantizer:
        return self

    def convert(self, tensors: dict[str, Any], model: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Keep the weights that we round, and give their parameters a NaN that takes no room."""
        others = {}
        for key, value in tensors.items():
            value = value[0] if isinstance(value, list) else value
            if not self._streams(key):
                others[key] = value
                continue
            wanted, owner = model.get_parameter(key), model.get_submodule(key.rpartition(".")[0])
            if value.shape != wanted.shape:
                raise CheckpointError(f"'{key}' is {list(value.shape)}, not {list(wanted.shape)}.")
            others[key] = value.new_full((), torch.nan, dtype=wanted.dtype).expand(value.shape)
            value = value.mT if is_transposed(owner) else value
            matrices = value if value.ndim == 3 else [value]
            for name, matrix in zip(self._streamed[key], matrices, strict=True):
                rtn.check_float(matrix, f"The weight of {layer_name(name)}")
                self._weights[name] = rtn.quantize(matrix, self._specs[name].scheme)
        return others

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if self.pre_quantized:
            self._fill(model)
        else:
            self._quantize(model)
        return model

    def _plan(self, model: nn.Module) -> Plan:
        config = self.quantization_config
        return make_plan(model, config.scheme, config.skip, config.head, config.embedding)

    def _quantize(self, model: nn.Module) -> None:
        """Install the weights that were rounded as they arrived, and round the others."""
        plan = self._plan(model)
        for target in plan.targets:
            target.weight = self._weights.pop(target.name, None)
        if self._weights:
            raise UsageError(
                f"The scheme function chose {layer_name(next(iter(self._weights)))} once and not "
                "the next time. It must depend on a layer's name, type and shape alone."
            )
        due = {
            name for key in filter(self._streams, self._streamed) for name in self._streamed[key]
        }
        plan.leave_float(lambda t: NEW if t.weight is None and t.name in due else None)
        quantize(plan, calls.find(calls.ROUNDING), Selector.of(self.quantization_config.backend))

    def _fill(self, model: Any) -> None:
        """Read one of our folders into the skeleton that transformers built, and place it."""
        # `apply` imports this module too, and need not wait for these.
        from ..checkpoints.checkpoint import Checkpoint
        from ..checkpoints.load import assemble, parse_device, parse_dtype
        from ..checkpoints.source import Source

        self._reveal()
        del self._reveal  # the quantizer stays with the model, and is pickled with it
        places = self._device_map
        is_single = places and not is_spread(places)
        device = parse_device(next(iter(places.values())) if is_single else "cpu")
        dtype = parse_dtype(model.config.dtype, device)
        unused = ["pooler"] if getattr(model, "pooler", True) is None else []  # add_pooling_layer
        checkpoint = Checkpoint(self._file, config=model.config, ignore=unused)
        source = Source(checkpoint, dtype, device, model, in_place=True)
        # The reference backend keeps weights canonical, so shards are cut with no unpacking.
        assemble(source, Selector("reference" if self._is_sharded else None))
        if self._is_sharded:
            del source
            quantize(tensor_parallel.distribute(model), calls.find(calls.ROUNDING), Selector())
        elif is_spread(places):
            placement.dispatch(model, places, self._max_memory)
            finish(model)


def attach(model: nn.Module) -> None:
    """Give each quantized transformers model inside ``model`` the quantizer that it asks for."""
    for module, is_outer in pretrained(model):
        if is_outer and is_quantized(module) and "hf_quantizer" not in vars(module):
            module.hf_quantizer = Quantizer(QuantConfig())
