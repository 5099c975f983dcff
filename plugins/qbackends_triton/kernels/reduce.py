"""The end of a product whose K was split across programs."""

import triton
import triton.language as tl

from .common import store


@triton.jit
def reduce(
    partials: tl.tensor,
    y: tl.tensor,
    size: tl.tensor,
    splits: tl.tensor,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Sum partials [splits, size] into y [size]. Unlike atomics, this has a fixed order."""
    outputs = tl.program_id(0).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    total = tl.full((OUTPUTS,), 0, tl.float32)
    for split in tl.static_range(SPLITS):  # unrolled, so that all the loads wait together
        inside = outputs < tl.where(split < splits, size, 0)
        total += tl.load(partials + size.to(tl.int64) * split + outputs, mask=inside, other=0.0)
    store(y + outputs, total, outputs < size)
