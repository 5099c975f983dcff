"""The quantized layer in a user's model. It does once what no plugin should repeat."""

from __future__ import annotations

import threading
import warnings
from contextlib import suppress
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .. import registry, trial
from ..errors import BackendError, InputError, QuantWarning, UsageError, describe
from ..formats.base import FLOATS
from ..integrations.accelerate import hook_of
from ..integrations.pytorch import is_autocasting, is_plain, is_traced, is_transformed
from ..interface import QuantLinear
from ..methods import rtn
from ..process import fork_safe
from ..scheme import Scheme
from ..selection import BackendRequest, Selector, layer_name
from ..weight import QuantWeight
from . import float_layers, lazy, ops, requantize, ties
from .holder import Holder

_fallback_lock = fork_safe(threading.Lock())


class Linear(Holder):
    """A quantized ``nn.Linear``, safe to call from any number of threads at once."""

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
    def weight(self) -> Tensor:  # type: ignore[override]
        """The float weight, lazily: reading values dequantizes, and writing requantizes."""
        if is_compiling():
            return self._embed(torch.arange(self.out_features, device=self.spec.device))
        return lazy.weight_of(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._rebind(value)
        else:
            super().__setattr__(name, value)

    def _rebind(self, values: Tensor) -> None:
        """``layer.weight = values``. As in torch, what shared the old weight keeps it."""
        source = lazy.owner_of(values)
        if source in ties.layers(self):
            return
        before = self._snapshot()
        if (new := self._requantized(values)) is not None:
            self._place(new, self.spec.dtype)
        lazy.release(self, before)
        ties.leave(self, before)
        if isinstance(source, Linear) and source._is_snapshot:
            for embedding in ties.embeddings(source):
                ties.attach(embedding, self)
        elif source is not None:
            ties.share([self, source])
        elif isinstance(values, nn.Parameter) and values.requires_grad:
            warnings.warn(
                "A trainable parameter was assigned to a quantized layer, which took its values "
                "and will not follow it as it changes. To train it, or to tie the layer to it, "
                "call qbackends.dequantize on the layer first.",
                QuantWarning,
                stacklevel=3,
            )

    def _write(self, values: Tensor) -> None:
        """A write to the weight itself, which reaches every module that shares it."""
        # resize_token_embeddings gives a tied table its new rows in this way.
        new: QuantWeight | None
        shape = values.shape if isinstance(values, Tensor) else ()
        if self._tied and shape[1:] == (self.in_features,) and shape[0] != self.out_features:
            new = requantize.resized(self.unpack(), values, self.spec.dtype, layer_name(self._name))
        elif (new := self._requantized(values)) is None:
            return
        for layer in ties.layers(self):
            layer._place(new.to(layer.spec.device), layer.spec.dtype)
            for embedding in ties.embeddings(layer):
                embedding.num_embeddings = new.out_features

    def _requantized(self, values: Tensor) -> QuantWeight | None:
        """The weight that holds ``values``, or None if the present one does."""
        spec, source = self.spec, lazy.owner_of(values)

        def runs(scheme: Scheme) -> bool:
            with suppress(BackendError):
                return bool(self._selector.choose(replace(spec, scheme=scheme)))
            return False

        if isinstance(source, Linear) and values.shape == self.weight.shape and runs(source.scheme):
            return source.unpack().to(spec.device)
        old = self.unpack()
        new = requantize.requantize(old, values, spec.dtype, layer_name(self._name), runs)
        if new is old:
            return None
        if self._rewritten:
            warnings.warn(
                "A quantized weight has been changed again. Each change rounds it anew, so undoing "
                "one, as unmerge_adapter does, does not restore it. Load the model again for that.",
                QuantWarning,
                stacklevel=2,
            )
        self._rewritten = True
        return new

    def forward(self, input: Tensor) -> Tensor:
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
            except Exception:  # the long way tells a bad input from a failed backend
                y = None
            if y is not None:
                return y if bias is None else biased(y, bias)
        return self._multiply(input, bias)

    def _multiply(self, input: Tensor, bias: Tensor | None) -> Tensor:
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
                return self._multiply(input, bias)

        x = input.reshape(-1, spec.in_features)
        perm = self._buffers["perm"]
        x = x.contiguous() if perm is None else x.index_select(1, perm)
        if is_traced(x):
            y = ops.in_graph("matmul", kernel, x)
        elif is_transformed(x):
            y = ops.dense_matmul(x, kernel.unpack())
        elif x.requires_grad and torch.is_grad_enabled():
            y = _Product.apply(x, self, kernel)  # type: ignore[no-untyped-call]
        else:
            y = self._product(kernel, x)
        if bias is not None:
            y = biased(y, bias)
        return y.reshape(*shape[:-1], spec.out_features)

    def _embed(self, ids: Tensor) -> Tensor:
        """The weight's rows at ``ids``, as ``nn.Embedding`` would give them."""
        kernel: Any = self._modules["kernel"]
        spec = kernel.spec
        if ids.device != spec.device and hook_of(self) is not None:  # split by a device map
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

    def _product(self, kernel: QuantLinear, x: Tensor) -> Tensor:
        try:
            return ops.product(kernel, x)
        except Exception as error:
            self._fall_back(kernel, error)
        return self._product(self.kernel, x)

    def _fall_back(self, kernel: Any, error: Exception) -> None:
        """Move from ``kernel``, which raised ``error``, to the next backend; or raise."""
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
            warnings.warn(
                f"In {layer_name(self._name)}, the backend {kernel.name!r} {why}. "
                f"{self.backend!r} has taken over; qbackends.report(model) lists the layers moved.",
                QuantWarning,
                stacklevel=2,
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


def biased(y: Tensor, bias: Tensor) -> Tensor:
    total = y + bias
    return total if total.dtype is y.dtype else total.to(y.dtype)


class _Product(torch.autograd.Function):
    """A kernel's product with its input gradient. Only the packed weight is kept for backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Linear, kernel: QuantLinear) -> Tensor:
        ctx.kernel = kernel
        # detach() hides any view that the kernel made, which autograd would not let a caller edit.
        return layer._product(kernel, x.detach()).detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        grad, kernel = grads[0], ctx.kernel
        # A kernel's gradient cannot be differentiated again, nor traced.
        differentiated = grad.requires_grad and torch.is_grad_enabled()
        if differentiated or is_traced(grad) or is_transformed(grad):
            return ops.dense_gradient(grad, kernel.unpack()), None, None
        return ops.input_gradient(kernel, grad), None, None


ForkingPickler.register(Linear, Linear._reduce_for_worker)
