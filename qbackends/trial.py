"""Run a backend at a layer's real shape before trusting it with that layer."""

from dataclasses import replace

import torch

from . import samples, tolerance
from .errors import describe
from .interface import LayerSpec, QuantLinear, construct, declined, unseen_bytes

ROWS = (1, 5, 40)
"""Kernels usually have one path for decoding, one for small batches and one for prompts."""
ACCELERATOR_ROWS = (1, 2, 5, 20, 40, 160)
"""A GPU kernel has more, and hands the longest inputs to the vendor's library, which can fail."""
PERIOD = 251
"""The rows of a trial's weight repeat after this many, so that every output is checked at the cost
of a small exact product. It is prime, so that a wrong stride or a wrapped offset still shows."""


def is_out_of_memory(error: BaseException) -> bool:
    """Running out of memory is not a backend's fault, so it never counts against one."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    )


def refusal(backend: type[QuantLinear], spec: LayerSpec) -> str | None:
    """Why ``backend`` must not serve ``spec``: it declines, raises or is wrong. None if it may."""
    try:
        float(backend.priority_for(spec))
        reason = declined(backend, spec)
        if reason is not None:
            return f"declined: {reason}"
        with torch.no_grad(), torch.autocast(spec.device.type, enabled=False):
            fault = _fault(backend, spec)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        fault = describe(error)
    return None if fault is None else f"failed its trial run: {fault}"


def _fault(backend: type[QuantLinear], spec: LayerSpec) -> str | None:
    distinct = samples.random_weight(replace(spec, out_features=min(spec.out_features, PERIOD)))
    repeats = torch.arange(spec.out_features, device=spec.device) % PERIOD
    kernel = construct(backend, distinct.select(repeats), spec)
    if unseen_bytes(kernel) < 0:
        return "native_bytes() is negative"
    counts = ROWS if spec.device.type == "cpu" else ACCELERATOR_ROWS
    x = samples.exact_input(spec, max(counts))
    # The exact product costs more than the kernel's, so only these rows are compared.
    compared = sorted({0, *(rows - 1 for rows in counts)})
    exact, bound = (t[:, repeats.cpu()] for t in tolerance.expected(x[compared], distinct))
    for rows in counts:
        y = kernel.matmul(x[:rows].clone())
        if (y.shape, y.dtype, y.device) != ((rows, spec.out_features), x.dtype, x.device):
            return f"for {rows} rows it gave {y.dtype} {list(y.shape)} on {y.device}"
        quick = kernel.shortcut(x[None, :rows].clone()) if rows == 1 else None
        if quick is not None and not torch.equal(quick, y[None]):
            return "shortcut() does not give what matmul() gives"
        picked = [row for row in compared if row < rows]
        # Copying to the CPU waits for the device, so a failed launch is raised here.
        fault = tolerance.mismatch(y[picked].cpu(), exact[: len(picked)], bound[: len(picked)])
        if fault is not None:
            return f"for {rows} rows, {fault}"
    index = torch.tensor([spec.out_features - 1, 0, spec.out_features // 2], device=spec.device)
    values = distinct.select(repeats[index]).dequantize()
    # A tied embedding reads every token through it.
    if backend.rows is not QuantLinear.rows and not kernel.rows(index).allclose(values, 1e-6, 0):
        return "rows() does not give the weight's rows"
    if not _differentiates_right(kernel, index, values):
        return "input_gradient() does not give the gradient"
    # Saving and fallback go through unpack, so a wrong one would lose the weight for good.
    unpacked = kernel.unpack()
    del kernel
    if unpacked.out_features != spec.out_features:
        return "unpack() does not give back the weight"
    for block, theirs in unpacked.blocks():
        ours = distinct.select(repeats[block])
        same = all(torch.equal(t, theirs.tensors()[name]) for name, t in ours.tensors().items())
        if not same and not torch.equal(ours.dequantize(), theirs.dequantize()):
            return "unpack() does not give back the weight"
    return None


def _differentiates_right(kernel: QuantLinear, index: torch.Tensor, values: torch.Tensor) -> bool:
    """The gradient of one output is that output's row, and ``values`` are the rows ``index``."""
    spec = kernel.spec
    if type(kernel).input_gradient is QuantLinear.input_gradient:
        return True
    outputs = torch.arange(spec.out_features, device=spec.device)
    found = kernel.input_gradient((outputs == index[:, None]).to(spec.dtype))
    if found is None:
        return True
    # 2**-7 leaves room for bfloat16, and for a float32 product that the user lets torch round.
    alike = (found.shape, found.dtype) == (values.shape, spec.dtype)
    return alike and found.float().allclose(values, 2**-7, 2**-7 * float(values.abs().mean()))
