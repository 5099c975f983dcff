"""``from_pretrained``. Importing this registers us with transformers."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..errors import CheckpointError, UsageError
from ..methods import rtn
from ..model import swap
from ..model.dequantize import dequantize
from ..model.mark import METHOD, is_quantized, pretrained
from ..model.plan import Plan, SchemeRequest, make_plan
from ..model.quantize import choose_backends, finish
from ..nn import float_layers, sharded, state
from ..nn.experts import arrangement
from ..scheme import Scheme
from ..selection import BackendRequest, Selector, layer_name
from ..weight import QuantWeight
from . import placement

_GROUP_BYTES = 5  # at most: a float32 scale and a zero point
_ENDLESS = 1 << 60


@register_quantization_config(METHOD)
class QuantConfig(QuantizationConfigMixin):
    """For ``from_pretrained(..., quantization_config=)``: ``apply``'s arguments, but for data."""

    def __init__(
        self,
        scheme: SchemeRequest = None,
        *,
        backend: BackendRequest = None,
        skip: str | Iterable[str] = (),
        head: Scheme | str | None = "int8",
        quant_method: str = METHOD,
        version: int = state.VERSION,
    ) -> None:
        self.quant_method, self.version = quant_method, version
        self.scheme, self.backend, self.head = scheme, backend, head
        self.skip = [skip] if isinstance(skip, str) else list(skip or ())
        make_plan(nn.Identity(), scheme, (), head)  # refuses an unknown scheme now

    def to_dict(self) -> dict[str, Any]:
        """The settings that JSON can hold: a function or a backend's class is left out."""
        values = {k: str(v) if isinstance(v, Scheme) else v for k, v in vars(self).items()}
        return {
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
        """``save_pretrained`` puts this in place of its own argument, so hand that back."""
        return sys._getframe(1).f_locals.get("state_dict"), {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """``model.dequantize()``."""
        return dequantize(model if dtype is None else nn.Module.to(model, dtype))

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if not hasattr(HfQuantizer, "get_quantize_ops"):
            raise UsageError(
                "from_pretrained needs transformers 5 for qbackends. Upgrade it, or load the float "
                "model and call qbackends.apply(model)."
            )
        # A second call brings the map that "auto" came to, which for an emptied model says nothing.
        if self._device_map is None or not self.pre_quantized:
            self._device_map = device_map

    def update_device_map(self, device_map: Any) -> Any:
        is_late = self.pre_quantized and isinstance(device_map, dict) and _is_spread(device_map)
        return {"": "cpu"} if is_late else device_map

    def adjust_max_memory(self, max_memory: Any) -> Any:
        self._max_memory = dict(max_memory)
        return {"cpu": _ENDLESS} if self.pre_quantized else max_memory

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        # transformers cuts each card's limit down to a share of the model. An emptied model claims
        # to be endless until then, so that `adjust_max_memory` sees the caller's own limits.
        if param_name == "placeholder" and isinstance(self._device_map, str):
            return _ENDLESS if self._max_memory is None else 0
        if self.pre_quantized or param_name not in self._streamed:
            return param.element_size()
        scheme = self._specs[self._streamed[param_name][0]].scheme
        return scheme.bits / 8 + _GROUP_BYTES / (scheme.group_size or param.shape[-1])

    def update_weight_conversions(self, conversions: list[Any], *args: Any) -> list[Any]:
        return [] if self.pre_quantized else conversions

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **kwargs: Any
    ) -> None:
        self._is_sharded = _wants_shards(model.config)
        if self.pre_quantized:
            self._set_aside(model, checkpoint_files)
            return
        # Tied weights wait for transformers to tie them, and shards for their other parts. The
        # rest are rounded as they arrive.
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        plan = self._plan(model)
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
        """What accelerate offloads must reach it in float, and is rounded afterwards."""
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
            if float_layers.is_conv1d(owner) or (
                value.ndim == 3 and arrangement(owner).is_transposed
            ):
                value = value.mT
            matrices = value if value.ndim == 3 else [value]
            for name, matrix in zip(self._streamed[key], matrices, strict=True):
                self._weights[name] = _rounded(name, matrix, self._specs[name].scheme)
        return others

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if self.pre_quantized:
            self._open(model)
        else:
            self._install(model)
        finish(model)
        return model

    def _plan(self, model: nn.Module) -> Plan:
        config = self.quantization_config
        return make_plan(model, config.scheme, config.skip, config.head)

    def _install(self, model: nn.Module) -> None:
        plan, selector = self._plan(model), Selector.of(self.quantization_config.backend)
        for names, experts in plan.experts:
            swap.replace(model, names, experts)
        streamed = {
            name for key in filter(self._streams, self._streamed) for name in self._streamed[key]
        }
        with sharded.together(self._is_sharded):
            selectors = choose_backends(plan.targets, selector)
        for target in plan.targets:
            weight = self._weights.pop(target.name, None)
            if weight is None and target.name in streamed:
                plan.floats.append((target.module, "it is new: the checkpoint lacks it"))
                continue
            if weight is None:
                weight = _rounded(target.name, target.matrix(), target.spec.scheme)
            swap.install(model, target, weight, selectors[target.name])
        if self._weights:
            raise UsageError(
                f"The scheme function chose {layer_name(next(iter(self._weights)))} once and not "
                "the next time. It must depend on a layer's name, type and shape alone."
            )
        for module, reason in plan.floats:
            swap.keep_float(module, reason)

    def _set_aside(self, model: Any, files: list[str] | None) -> None:
        """Empty the model, so that transformers reads nothing: it would not check what it read."""
        if not files:
            raise UsageError("A quantized state dict goes through model.load_state_dict.")
        places = self._device_map
        device = next(iter(places.values())) if places and not _is_spread(places) else "cpu"
        self._request = {"path": Path(files[0]), "device": device, "dtype": model.config.dtype}
        # transformers asks the first parameter for the model's device.
        model._modules, model._parameters, model._buffers = {}, {}, {}
        model.placeholder = nn.Parameter(torch.zeros(1))
        model._no_split_modules = set()
        # Early releases of transformers 5 add these patterns to a list, and later ones to a set.
        everything = {""} if isinstance(model._keys_to_ignore_on_load_missing, set) else [""]
        model._keys_to_ignore_on_load_missing = model._keys_to_ignore_on_load_unexpected = (
            everything
        )
        model.all_tied_weights_keys = {}
        model._is_hf_initialized = True
        model._resolve_parallel_plans = lambda distributed_config: ({}, {}, {})

    def _open(self, model: Any) -> None:
        from ..checkpoints.assembly import assemble, source_of  # `apply` need not wait for these

        distributed_config = getattr(model.config, "distributed_config", None)
        name = model.config.name_or_path
        source = source_of(**self._request, model=type(model), config=model.config, drops_head=True)
        loaded = assemble(source, Selector.of(None))
        loaded.name_or_path = loaded.config.name_or_path = name
        vars(loaded).pop("generation_config", None)
        del model._no_split_modules
        vars(model).update(vars(loaded))
        del source, loaded, model._resolve_parallel_plans
        if self._is_sharded:
            placement.shard(model, distributed_config, model._mesh_manager)
        elif _is_spread(self._device_map):
            placement.dispatch(model, self._device_map, self._max_memory)


def attach(model: nn.Module) -> None:
    """Give each quantized transformers model inside ``model`` the quantizer that it asks for."""
    for module, is_outer in pretrained(model):
        if is_outer and is_quantized(module) and "hf_quantizer" not in vars(module):
            module.hf_quantizer = Quantizer(QuantConfig())


def _is_spread(device_map: Any) -> bool:
    """Whether a device map may name the disk or more than one device."""
    if not isinstance(device_map, dict):
        return device_map is not None
    return len(set(device_map.values())) > 1 or "disk" in device_map.values()


def _wants_shards(config: Any) -> bool:
    wanted = getattr(config, "distributed_config", None)
    for kind in ("dp_size", "pp_size", "ep_size"):
        if (getattr(wanted, kind, None) or 1) > 1:
            raise UsageError(f"A quantized model can be split by tp_size only, not by {kind}.")
    return (getattr(wanted, "tp_size", None) or 1) > 1


def _rounded(name: str, matrix: Tensor, scheme: Scheme) -> QuantWeight:
    rtn.check_float(matrix, f"The weight of {layer_name(name)}")
    return rtn.quantize(matrix, scheme)
