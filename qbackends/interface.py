"""What a plugin implements."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor

from .scheme import Scheme
from .weight import QuantWeight


@dataclass(frozen=True)
class LayerSpec:
    """All that a backend may know about a layer before it sees the weight."""

    scheme: Scheme
    in_features: int
    out_features: int
    device: torch.device
    dtype: torch.dtype

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.scheme}, {self.in_features}->{self.out_features}, {dtype} on {self.device}"


class QuantLinear(torch.nn.Module):
    """A kernel with its packed weight. The smallest plugin sets ``name`` and ``matmul``.

    All set-up happens at construction. ``matmul`` writes only to its result and to scratch of
    its own call: not to the layer, its input or a global. It keeps no pointer to its buffers,
    which the core may move or share. It may own a native object, such as a session: the core
    never copies one, but constructs a new kernel from ``unpack()``.
    """

    name: ClassVar[str]
    priority: ClassVar[int] = 0
    """Higher is tried first. The reference is 0 and wins ties. Below 0: used only by name."""
    features: ClassVar[frozenset[str]] = frozenset()
    """The ``Scheme.features`` that it knows. The core declines any other scheme for it. A subclass
    with a name of its own does not inherit them, since it may be older than they are."""
    activation_bits: ClassVar[int | None] = None
    """8 if ``matmul`` rounds its inputs."""
    mixed_dtypes: ClassVar[bool] = False
    """``matmul`` takes float32, float16 and bfloat16 alike, whichever ``spec.dtype`` is."""
    capturable: bool = False
    """A CUDA graph can record this layer's calls: they never wait for the device."""
    interpreted: ClassVar[bool] = False
    """The kernels run in an interpreter, not on their hardware. Used only by name."""
    settings: ClassVar[tuple[str, ...]] = ()
    """The str, int or float class attributes that ``backend="name:key=value"`` may override."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" in vars(cls) and "features" not in vars(cls):
            cls.features = frozenset()

    @classmethod
    def decline(cls, spec: LayerSpec) -> str | None:
        """Why this backend cannot serve ``spec``, with the remedy; None to accept."""
        return None

    @classmethod
    def priority_for(cls, spec: LayerSpec) -> int:
        """``priority``, for a backend that deserves a different one for some layers."""
        return cls.priority

    def __init__(self, weight: QuantWeight, spec: LayerSpec) -> None:
        """Keep the canonical tensors as the buffers ``packed``, ``scales`` and ``zeros``, and
        any others that the scheme has under their own names.

        A plugin with a layout of its own calls this, then replaces or deletes those buffers
        and overrides ``unpack``. ``weight`` is on ``spec.device``, and is not the plugin's to edit.
        """
        super().__init__()
        self.spec = spec
        self.packed: Tensor
        self.scales: Tensor
        self.zeros: Tensor | None
        for name in ("packed", "scales", "zeros", *_feature_tensors(weight.scheme)):
            self.register_buffer(name, getattr(weight, name))

    def unpack(self) -> QuantWeight:
        """The exact inverse of construction, in plain torch."""
        spec = self.spec
        tensors = {name: getattr(self, name) for name in _feature_tensors(spec.scheme)}
        return QuantWeight(
            spec.scheme, spec.in_features, self.packed, self.scales, self.zeros, **tensors
        )

    def rows(self, index: Tensor) -> Tensor:
        """Dequantized rows for an embedding: int64 [n], all in range -> new float32 [n, in]."""
        return self.unpack().select(index).dequantize()

    def matmul(self, x: Tensor) -> Tensor:
        """Contiguous [m, in] in ``spec.dtype``, m >= 1 -> new [m, out] in x's dtype."""
        raise NotImplementedError(f"{type(self).__name__} must implement matmul(x).")

    def shortcut(self, x: Tensor) -> Tensor | None:
        """Optional: ``matmul`` for a plain tensor of any shape, dtype, device and strides.

        It saves ``Linear``'s checks and reshapes. Give new [..., out] with ``matmul``'s bits, or
        None to pass: always for a bad input, and if someone has replaced ``matmul``.
        """
        return None

    def input_gradient(self, grad: Tensor) -> Tensor | None:
        """Optional: ``grad @ W``. Contiguous [m, out] -> new [m, in], on ``matmul``'s terms.

        None passes, and the core then unpacks the weight and multiplies in float32.
        """
        return None

    def native_bytes(self) -> int:
        """The memory that it holds outside its tensors and modules, as in a session.

        A kernel that owns a native object overrides this, which also tells the core not to copy it.
        """
        return 0

    @classmethod
    def describe(cls) -> str:
        """Library versions and the code path in use, for ``doctor`` and conformance reports."""
        return ""

    @classmethod
    def variants(cls) -> Sequence[str]:
        """Settings such as "isa=portable", one for each code path that this machine can run."""
        return ()

    @classmethod
    def compile_targets(cls) -> Sequence[str]:
        """The GPU targets, such as "sm_80", that ``compile_for`` builds without the hardware."""
        return ()

    @classmethod
    def compile_for(cls, target: str, full: bool) -> Iterable[str]:
        """Compile and inspect the kernels for ``target``: a line for each, or raise if one is bad.

        ``full`` asks for every variant instead of a sample.
        """
        raise NotImplementedError(f"{cls.__name__} lists compile targets but has no compile_for.")

    # The rest is superseded by decoders.

    @staticmethod
    def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
        """Optional: ``weight * (x * rsqrt(mean(x * x) + eps))`` in one step, as a new tensor.

        The arguments are unchecked; None passes. It must give torch's own bits. The core calls
        neither this nor the next two: a ``decode.Decoder`` runs the whole step instead.
        """
        return None

    @staticmethod
    def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
        """Optional, on the same terms: ``x * cos + cat(-high half, low half) * sin``.

        ``x`` is [batch, heads, length, width]; the others are [batch or 1, length, width].
        """
        return None

    @staticmethod
    def fused_matmuls(
        kernels: Sequence[QuantLinear],
        x: Tensor,
        *,
        norm: tuple[Tensor, float] | None = None,
        times: Tensor | None = None,
        plus: Tensor | None = None,
    ) -> list[Tensor] | None:
        """Optional: ``plus + matmul(rms_norm(x, *norm) * times)`` for each kernel, in one step.

        A part that is None is left out. ``kernels`` are one or more of this class, and may differ
        in scheme and size. The rest is unchecked, as for ``shortcut``: pass unless ``times`` is
        like ``x``, and ``plus`` like every result. Give new tensors with the bits of the separate
        steps, or None to pass.
        """
        return None


