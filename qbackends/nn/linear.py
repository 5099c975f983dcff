"""The quantized ``nn.Linear``: input checks, the bias, gradients and fallback for any backend."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .. import registry, trial
from ..errors import BackendError, InputError, UsageError, WeightError, describe, warn
from ..integrations import accelerate, peft
from ..integrations.pytorch import is_autocasting, is_plain, is_traced, is_transformed
from ..interface import LayerSpec, QuantLinear, construct
from ..methods import rtn
from ..process import fork_safe, kept_for_worker
from ..scheme import Scheme
from ..selection import BackendRequest, Choice, Selector, layer_name
from ..weight import FLOATS, QuantWeight
from . import descriptors, float_layers, lazy, ops, requantize, state, to_float
from .offload import Offloaded

_ONLY_WHEN_QUANTIZED = {
    *("kernel", "perm", "anchor", "_name", "_selector"),
    *("_tied", "_sharers", "_is_head", "_is_snapshot", "_rewritten"),
}
_fallback_lock = fork_safe(threading.Lock())


class Linear(state.SavesWeight, nn.Linear):
    """The quantized equivalent of ``nn.Linear``, safe to call from any number of threads at once.

    The weight is packed in ``kernel``, which a backend supplies. A kernel is never edited: it is
    replaced in one assignment, and each call reads it once. With act-order, ``perm`` is the order
    in which the kernel takes its inputs. Whatever is saved or pickled goes through ``unpack``, so
    it does not depend on the backend.
    """

    kernel: QuantLinear
    perm: Tensor | None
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

    @classmethod
    def from_float(
        cls,
        module: nn.Module,
        scheme: Scheme | str | None = None,
        *,
        backend: BackendRequest = None,
    ) -> Linear:
        """Round an ``nn.Linear`` or a ``Conv1D`` (int8 by default), and leave it untouched."""
        obstacle = float_layers.obstacle(module)
        if obstacle is not None:
            raise UsageError(f"Cannot quantize this {type(module).__name__}: {obstacle}.")
        matrix, selector = float_layers.matrix(module), Selector.of(backend)
        parsed = Scheme.parse("int8" if scheme is None else scheme, matrix.shape[1])
        rtn.check_float(matrix, f"The weight of {module}")
        bias = float_layers.bias(module)
        if bias is not None:
            bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
        layer = cls(rtn.quantize(matrix, parsed), bias, backend=selector, dtype=matrix.dtype)
        return layer.train(module.training)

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
        return float_layers.is_transposed(self)

    def __repr__(self) -> str:
        return f"qbackends.Linear({self.extra_repr()})"

    def extra_repr(self) -> str:
        order = "" if self.perm is None else ", act_order=True"
        return f"{super().extra_repr()}, scheme={self.scheme}, backend={self.backend}{order}"

    # Running the layer.

    def forward(self, input: Tensor) -> Tensor:
        """``input @ weight.T + bias``, by the kernel's shortcut if the call is an ordinary one."""
        try:
            bias = self._parameters["bias"]  # far quicker than Module.__getattr__
        except KeyError:
            bias = self.bias
        if is_plain(input):
            kernel: Any = self._modules["kernel"]
            perm, y = self._buffers["perm"], None
            try:
                if perm is None:
                    y = kernel.shortcut(input)
                elif type(kernel).shortcut is not QuantLinear.shortcut and (
                    input.shape[-1] == self.in_features
                ):
                    y = kernel.shortcut(input.index_select(-1, perm))
            except Exception:  # the checked path tells a bad input from a failed backend
                y = None
            if y is not None:
                return y if bias is None else _biased(y, bias)
        return self._checked_forward(input, bias)

    def _checked_forward(self, input: Tensor, bias: Tensor | None) -> Tensor:
        """The general path: it checks the input, and serves autocast, tracers and autograd."""
        kernel: Any = self._modules["kernel"]
        spec = kernel.spec
        if (
            not isinstance(input, Tensor)
            or not (shape := input.shape)
            or shape[-1] != spec.in_features
            or input.dtype not in FLOATS
            or input.device != spec.device
        ):
            raise self._refuse(input)
        if is_autocasting(spec.device):
            device = spec.device.type
            if input.dtype is not torch.float64:
                input = input.to(torch.get_autocast_dtype(device))
            with torch.autocast(device, enabled=False):
                return self._checked_forward(input, bias)

        x = input.reshape(-1, spec.in_features)
        perm = self._buffers["perm"]
        x = x.contiguous() if perm is None else x.index_select(1, perm)
        if is_traced(x):
            y = ops.in_graph("matmul", kernel, x)
        elif is_transformed(x):
            y = ops.dense_matmul(x, kernel.unpack())
        elif x.requires_grad and torch.is_grad_enabled():
            y = _Matmul.apply(x, self, kernel)  # type: ignore[no-untyped-call]
        else:
            y = self._matmul(kernel, x)
        if bias is not None:
            y = _biased(y, bias)
        return y.reshape(*shape[:-1], spec.out_features)

    def _embed(self, ids: Tensor) -> Tensor:
        """The weight's rows at ``ids``, as ``nn.Embedding`` would give them."""
        kernel: Any = self._modules["kernel"]
        spec = kernel.spec
        if ids.device != spec.device and accelerate.hook_of(self):  # split by a device map
            return self._embed(ids.to(spec.device)).to(ids.device)
        if ids.dtype not in (torch.int64, torch.int32) or ids.device != spec.device:
            raise InputError(
                f"The embedding tied to {layer_name(self._name)} takes integer ids on "
                f"{spec.device}, not {ids.dtype} on {ids.device}."
            )
        index = ids.reshape(-1)
        if is_traced(index):
            rows = ops.in_graph("rows", kernel, index)
        else:
            try:
                rows = ops.lookup(kernel, index)
            except Exception as error:
                self._fall_back(kernel, error)
                return self._embed(ids)
        if (perm := self._buffers["perm"]) is not None:
            rows = rows.index_select(1, perm.argsort())
        return rows.to(spec.dtype).reshape(*ids.shape, spec.in_features)

    def _matmul(self, kernel: QuantLinear, x: Tensor) -> Tensor:
        try:
            return ops.matmul(kernel, x)
        except Exception as error:
            self._fall_back(kernel, error)
        return self._matmul(self.kernel, x)

    def _fall_back(self, kernel: Any, error: Exception) -> None:
        """Move from ``kernel``, which raised ``error``, to the next backend, or else raise."""
        if isinstance(error, ops.IdError) or trial.is_out_of_memory(error):
            raise error
        with _fallback_lock:
            if self.kernel is not kernel:  # another call got here first
                return
            why = f"failed at run time: {describe(error)}"
            failed = {**vars(kernel)["chosen_by"].refusals, registry.label(type(kernel)): why}
            try:
                self._modules["kernel"] = self._build(kernel.unpack(), kernel.spec, failed)
            except BackendError as refusal:
                raise refusal from error
            except Exception as second:
                if trial.is_out_of_memory(second):
                    raise
                raise BackendError(
                    f"In {layer_name(self._name)}, the backend {kernel.name!r} {why}. Its weight "
                    f"cannot be read back either ({describe(second)}). After a device-side assert, "
                    "restart the process and name another backend."
                ) from error
            first = self._selector.first_failure(type(kernel))
        if first:
            warn(
                f"In {layer_name(self._name)}, the backend {kernel.name!r} {why}. "
                f"{self.backend!r} has taken over; qbackends.report(model) lists the layers moved."
            )

    def _refuse(self, input: object) -> InputError:
        spec = self.spec
        if not isinstance(input, Tensor):
            problem = f"is a {type(input).__name__}. Pass a tensor"
        elif input.shape[-1:] != (spec.in_features,):
            problem = (
                f"has shape {list(input.shape)}, but its last dimension must be {spec.in_features}"
            )
        elif input.dtype not in FLOATS:
            problem = f"has dtype {input.dtype}. Convert it to a float dtype such as {spec.dtype}"
        else:
            problem = (
                f"is on the device {input.device}, but the layer is on {spec.device}. "
                "Move one of them with .to()"
            )
        return InputError(f"The input of {layer_name(self._name)} ({spec}) {problem}.")

    # Reading and writing the weight.

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The float weight, lazily: reading values dequantizes, and writing requantizes."""
        if is_compiling():
            return self._embed(torch.arange(self.out_features, device=self.spec.device))
        return lazy.weight_of(self)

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
        return to_float.rebuilt(self, kind, weights, _ONLY_WHEN_QUANTIZED)

    def _write(self, values: Tensor) -> None:
        requantize.write(self, values)

    def _snapshot(self) -> Linear:
        """A shallow copy that keeps the present weight, whatever happens to this layer."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), _modules=dict(self._modules), _buffers=dict(self._buffers))
        vars(copy).pop("_sharers", None)
        copy._is_snapshot = True
        return copy

    # Choosing a kernel, and moving between devices.

    def _place(self, weight: QuantWeight, dtype: torch.dtype) -> None:
        """Make ``weight`` the layer's own. If no backend accepts it, nothing changes."""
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
            return _registered(construct(_Meta, weight, spec), Choice(_Meta, {}))
        return _registered(*self._selector.build(weight, spec, self._name, failed))

    def _reselect(self, selector: Selector) -> None:
        """Pack the same weight again, on the backend that ``selector`` chooses."""
        self._selector = selector
        self._place(self.unpack(), self.spec.dtype)
        if accelerate.hook_of(self) is not None:
            self._follow_hook()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Linear:
        """Implement ``to``, ``half``, ``share_memory`` and the like. The scales are never cast."""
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

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        """The children other than the kernel, so that tools see this layer as a leaf."""
        return ((name, child) for name, child in super().named_children() if name != "kernel")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            requantize.assign(self, value)
            return
        super().__setattr__(name, value)
        if name == accelerate.HOOK:
            self._follow_hook()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name == accelerate.HOOK and isinstance(self.kernel, Offloaded):
            self._place(self.unpack(), self.spec.dtype)

    def _follow_hook(self) -> None:
        """Move to the device of the hook that accelerate has attached, or offload if it does."""
        offloading = accelerate.offloading_hook(self)
        hook = offloading or accelerate.hook_of(self)
        device = accelerate.execution_device(hook) or self.spec.device
        if offloading is not None and not self._tied:
            spec = replace(self.spec, device=device)
            choice = self._selector.choose(spec, self._name)
            weight = accelerate.offload_weight(offloading, self.unpack())
            kernel = Offloaded(weight, spec, self._build, choice.backend.name)
            self._modules["kernel"] = _registered(kernel, choice)
            self._buffers["perm"] = None if weight.perm is None else weight.perm.to(device)
            self._buffers["anchor"] = None
            accelerate.forget_tensor(offloading, "anchor")
        elif device != self.spec.device:
            self._place(self.unpack().to(device), self.spec.dtype)

    # Copying, pickling and state dicts.

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not peft.is_copying():
            return super().__reduce_ex__(protocol)
        if self._was_conv1d:  # released adapters hold such a layer as [out, in]
            warn(
                "PEFT will train a quantized Conv1D as an nn.Linear, whose weight is transposed, "
                "so neither the adapter nor the merged layer will fit the float model. To keep the "
                "Conv1D, call qbackends.dequantize on that module before you add the adapter."
            )
        with torch.inference_mode(False):
            weights: dict[str, Tensor] = {"weight": nn.Parameter(self._values(self.spec.dtype))}
        without = _ONLY_WHEN_QUANTIZED | {"nf", "nx"}
        return to_float.reduced(to_float.rebuilt(self, nn.Linear, weights, without))

    def __getstate__(self) -> dict[str, Any]:
        entries = kept_for_worker(state.entries(self.unpack()))
        return self._without_kernel() | {"_saved": (entries, self.spec.dtype)}

    def _without_kernel(self) -> dict[str, Any]:
        fields: dict[str, Any] = nn.Module.__getstate__(self)
        return fields | {"_modules": {k: v for k, v in self._modules.items() if k != "kernel"}}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        fields = dict(fields)
        saved, shared = fields.pop("_saved", None), fields.pop("_shared", None)
        nn.Module.__setstate__(self, fields)
        if shared is not None:
            kernel = descriptors.restore(*shared)
            self._modules["kernel"] = _registered(kernel, Choice(type(kernel), {}))
            return
        entries, dtype = saved
        scheme, width = state.read_header(entries["weight"])
        tensors = {name: entries[name] for name in entries.keys() - {"weight"}}
        weight = QuantWeight(scheme, width, **tensors)
        try:
            self._place(weight, dtype)
        except BackendError as error:
            self._selector = Selector()
            self._place(weight, dtype)
            warn(f"Choosing a backend automatically. {error}")

    def _reduce_for_worker(self) -> tuple[Any, ...]:
        """Give another process the packed tensors themselves, so that both share one copy."""
        kernel: Any = self.kernel
        if not descriptors.is_portable(kernel.descriptor_for_ops):
            return object.__new__, (type(self),), self.__getstate__()
        shared = (kernel.descriptor_for_ops, descriptors.tensors_of(kernel))
        return object.__new__, (type(self),), self._without_kernel() | {"_shared": shared}


