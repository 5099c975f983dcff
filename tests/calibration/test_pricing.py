"""The arithmetic behind a size budget: sensitivity, weighted rounding and the knapsack."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qbackends
from qbackends import Scheme
from qbackends.calibration import sensitivity
from qbackends.calibration.data.batches import Batch
from qbackends.methods import rtn
from qbackends.methods.allocation import Option, allocate

OPTIONS = st.builds(Option, st.integers(1, 20), st.floats(0, 10))


@given(st.lists(st.lists(OPTIONS, min_size=1, max_size=4), max_size=5), st.integers(0, 40))
def test_an_allocation_fits_and_leaves_no_upgrade_that_would(menus, spare):
    room = spare + sum(min(menu).nbytes for menu in menus)
    chosen = [menu[index] for menu, index in zip(menus, allocate(menus, room), strict=True)]
    left = room - sum(option.nbytes for option in chosen)
    assert left >= 0
    for menu, now in zip(menus, chosen, strict=True):
        assert not any(0 < o.nbytes - now.nbytes <= left and o.loss < now.loss for o in menu)


def test_an_allocation_of_equal_layers_is_the_best_one():
    menus = [[Option(b, weight / 4**b) for b in range(2, 7)] for weight in (1, 30, 500, 7)]
    chosen = sum(menu[i].loss for menu, i in zip(menus, allocate(menus, 15), strict=True))
    fitting = (c for c in itertools.product(*menus) if sum(o.nbytes for o in c) <= 15)
    assert chosen == min(sum(o.loss for o in each) for each in fitting)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_sensitivity_predicts_the_divergence(tiny, tokens, family):
    """For a layer and for a table. Gemma scales the rows of its table, and caps its logits."""
    model, ids = tiny(family, tie_word_embeddings=False), tokens(64, 16, seed=1)
    layer, table = model.model.layers[1].mlp.down_proj, model.model.embed_tokens
    batches = [Batch((), {"input_ids": ids, "use_cache": False})]
    with torch.no_grad():
        found = sensitivity.measure(model, [layer], [table], batches, torch.device("cpu"), False)
        exact = model(ids).logits.log_softmax(2)
        for module in (layer, table):
            noise = 0.02 * module.weight.std() * torch.randn_like(module.weight)
            module.weight += noise
            kl = torch.kl_div(
                model(ids).logits.log_softmax(2).double(), exact.double(), log_target=True
            )
            module.weight -= noise
            predicted = found[module].rows.float() @ noise.square() @ found[module].columns / 2
            assert 0.6 < predicted / kl.sum() < 1.6


@pytest.mark.parametrize("scheme", ["int3-g32", "int4-g64", "q4_k", "iq4_xs", "q5_1", "q6_k"])
def test_rounding_by_costs_beats_plain_rounding(scheme):
    weight, costs = torch.randn(64, 256), torch.randn(256).mul(2).exp()
    searched, plain = (
        ((rtn.quantize(weight, Scheme.parse(scheme), c).dequantize() - weight) ** 2 @ costs).sum()
        for c in (costs, None)
    )
    assert searched < 0.9 * plain


@pytest.mark.parametrize(("outlier", "is_wide"), [(1, False), (3000, True)])
def test_a_layer_whose_inputs_lose_much_in_8_bits_keeps_8_bit_weights(outlier, is_wide):
    """The outliers meet weights of zero, so only their rounding can do harm."""
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(3)))
    x = torch.randn(1024, 256)
    x[:, ::32] *= outlier
    model[0].weight.data[:, ::32] = 0
    qbackends.apply(model, size="6.2 bits", calibration=[x])
    assert (model[0].scheme.bits == 8) == is_wide


def test_small_steps_do_not_crowd_out_a_large_one_that_gains_more():
    head, layer = [Option(0, 9.0), Option(10, 0.0)], [Option(0, 1.0), Option(1, 0.0)]
    assert allocate([layer, head, layer, layer], room=11) == [1, 1, 0, 0]
