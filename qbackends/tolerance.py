"""How far a backend's product may lie from the exact one. The trial and conformance share it."""

import math

import torch
from torch import Tensor

from .codebooks import largest
from .weight import QuantWeight

_BLOCK = 1 << 17
"""Weights compared at a time with a few rows: 1 MiB in float64, which stays in the cache."""
_ACCELERATOR_BLOCK = 1 << 22
"""The same on a card: 32 MiB, of which a few copies are alive at once."""
_HAVE_FLOAT64 = ("cuda",)
"""The accelerators that compute the product themselves. Apple's, and some of Intel's, cannot."""
_FLOAT32_ROUNDING = 2.0**-24
_DRIFT = 2.0**-14
"""Relative error that does not average out: a float32 sum of 4096 equal terms rounds the same
way at each step, and libraries write constants such as 1/127**2 to five good digits."""


def expected(
    x: Tensor, weight: QuantWeight, activation_bits: int | None = None
) -> tuple[Tensor, Tensor]:
    """The product ``x @ W.T`` in float64 and the error allowed at each element, on the CPU.

    Pass ``activation_bits`` only for inputs that this many bits do not hold exactly.
    """
    info = torch.finfo(x.dtype)
    rounding = max(info.eps / 2, _matmul_rounding(x.device))
    on_card = weight.device.type in _HAVE_FLOAT64
    device = weight.device if on_card else torch.device("cpu")
    x = x.detach().to(device).double()
    exact = x.new_empty(x.shape[0], weight.out_features)
    bound = torch.empty_like(exact)
    sizes, squares = x.abs(), x.square()
    if on_card:
        count = max(16, _ACCELERATOR_BLOCK // weight.in_features)
    else:
        count = max(16, _BLOCK // weight.in_features) * (1 if len(x) <= 16 else 8)
    for start in range(0, weight.out_features, count):
        rows = slice(start, start + count)
        block = weight.select(rows).to(device)
        values = block.dequantize().double()
        exact[:, rows] = x @ values.T
        size = exact[:, rows].abs()
        # A kernel may multiply by the code and take the zero point off afterwards, so its
        # terms are as large as the grid's reach even where the weight is zero.
        reach = _reach(block, info.smallest_normal)
        offset = (x @ reach.T).abs()
        terms = values.abs().add_(reach)
        total = sizes @ terms.T
        spread = (squares @ terms.square_().T).sqrt()
        # Summing K terms in float32: each addition rounds a partial sum, and the errors add
        # like a random walk.
        partial = size + offset + 2 * spread
        error = _FLOAT32_ROUNDING * (2 * math.sqrt(x.shape[1]) * partial + 4 * total)
        error += _DRIFT * size
        # Rounding the scales, the dequantized weights and the result to the input's dtype.
        error += rounding * (3 * size + 2 * spread) + info.smallest_normal * info.eps
        if activation_bits is not None:
            # Each input moves by up to half a step of its row's grid: 2 steps is 7 deviations.
            # Declaring fewer than 8 bits buys no more room.
            step = sizes.amax(1, keepdim=True) / (2 ** (max(activation_bits, 8) - 1) - 1)
            error += 2 * step * values.norm(dim=1)
        bound[:, rows] = error
    return exact.cpu(), bound.cpu()


def mismatch(result: Tensor, exact: Tensor, bound: Tensor) -> str | None:
    """Say where ``result`` lies furthest outside the bound, or None if it is inside."""
    if result.shape != exact.shape:
        return f"the result has shape {list(result.shape)}, not {list(exact.shape)}"
    result = result.detach().cpu().double()
    if bool(((result - exact).abs_() <= bound).all()):
        return None
    excess = ((result - exact).abs() / bound).nan_to_num(nan=math.inf)
    wrong = int((excess > 1).sum())
    worst = tuple(int(i) for i in torch.unravel_index(excess.argmax(), excess.shape))
    return (
        f"{wrong} of {excess.numel()} values are wrong: at {list(worst)} it gave "
        f"{result[worst]:.7g}, not {exact[worst]:.7g} +/- {bound[worst]:.2g}"
    )


def _matmul_rounding(device: torch.device) -> float:
    """How float32 factors are rounded on ``device``: the user may have asked torch for less."""
    if device.type == "cuda":
        flags = torch.backends.cuda.matmul
        mode = getattr(flags, "fp32_precision", None) or ("tf32" if flags.allow_tf32 else "")
    else:
        mode = getattr(getattr(torch.backends.mkldnn, "matmul", None), "fp32_precision", "")
    return {"tf32": 2.0**-10, "bf16": 2.0**-8}.get(mode, _FLOAT32_ROUNDING)


def _reach(weight: QuantWeight, smallest: float) -> Tensor:
    """[out, in]: half the span of the grid that each weight lies on.

    It is 0 or at least ``smallest``, below which a float's spacing stops shrinking.
    """
    scheme, width, weight = weight.scheme, weight.in_features, weight.one_level()
    half_span = largest(scheme.levels) if scheme.levels else 1 << scheme.bits - 1
    reach = weight.scales.double().abs() * half_span
    if weight.offsets is not None:
        reach = reach.maximum(weight.offsets.double().abs())
    reach = torch.where(reach > 0, reach.clamp(min=smallest), 0)
    reach = reach.repeat_interleave(scheme.group_width(width), dim=1)[:, :width]
    return reach if weight.perm is None else reach[:, weight.perm.argsort()]