def _biased(y: Tensor, bias: Tensor) -> Tensor:
    """``y + bias``, in the dtype of ``y``."""
    total = y + bias
    return total if total.dtype is y.dtype else total.to(y.dtype)


class _Matmul(torch.autograd.Function):
    """A kernel's matmul with its input gradient. Only the packed weight is kept for backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Linear, kernel: QuantLinear) -> Tensor:
        ctx.kernel = kernel
        # detach() hides any view that the kernel made, which autograd would not let a caller edit.
        return layer._matmul(kernel, x.detach()).detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        grad, kernel = grads[0], ctx.kernel
        # A kernel's gradient cannot be differentiated again, nor traced.
        differentiated = grad.requires_grad and torch.is_grad_enabled()
        if differentiated or is_traced(grad) or is_transformed(grad):
            return ops.dense_gradient(grad, kernel.unpack()), None, None
        return ops.input_gradient(kernel, grad), None, None


class _Meta(QuantLinear):
    """Holds a weight's shapes on the meta device, where no backend can be tried."""

    name = "meta"

    def matmul(self, x: Tensor) -> Tensor:
        return x.new_empty(x.shape[0], self.spec.out_features)


def _registered(kernel: QuantLinear, choice: Choice) -> QuantLinear:
    """Note on a new kernel how it was chosen, and how an operator finds it."""
    vars(kernel).update(descriptor_for_ops=descriptors.descriptor_of(kernel), chosen_by=choice)
    return kernel


ForkingPickler.register(Linear, Linear._reduce_for_worker)
