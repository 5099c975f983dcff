"""Compile a variant for a card, and launch it there or in the interpreter.

Kernels are compiled from an explicit signature, not through ``kernel[grid](...)``. Triton then
specializes on no value, so what ``inspection`` examines is what runs, and a launch skips the
tens of microseconds that Triton spends on binding arguments.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from . import kernels
from .tiles import Variant

Kernel = Callable[[int, int, Sequence[Tensor | None], Sequence[int]], None]
"""Takes the grid's two sizes, then the run-time arguments: the tensors, and the integers."""

_FLOATS = {torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32"}
_POINTERS = {"codes": "*i16", "grids": "*i32", "fine": "*u8", "index": "*i64"}
_POINTERS |= dict.fromkeys(("levels", "partials", "rows"), "*fp32")
_MOST_REGISTERS = 255
_INTERPRETER_LOCK = threading.Lock()  # the interpreter keeps its program id in a global


def build(variant: Variant, target: GPUTarget, spills: Callable[[Any], int]) -> Any:
    """Compile ``variant``, which needs no GPU. ``spills`` says how much a compiled one spills."""
    function = getattr(kernels, variant.kernel)
    constants = _constants(variant, ptx=target.backend == "cuda")
    types = _POINTERS | dict.fromkeys(("x", "y", "block"), _FLOATS[variant.dtype])
    signature = {
        name: "constexpr" if name in constants else types.get(name, "i32")
        for name in function.arg_names
    }
    aligned = {
        (position,): [["tt.divisibility", 16]]
        for position, name in enumerate(function.arg_names)
        if name in ("k", "columns") or (name in types and name != "index")
    }
    options = {
        "num_warps": variant.warps,
        "num_stages": variant.stages,
        "enable_fp_fusion": True,
    }
    if variant.kernel == "gather":
        # Only a debug build keeps its assertion. An offset is added unfused, for torch's own bits.
        options |= {"debug": True, "sanitize_overflow": False, "enable_fp_fusion": False}
    source = ASTSource(function, signature, constants, aligned)
    compiled = triton.compile(source, target, options)
    if target.backend == "cuda" and spills(compiled):
        # ptxas spills a little where that fits one more program on a multiprocessor. A stated
        # limit stops it, but makes kernels that did not spill take far more registers.
        compiled = triton.compile(source, target, options | {"maxnreg": _MOST_REGISTERS})
    return compiled


@functools.cache
def load(variant: Variant, index: int | None) -> Kernel:
    """``variant``, ready to launch on GPU ``index``, which is current now and at each launch."""
    if kernels.INTERPRETED:
        return _interpreted(variant)
    driver = triton.runtime.driver.active
    compiled = build(variant, driver.get_current_target(), _spills_on_the_card)
    return bind(compiled, functools.partial(driver.get_current_stream, index))


def bind(compiled: Any, stream: Callable[[], int]) -> Kernel:
    """A function that launches ``compiled`` on the stream that ``stream`` names at that time."""
    run = compiled.run  # builds Triton's launcher, and loads the binary onto the card
    constants = tuple(compiled.src.constants.values())

    def kernel(
        tiles: int, splits: int, tensors: Sequence[Tensor | None], sizes: Sequence[int]
    ) -> None:
        # Given a tensor instead of its address, Triton would ask the driver about it.
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        run(
            tiles, splits, 1, stream(), compiled.function, compiled.packed_metadata,
            None, None, None, *addresses, *sizes, *constants,  # None: no hooks
        )  # fmt: skip

    return kernel


def _spills_on_the_card(compiled: Any) -> int:
    _ = compiled.run  # the driver counts them as it loads the binary
    return int(compiled.n_spills)


def _interpreted(variant: Variant) -> Kernel:
    function = getattr(kernels, variant.kernel)
    constants = _constants(variant, ptx=False)

    def kernel(
        tiles: int, splits: int, tensors: Sequence[Tensor | None], sizes: Sequence[int]
    ) -> None:
        named = dict(zip(function.arg_names, (*tensors, *sizes), strict=False))
        if "steps" in named:  # Triton 3.6 cannot loop to a run-time bound under numpy 2.4
            named["steps"] = tl.constexpr(named["steps"])
        with _INTERPRETER_LOCK, np.errstate(all="ignore"):  # a GPU makes inf and NaN quietly
            function[tiles, splits](**named, **constants)

    return kernel


def _constants(variant: Variant, ptx: bool) -> dict[str, int | str]:
    known = variant.constants(ptx)
    names = getattr(kernels, variant.kernel).arg_names
    return {name: known[name] for name in names if name in known}