def _feature_tensors(scheme: Scheme) -> list[str]:
    names = ["offsets"] * scheme.offsets + ["multipliers"] * bool(scheme.multipliers)
    return names + ["offset_multipliers"] * (len(names) == 2)


def declined(backend: type[QuantLinear], spec: LayerSpec) -> str | None:
    """Why ``backend`` does not take ``spec``. It is asked only about schemes that it knows."""
    if spec.scheme.features and (reason := spec.scheme.unsupported(backend.features)):
        return f"{reason}; upgrade its plugin, or use another backend"
    return backend.decline(spec)


def construct(backend: type[QuantLinear], weight: QuantWeight, spec: LayerSpec) -> QuantLinear:
    """A kernel that optimizers and state dicts do not see. Its trial gets one that is just so.

    Each of its attributes stays the very object that it was, and a module inside it stays whole.
    """
    # Tensors made under inference_mode could not take part in a later backward pass.
    with torch.inference_mode(False), torch.no_grad():
        kernel = backend(weight, spec)
    for parameter in kernel.parameters():
        parameter.requires_grad_(False)
    fields = vars(kernel)
    kernel._buffers.update(kernel._parameters)
    kernel._buffers.update(
        {k: fields.pop(k) for k, v in [*fields.items()] if isinstance(v, Tensor)}
    )
    kernel._non_persistent_buffers_set = set(kernel._buffers)
    fields.update(kernel._modules, _modules={}, _parameters={})
    return kernel


def unseen_bytes(kernel: QuantLinear) -> int:
    """The memory that a kernel from ``construct`` holds beyond its buffers."""
    modules = (value for value in vars(kernel).values() if isinstance(value, torch.nn.Module))
    tensors = {tensor for m in modules for tensor in chain(m.parameters(), m.buffers())}
    return kernel.native_bytes() + sum(tensor.nbytes for tensor in tensors - {*kernel.buffers()})
