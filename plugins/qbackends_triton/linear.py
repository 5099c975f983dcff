"""The backend: it declines, packs, and sends each product to one of three regimes."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

import qbackends

from . import layout, tiles, toolchain
from .layout import Layout
from .product import Key, Weight, prepared

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_MOST_FEATURES = 1 << 30  # an index along one dimension is an int32, and may pass the end


class _Interpreting:
    """A class attribute that follows the environment, which may change after discovery."""

    def __get__(self, instance: object, owner: type) -> bool:
        return toolchain.interpreting()


class TritonLinear(qbackends.QuantLinear):
    """Multiplies straight from the packed codes, on NVIDIA and AMD GPUs."""

    name = "triton"
    priority = 100
    features = frozenset({"5 bits", "6 bits", "offsets", "multipliers", "iq4", "e2m1", "e4m3"})
    mixed_dtypes = True
    capturable = True
    interpreted: ClassVar[Any] = _Interpreting()
    settings = ("card", "scratch_mib")
    card: ClassVar[str] = ""
    """Use the tiles of this target, such as "sm_75", in place of the device's own."""
    scratch_mib: ClassVar[float] = 128.0
    """The most memory that one call fills with dequantized weights."""

    @classmethod
    def decline(cls, spec: qbackends.LayerSpec) -> str | None:
        reason = _device_problem(spec.device) or _layer_problem(spec)
        if reason is None and cls.card and cls.card not in tiles.CARDS:
            return f"there are no tiles for card={cls.card}; use one of {', '.join(tiles.CARDS)}"
        return reason

    def __init__(self, weight: qbackends.QuantWeight, spec: qbackends.LayerSpec) -> None:
        super().__init__(weight, spec)
        for name in {"zeros", *weight.tensors()}:
            delattr(self, name)
        grids, fine = layout.pack_grids(weight)
        self.codes: Tensor
        self.grids: Tensor
        self.fine: Tensor | None
        self.register_buffer("codes", layout.pack_codes(weight, Layout.of(spec)))
        self.register_buffer("grids", grids)
        self.register_buffer("fine", fine)
        if levels := Layout.of(spec).levels:
            self.register_buffer("levels", grids.new_tensor(levels, dtype=torch.float32))
        for name in _floats(spec.scheme):  # only the dtype, for unpack
            self.register_buffer(name, getattr(weight, name).new_zeros(1))
        if Layout.of(spec).ragged and spec.device.type == "cuda":
            warnings.warn(
                f"The triton backend dequantizes {spec.scheme} for every call, which makes "
                "decoding slow. Use a group size that is a multiple of 16.",
                qbackends.QuantWarning,
                stacklevel=1,
            )
        prepared(self.key, spec.dtype)  # compiles every kernel now, so that no request waits

    @cached_property
    def key(self) -> Key:
        """Names this layer's product. Construction sets it, but an exported program may lack it."""
        spec = self.spec
        layer = str(spec.scheme), spec.in_features, spec.out_features, str(spec.device)
        return *layer, self.fine is not None, self.card, self.scratch_mib

    def unpack(self) -> qbackends.QuantWeight:
        scheme, width = self.spec.scheme, self.spec.in_features
        packed = layout.unpack_codes(self.codes, Layout.of(self.spec), width)
        tensors = layout.unpack_grids(self.grids, self.fine, scheme)
        tensors |= {name: tensors[name].to(getattr(self, name).dtype) for name in _floats(scheme)}
        return qbackends.QuantWeight(scheme, width, packed, **tensors)

    def rows(self, index: Tensor) -> Tensor:
        return prepared(self.key, self.spec.dtype).rows(index, self._weight())

    def matmul(self, x: Tensor) -> Tensor:
        if (y := self._multiply(x)) is None:
            raise qbackends.InputError(
                f"The triton backend needs [rows, {self.spec.in_features}] in float16, bfloat16 or "
                f"float32 on {self.spec.device}, not {x.dtype} {list(x.shape)} on {x.device}."
            )
        return y

    def shortcut(self, x: Tensor) -> Tensor | None:
        # Whoever replaces `matmul`, in a subclass or on a layer, expects it to be called.
        return self._multiply(x) if getattr(self.matmul, "__func__", None) is _MATMUL else None

    def input_gradient(self, grad: Tensor) -> Tensor:
        return prepared(self.key, grad.dtype).input_gradient(grad, self._weight())

    def _multiply(self, x: Tensor) -> Tensor | None:
        dtype = x.dtype
        return prepared(self.key, dtype).multiply(x, self._weight()) if dtype in _DTYPES else None

    def _weight(self) -> Weight:
        tensors: Any = self._buffers  # a module's attributes are slow to read
        return tensors["codes"], tensors["grids"], tensors["fine"], tensors.get("levels")

    @classmethod
    def describe(cls) -> str:
        text = toolchain.triton_problem() or f"Triton {sys.modules['triton'].__version__}"
        return (
            text + ", interpreted" * bool(cls.interpreted) + f", {cls.card} tiles" * bool(cls.card)
        )

    @classmethod
    def variants(cls) -> Sequence[str]:
        # Any card can run the path of those without tensor cores.
        return ("card=sm_75",) if torch.cuda.is_available() and not cls.interpreted else ()

    @classmethod
    def compile_targets(cls) -> Sequence[str]:
        return () if toolchain.triton_problem() else tuple(tiles.CARDS)

    @classmethod
    def compile_for(cls, target: str, full: bool) -> Iterable[str]:
        # Another process, because the interpreter replaces the compiler for good in this one,
        # and because a fault in the compiler is an abort.
        environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
        command = [sys.executable, "-m", "qbackends_triton.inspection", target, *["--full"] * full]
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            with subprocess.Popen(
                command, env=environment, stdout=subprocess.PIPE, stderr=errors, text=True
            ) as child:
                yield from (line.rstrip() for line in child.stdout or ())
            if child.returncode:
                errors.seek(0)
                raise qbackends.BackendError(
                    f"The Triton kernels fail for {target} (exit status {child.returncode}). "
                    f"Run `{' '.join(command)}` to see more.\n{errors.read().strip()[-4000:]}"
                )


