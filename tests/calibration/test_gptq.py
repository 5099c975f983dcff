import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import statistics_of
from qbackends import Scheme
from qbackends.methods import hessian, rtn
from qbackends_methods import gptq

SCHEMES = [
    "int2-g32",
    "int3-g64",
    "int4-g32",
    "int4-g32-sym",
    "int4-row",
    "int8",
    "int8-g32",
    "nf4",
]


def inputs(tokens, width, seed):
    """Correlated inputs, of a distribution that does not depend on the seed."""
    mixing = torch.randn(width, width, generator=torch.Generator().manual_seed(0))
    sources = torch.randn(tokens, width, generator=torch.Generator().manual_seed(seed))
    return sources * torch.logspace(0, -1.5, width) @ mixing


def solve(weight, scheme, x, cross=None):
    return gptq.quantize(weight, Scheme.parse(scheme), statistics_of(x, cross=cross))


def error(weight, quantized, x):
    return float((x @ (weight - quantized.dequantize()).T).square().sum())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_halves_the_error_of_rounding_on_fresh_inputs(scheme):
    weight, fresh = torch.randn(40, 100), inputs(500, 100, seed=2)
    solved = solve(weight, scheme, inputs(4000, 100, seed=1))
    rounded = rtn.quantize(weight, Scheme.parse(scheme))
    assert error(weight, solved, fresh) < 0.5 * error(weight, rounded, fresh)
    assert solved.perm is None


@pytest.mark.parametrize("scheme", ["int2-g32", "int3-g64", "int4-g32-sym", "int8-g32"])
def test_scales_fit_a_gptq_file(scheme):
    solved = solve(0.05 * torch.randn(40, 128), scheme, inputs(500, 128, seed=1))
    assert solved.scales.dtype == torch.float16


def test_int8_and_code_books_keep_the_grids_of_bitsandbytes():
    weight, x = torch.randn(8, 64), inputs(500, 64, seed=1)
    assert torch.equal(solve(weight, "int8", x).scales[:, 0], weight.abs().amax(1) / 127)
    assert torch.equal(solve(weight, "nf4", x).scales[:, 0], weight.abs().amax(1))


def test_refinement_lowers_the_loss(monkeypatch):
    weight, x = torch.randn(40, 128), inputs(4000, 128, seed=1)
    refined = error(weight, solve(weight, "int3-g32", x), x)
    monkeypatch.setattr(gptq, "_REFINEMENTS", 0)
    assert refined < error(weight, solve(weight, "int3-g32", x), x)


def test_a_layer_solved_in_chunks_is_as_good(monkeypatch):
    weight, x = torch.randn(40, 64), inputs(500, 64, seed=1)
    whole = error(weight, solve(weight, "int4-g32", x), x)
    monkeypatch.setattr(gptq, "_CHUNK_ELEMENTS", 64 * 7)
    assert error(weight, solve(weight, "int4-g32", x), x) == pytest.approx(whole, rel=0.02)


def test_an_input_that_is_idle_in_the_data_is_not_loaded_with_errors():
    """With about as many tokens as inputs, a weakly damped solve is worse than rounding."""
    weight, rates = torch.randn(64, 256), torch.rand(256) ** 3
    seen, fresh = (
        torch.randn(count, 256) * (torch.rand(count, 256) < rates) for count in (256, 4000)
    )
    rounded = rtn.quantize(weight, Scheme.parse("int4-g32"))
    assert error(weight, solve(weight, "int4-g32", seen), fresh) < error(weight, rounded, fresh)


@pytest.mark.parametrize(("scheme", "most"), [("q4_k", 0.85), ("q5_1", 0.85), ("iq4_xs", 0.97)])
def test_searched_grids_beat_those_that_span_their_groups(scheme, most):
    weight, scheme = torch.randn(32, 512), Scheme.parse(scheme)
    searched, plain = rtn.quantize(weight, scheme, torch.ones(512)), rtn.quantize(weight, scheme)
    assert error(weight, searched, torch.eye(512)) < most * error(weight, plain, torch.eye(512))


def test_a_dead_input_keeps_its_weight():
    weight, x = torch.randn(16, 64), inputs(500, 64, seed=1)
    x[:, 5] = 0
    solved = solve(weight, "int8", x)
    assert ((solved.dequantize() - weight)[:, 5].abs() <= 0.501 * solved.scales[:, 0]).all()


def test_drift_is_made_up_and_noise_is_not():
    x = inputs(20000, 64, seed=1)
    factored, change = statistics_of(x).hessian(), torch.randn(200, 64)

    def added(lack):
        halves = torch.stack([lack[:10000].T @ x[:10000], lack[10000:].T @ x[10000:]])
        return x @ hessian.regress(factored, halves).T

    signal, noise = x @ change.T, torch.randn(20000, 200)
    assert (added(signal) - signal).norm() < 0.1 * signal.norm()
    assert added(noise).norm() < 0.2 * (x @ torch.linalg.lstsq(x, noise).solution).norm()


@given(
    scheme=st.sampled_from(SCHEMES),
    rows=st.integers(2, 5),
    width=st.integers(1, 70),
    tokens=st.integers(1, 80),
    rank=st.integers(0, 3),
    size=st.sampled_from([1e-12, 1.0, 1e12]),
)
def test_singular_hessians_give_sound_weights(scheme, rows, width, tokens, rank, size):
    torch.manual_seed(width)
    x = size * torch.randn(tokens, rank) @ torch.randn(rank, width)
    weight = torch.randn(rows, width)
    weight[0] = 0
    lack = torch.randn(rows, width) @ (x.T @ x) / 100
    solved = solve(weight, scheme, x, torch.stack([lack, lack]))
    solved.check_values()
    assert not solved.dequantize()[0].any()
    assert (solved.dequantize() - weight).norm() < 1.5 * weight.norm()


@pytest.mark.parametrize("size", [2.0**-70, 1.0, 2.0**70])
def test_weights_that_lie_on_a_grid_are_kept(size):
    weight = size * (torch.arange(64.0) % 16 - 5).expand(3, 64)
    assert torch.equal(rtn.quantize(weight, Scheme.parse("int4-g32")).dequantize(), weight)
