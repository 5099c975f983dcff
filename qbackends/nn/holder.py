"""The part of ``Linear`` that holds a weight: packing, moving, copying and saving it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..errors import BackendError, QuantWarning, UsageError, WeightError
from ..formats.base import FLOATS
from ..integrations import accelerate, peft
from ..interface import LayerSpec, QuantLinear
from ..process import kept_for_worker
from ..scheme import Scheme
from ..selection import BackendRequest, Choice, Selector, layer_name
from ..weight import QuantWeight
from . import descriptors, offload, requantize, state, to_float

H = TypeVar("H", bound="Holder")

_ONLY_WHEN_QUANTIZED = {
    *("kernel", "perm", "anchor", "_name", "_selector"),
    *("_tied", "_sharers", "_is_head", "_is_snapshot", "_rewritten"),
}


class Holder(nn.Linear):
    """An ``nn.Linear`` whose weight is packed in a QuantLinear.

    The kernel is never edited: it is replaced in one assignment, and each call reads it once.
    Whatever leaves the process goes through ``unpack``, so it does not depend on the backend.
    """

    kernel: QuantLinear
    perm: Tensor | None
    packed = scales = zeros = state.ENTRY
    _tied = _is_head = _is_snapshot = _rewritten = False

    def __init__(
        self,
        weight: QuantWeight,
        bias: Tensor | None = None,
        *,
        backend: BackendRequest = None,
        dtype: torch.dtype = torch.float32,
        name: str = "",
    ) -> None:
        """Pack ``weight`` on its device, for inputs of ``dtype``. ``name`` is for messages."""
        nn.Module.__init__(self)
        self.in_features, self.out_features = weight.in_features, weight.out_features
        self._name, self._selector = name, Selector.of(backend)
        if bias is not None and bias.shape != (self.out_features,):
            raise WeightError(
                f"The bias of {layer_name(name)} has shape {list(bias.shape)}, "
                f"but the weight has {self.out_features} outputs."
            )
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias.detach().to(weight.device, dtype), requires_grad=False)
        self.register_parameter("bias", bias)
        self.register_buffer("perm", None, persistent=False)
        self._place(weight, dtype)

    @property
    def spec(self) -> LayerSpec:
        """The scheme, sizes, device and dtype."""
        return self.kernel.spec

    @property
    def scheme(self) -> Scheme:
        return self.spec.scheme

    @property
    def backend(self) -> str:
        """The name of the backend that serves this layer now."""
        return self.kernel.name

    @property
    def _was_conv1d(self) -> bool:
        """Whether it replaced a ``Conv1D``, whose weight is [in, out]. It keeps that one's nf."""
        return "nf" in vars(self)

    def unpack(self) -> QuantWeight:
        """The canonical weight."""
        return replace(self.kernel.unpack(), perm=self.perm)

    def dequantize(self) -> Tensor:
        """The weight as new float32 [out_features, in_features]."""
        return self._values(torch.float32)

    def _values(self, dtype: torch.dtype) -> Tensor:
        weight = self.unpack()
        values = weight.packed.new_empty(weight.out_features, weight.in_features, dtype=dtype)
        for rows, block in weight.blocks():
            values[rows] = block.dequantize()
        return values

    def _parameter(self) -> nn.Parameter:
        """The weight as the float layer stored it."""
        with torch.inference_mode(False):
            values = self._values(self.spec.dtype)
            return nn.Parameter(values.T.contiguous() if self._was_conv1d else values)

    def _as_float(self, weight: Tensor | None = None) -> nn.Module:
        """A float layer with this one's values, bias and hooks."""
        kind: type[nn.Module] = nn.Linear
        if self._was_conv1d:
            from transformers.pytorch_utils import Conv1D as kind  # type: ignore[no-redef]

        weights = {"weight": self._parameter() if weight is None else weight}
        layer: nn.Module = to_float.rebuilt(self, kind, weights, _ONLY_WHEN_QUANTIZED)
        return layer

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not peft.is_copying():
            return super().__reduce_ex__(protocol)
        if self._was_conv1d:  # released adapters hold such a layer as [out, in]
            warnings.warn(
                "PEFT will train a quantized Conv1D as an nn.Linear, whose weight is transposed, "
                "so neither the adapter nor the merged layer will fit the float model. To keep the "
                "Conv1D, call qbackends.dequantize on that module before you add the adapter.",
                QuantWarning,
                stacklevel=2,
            )
        with torch.inference_mode(False):
            weights: dict[str, Tensor] = {"weight": nn.Parameter(self._values(self.spec.dtype))}
        without = _ONLY_WHEN_QUANTIZED | {"nf", "nx"}
        return to_float.reduced(to_float.rebuilt(self, nn.Linear, weights, without))

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        """Without the kernel: tools that split or wrap a model must see this layer as a leaf."""
        return ((name, child) for name, child in super().named_children() if name != "kernel")

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == accelerate.HOOK:
            self._follow_hook()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name == accelerate.HOOK and isinstance(self.kernel, offload.Offloaded):
            self._place(self.unpack(), self.spec.dtype)

    def _follow_hook(self) -> None:
        """Go where the hook that accelerate has just attached runs this layer, or offload."""
        offloading = accelerate.offloading_hook(self)
        device = accelerate.execution_device(offloading or accelerate.hook_of(self))
        device = device or self.spec.device
        if offloading is not None and not self._tied:
            spec = replace(self.spec, device=device)
            choice = self._selector.choose(spec, self._name)
            weight = accelerate.offload_weight(offloading, self.unpack())
            kernel = offload.Offloaded(weight, spec, self._build, choice.backend.name)
            self._modules["kernel"] = _enrolled(kernel, choice)
            self._buffers["perm"] = None if weight.perm is None else weight.perm.to(device)
            self._buffers["anchor"] = None
            accelerate.forget_tensor(offloading, "anchor")
        elif device != self.spec.device:
            self._place(self.unpack().to(device), self.spec.dtype)

    def __repr__(self) -> str:
        return f"qbackends.Linear({self.extra_repr()})"

    def extra_repr(self) -> str:
        order = "" if self.perm is None else ", act_order=True"
        return f"{super().extra_repr()}, scheme={self.scheme}, backend={self.backend}{order}"

    def _place(self, weight: QuantWeight, dtype: torch.dtype) -> None:
        """Take ``weight`` as the layer's own. If no backend will have it, nothing changes."""
        if dtype not in FLOATS:
            raise UsageError(
                f"Cannot run {layer_name(self._name)} in {dtype}. Use float32, float16 or bfloat16."
            )
        spec = LayerSpec(weight.scheme, self.in_features, weight.out_features, weight.device, dtype)
        self._modules["kernel"] = self._build(replace(weight, perm=None), spec)
        self._buffers["perm"], self.out_features = weight.perm, weight.out_features
        # accelerate places only a module that has a tensor of its own, and ours are the kernel's.
        self._buffers["anchor"] = torch.empty(0, dtype=torch.uint8, device=weight.device)
        self._non_persistent_buffers_set.add("anchor")

    def _build(
        self, weight: QuantWeight, spec: LayerSpec, failed: Mapping[str, str] | None = None
    ) -> QuantLinear:
        if weight.device.type == "meta":
            return _enrolled(_Meta(weight, spec), Choice(_Meta, {}))
        return _enrolled(*self._selector.build(weight, spec, self._name, failed))

    def _reselect(self, selector: Selector) -> None:
        """Serve the same weight from other backends."""
        self._selector = selector
        self._place(self.unpack(), self.spec.dtype)
        if accelerate.hook_of(self) is not None:
            self._follow_hook()

    def _snapshot(self: H) -> H:
        """A layer that keeps today's weight, whatever happens to this one."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), _modules=dict(self._modules), _buffers=dict(self._buffers))
        vars(copy).pop("_sharers", None)
        copy._is_snapshot = True
        return copy

    def _apply(self: H, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> H:
        """``to``, ``half``, ``share_memory`` and the like. A cast never reaches the scales."""
        spec = self.spec
        probe = fn(torch.zeros(1, dtype=spec.dtype, device=spec.device))
        if spec.device.type == "meta" and not probe.is_meta:
            raise WeightError(
                f"The weight of {layer_name(self._name)} is on the meta device and has no values. "
                "Use load_state_dict(..., assign=True) or qbackends.load."
            )
        if (probe.device, probe.dtype) != (spec.device, spec.dtype):
            self._place(self.unpack().to(probe.device), probe.dtype)
        if probe.is_cpu and probe.is_shared():
            for tensor in self.buffers():
                tensor.share_memory_()
        placed = {id(self._buffers.get(name)) for name in ("perm", "anchor")}
        nn.Module._apply(self, lambda t: t if id(t) in placed else fn(t), recurse=False)
        return self

    def __getstate__(self) -> dict[str, Any]:
        fields: dict[str, Any] = nn.Module.__getstate__(self)
        fields["_modules"] = {k: v for k, v in self._modules.items() if k != "kernel"}
        fields["_saved"] = (kept_for_worker(state.entries(self.unpack())), self.spec.dtype)
        return fields

    def __setstate__(self, fields: dict[str, Any]) -> None:
        fields = dict(fields)
        saved, shared = fields.pop("_saved", None), fields.pop("_shared", None)
        nn.Module.__setstate__(self, fields)
        if shared is not None:
            kernel = descriptors.restore(*shared)
            self._modules["kernel"] = _enrolled(kernel, Choice(type(kernel), {}))
            return
        entries, dtype = saved
        scheme, width = state.read_header(entries["weight"])
        tensors = {name: entries[name] for name in state.TENSORS if name in entries}
        weight = QuantWeight(scheme, width, **tensors)
        try:
            self._place(weight, dtype)
        except BackendError as error:
            self._selector = Selector()
            self._place(weight, dtype)
            warnings.warn(f"Choosing a backend automatically. {error}", QuantWarning, stacklevel=2)

    def _reduce_for_worker(self) -> tuple[Any, ...]:
        """Give another process the packed tensors themselves, so that both share one copy."""
        kernel: Any = self.kernel
        if not descriptors.is_portable(kernel.layout_for_ops):
            return object.__new__, (type(self),), self.__getstate__()
        fields = nn.Module.__getstate__(self)
        fields["_modules"] = {k: v for k, v in self._modules.items() if k != "kernel"}
        fields["_shared"] = (kernel.layout_for_ops, descriptors.tensors_of(kernel))
        return object.__new__, (type(self),), fields

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        state.write(self, destination, prefix, is_head=True)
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
        assign = local_metadata.get("assign_to_params_buffers", False)
        if not self._load_weight(state_dict, prefix, assign):
            missing_keys.append(prefix + "weight")
        others = state.without_weight(state_dict, prefix)
        super()._load_from_state_dict(others, prefix, local_metadata, strict, missing_keys, *rest)

    def _load_weight(self, entries: Mapping[str, Tensor], prefix: str, assign: bool) -> bool:
        """Repack from a state dict, or round a float one. False if it has neither."""
        present = [name for name in state.KEYS if prefix + name in entries]
        if present == ["weight"] and entries[prefix + "weight"].is_floating_point():
            values = entries[prefix + "weight"]
            values = values.T if self._was_conv1d and values.ndim == 2 else values
            old = self.unpack()
            dtype = self.spec.dtype
            self._place(requantize.reloaded(old, values, dtype, layer_name(self._name)), dtype)
        elif present:
            weight = state.read(entries, prefix)
            if (weight.out_features, weight.in_features) != (self.out_features, self.in_features):
                raise WeightError(
                    f"Cannot load '{prefix}weight': it is {weight!r}, but the layer is "
                    f"{self.out_features}x{self.in_features}. Load it into the model that saved it."
                )
            if not assign:
                device = self.spec.device
                copies = {k: v.to(device, copy=True) for k, v in weight.tensors().items()}
                weight = QuantWeight(weight.scheme, weight.in_features, **copies)
            self._place(weight, self.spec.dtype)
        return bool(present)


class _Meta(QuantLinear):
    """Holds a weight's shapes on the meta device, where no backend can be tried."""

    name = "meta"

    def matmul(self, x: Tensor) -> Tensor:
        return x.new_empty(x.shape[0], self.spec.out_features)


def _enrolled(kernel: QuantLinear, choice: Choice) -> QuantLinear:
    """Keep a new kernel's tensors out of optimizers and state dicts, and note how it was chosen."""
    for module in kernel.modules():
        for name, parameter in list(module._parameters.items()):
            del module._parameters[name]
            module._buffers[name] = None if parameter is None else parameter.detach()
        for name, value in list(vars(module).items()):
            if isinstance(value, Tensor):
                module._buffers[name] = vars(module).pop(name)
        module._non_persistent_buffers_set = set(module._buffers)
    vars(kernel).update(layout_for_ops=descriptors.layout_of(kernel), chosen_by=choice)
    return kernel
