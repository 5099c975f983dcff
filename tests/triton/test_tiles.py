import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qbackends_triton import tiles
from qbackends_triton.layout import FINE, INTEGER, OFFSETS, Layout

cards = st.sampled_from(list(tiles.CARDS.values()))
groups = st.sampled_from([0, 16, 32, 96, 128, 1024])
grids = st.sampled_from([0, FINE, OFFSETS, INTEGER, OFFSETS | INTEGER])
layouts = st.builds(Layout, st.sampled_from([2, 3, 4, 5, 6, 8]), groups, grids)
layouts |= st.builds(Layout, st.just(4), groups, codebook=st.just("nf4"))
dtypes = st.sampled_from([torch.float16, torch.bfloat16, torch.float32])
sizes = st.integers(1, 300_000)


@given(cards, layouts, dtypes, sizes, sizes)
def test_launches_cover_the_product_with_few_variants(card, layout, dtype, n, k):
    known = tiles.variants(card, layout, dtype, n)
    assert len(known) <= 9
    for m in range(1, tiles.fused_rows(card, layout, dtype) + 1):
        launch = tiles.launch(card, layout, dtype, m, n, k)
        variant = launch.variant
        assert variant in known
        assert launch.tiles == -(-m // variant.rows) * -(-n // variant.outputs)
        each = launch.steps * variant.chunks * layout.chunk
        assert each * (launch.splits - 1) < k <= each * launch.splits
        assert launch.splits <= tiles.MAX_SPLITS
        if m <= (16 if card.nvidia and dtype.itemsize == 2 else 4):
            assert launch.splits == 1, "few rows take one launch"


@given(st.sampled_from(["sm_70", "sm_75"]), layouts, dtypes, sizes)
def test_old_cards_get_no_dot(target, layout, dtype, n):
    kernels = {variant.kernel for variant in tiles.variants(tiles.CARDS[target], layout, dtype, n)}
    assert kernels == {"gemv", "reduce", "dequantize", "gather"}


@pytest.mark.parametrize(("k", "n"), [(4096, 4096), (11008, 4096), (8192, 8192)])
@pytest.mark.parametrize("m", [1, 16, 64])
def test_llama_layers_fill_an_h100(m, k, n):
    card = tiles.CARDS["sm_90"]
    launch = tiles.launch(card, Layout(4, 128), torch.float16, m, n, k)
    assert launch.tiles * launch.splits >= 0.9 * card.processors


@given(sizes, sizes, dtypes, st.integers(1 << 21, 1 << 28))
def test_a_dequantized_block_fits_the_scratch(n, k, dtype, scratch):
    block = tiles.block_outputs(n, k, dtype, scratch)
    assert 1 <= block <= n
    assert block * k * dtype.itemsize <= scratch
