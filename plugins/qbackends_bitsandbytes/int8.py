"""LLM.int8(): rows rounded to int8, with the outlier columns multiplied in float."""

import torch
from torch import Tensor
from torch.nn.functional import pad

import qbackends

from .library import by_blocks, ops

SCHEME = qbackends.Scheme(bits=8)
MAX_INPUTS = 2**31 // (127 * 128)
_HAS_INTEGER_KERNEL = torch.backends.cpu.get_cpu_capability() == "AVX512"
_SMALLEST, _LARGEST = torch.finfo(torch.float16).smallest_normal, torch.finfo(torch.float16).max


def pack(weight: qbackends.QuantWeight) -> Tensor:
    """The signed codes, int8 [out, in]."""
    return (weight.codes() ^ 0x80).contiguous().view(torch.int8)


def unpack(codes: Tensor) -> Tensor:
    """The inverse of ``pack``: canonical int32 [out, words]."""
    return pad(codes.view(torch.uint8) ^ 0x80, (0, -codes.shape[1] % 4)).view(torch.int32)


def matmul(x: Tensor, codes: Tensor, absmax: Tensor, threshold: float) -> Tensor:
    """[m, in] -> [m, out]. The outlier columns are local to the call, so calls cannot race."""
    rounded, peaks, outliers = round_rows(x, threshold)
    if not x.is_cpu and x.dtype != torch.float16:
        return wide_product(x, rounded, codes, peaks, absmax, outliers)
    mixed = ops().int8_mixed_scaled_mm.default
    if _HAS_INTEGER_KERNEL:  # it widens nothing, so blocks would only cost time
        if codes.shape[1] == 1:  # torch._int_mm misreads a column whose strides are both 1
            codes = codes.as_strided(codes.shape, (1, len(codes)))
        return mixed(x, rounded, codes, peaks, absmax, outliers)[0]  # type: ignore[no-any-return]
    return by_blocks(
        lambda block, scales: mixed(x, rounded, block, peaks, scales, outliers)[0], x, codes, absmax
    )


def round_rows(x: Tensor, threshold: float) -> tuple[Tensor, Tensor, Tensor | None]:
    """``x`` as int8 [m, in], the float32 size that 127 stands for in each row, and the outliers."""
    quantize = ops().int8_vectorwise_quant.default
    # A private copy: on the CPU this operator writes to its input.
    rounded, peaks, outliers = quantize(x.to(torch.float16, copy=True), threshold)
    # On the CPU its peaks show any row that float16 does not hold, NaN included.
    sizes = peaks if x.is_cpu else x.abs().amax(1)
    if all(_SMALLEST <= size <= _LARGEST for size in sizes.tolist()):
        return rounded, peaks, outliers

    # The operator takes float16, so a power of two brings each row into that range. A large
    # value needs no help if the threshold sends it round the operator.
    peak = x.abs().amax(1).float()
    outside = peak < _SMALLEST
    if not 0 < threshold <= _LARGEST:
        outside |= peak > _LARGEST
    factor = torch.where(outside, torch.exp2(peak.frexp().exponent.clamp(-126, 127).float()), 1)
    rounded, peaks, outliers = quantize((x / factor.unsqueeze(1)).half(), threshold)
    # CUDA's maximum passes over a NaN, which would then vanish from the result.
    return rounded, torch.where(peak.isnan(), peak, peaks * factor), outliers


def wide_product(
    x: Tensor,
    rounded: Tensor,
    codes: Tensor,
    peaks: Tensor,
    absmax: Tensor,
    outliers: Tensor | None,
) -> Tensor:
    """``int8_mixed_scaled_mm`` in float32. CUDA's own passes through float16, and overflows."""
    y: Tensor = ops().int8_linear_matmul.default(rounded, codes) * (peaks / 127).unsqueeze(1)
    if outliers is not None and outliers.numel():
        y.addmm_(x[:, outliers].float(), codes[:, outliers].float().T)
    return y.mul_(absmax / 127).to(x.dtype)