_MATMUL = TritonLinear.matmul


def _floats(scheme: qbackends.Scheme) -> tuple[str, ...]:
    return ("scales", "offsets") if scheme.offsets else ("scales",)


def _device_problem(device: torch.device) -> str | None:
    interpreting = toolchain.interpreting()
    if interpreting and device.type != "cpu":
        return "TRITON_INTERPRET is set, which is for CPU tensors; unset it to run on a GPU"
    if not interpreting and not (device.type == "cuda" and torch.cuda.is_available()):
        reason = "it needs a CUDA or ROCm GPU (or TRITON_INTERPRET=1, to test it on the CPU)"
        # Where torch sees no GPU, one of these may be the cause, or the next obstacle.
        lacking = [] if torch.cuda.is_available() else toolchain.missing_tools()
        return reason + ". Also, " * bool(lacking) + "; and ".join(lacking)
    problem = toolchain.triton_problem()
    if not interpreting:
        problem = problem or toolchain.card_problem(device) or toolchain.driver_problem()
    if problem:
        return problem
    from . import kernels

    if bool(kernels.INTERPRETED) != interpreting:
        return "TRITON_INTERPRET changed after the kernels were loaded; set it before Python starts"
    return None


def _layer_problem(spec: qbackends.LayerSpec) -> str | None:
    if spec.dtype not in _DTYPES:
        return f"it has no kernel for {spec.dtype}; use float16, bfloat16 or float32"
    if spec.out_features < 1 or max(spec.in_features, spec.out_features) > _MOST_FEATURES:
        return "it needs between 1 and 2**30 inputs and outputs; split the layer"
    return None
