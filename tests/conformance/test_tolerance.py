"""The bound admits the roundings that it names, and little else."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qbackends import LayerSpec, Scheme, samples, tolerance

SCHEMES = st.sampled_from(["int8", "int4-g64", "int3-g32-sym", "int2-g32", "nf4", "fp4"])
DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])


def layer(scheme, inputs, dtype=torch.float32):
    spec = LayerSpec(Scheme.parse(scheme), inputs, 64, torch.device("cpu"), dtype)
    return spec, samples.random_weight(spec)


@given(SCHEMES, st.integers(1, 5000), DTYPES)
def test_a_weight_rounded_to_the_dtype_and_summed_in_order_passes(scheme, inputs, dtype):
    _, weight = layer(scheme, inputs, dtype)
    x = torch.randn(2, inputs).to(dtype)
    terms = x.float().unsqueeze(1) * weight.dequantize().to(dtype).float()
    y = torch.from_numpy(terms.numpy().cumsum(2)[..., -1]).to(dtype)
    assert tolerance.mismatch(y, *tolerance.expected(x, weight)) is None


@pytest.mark.parametrize("inputs", [512, 4096])
def test_taking_the_zero_point_off_a_sum_in_order_passes(inputs):
    _, weight = layer("int8", inputs)
    x = torch.randn(20, inputs).abs()
    sums = torch.from_numpy((x.unsqueeze(1) * weight.codes()).numpy().cumsum(2)[..., -1])
    y = (sums - 128 * x.sum(1, keepdim=True)) * weight.scales.T
    assert tolerance.mismatch(y, *tolerance.expected(x, weight)) is None


@pytest.mark.parametrize("inputs", [1, 100, 4096, 28672])
@pytest.mark.parametrize("scheme", ["int8", "int4-g64", "nf4"])
def test_a_float32_result_a_tenth_of_a_percent_off_fails(scheme, inputs):
    spec, weight = layer(scheme, inputs)
    x = samples.exact_input(spec, 1)
    assert tolerance.mismatch(x @ weight.dequantize().T * 1.001, *tolerance.expected(x, weight))


@given(st.integers(1, 600), st.sampled_from([4, 16, 32, 64, 1000]), DTYPES)
def test_eight_bits_hold_the_exact_input_in_any_blocks(inputs, block, dtype):
    for part in samples.exact_input(layer("int8", inputs, dtype)[0], 3).float().split(block, 1):
        step = part.abs().amax(1, keepdim=True) / 127
        assert torch.equal((part / step).round() * step, part)


def test_declaring_fewer_bits_does_not_widen_the_bound():
    x, (_, weight) = torch.randn(2, 64), layer("int8", 64)
    assert torch.equal(tolerance.expected(x, weight, 2)[1], tolerance.expected(x, weight, 8)[1])


def test_nan_is_a_mismatch():
    exact, bound = tolerance.expected(torch.randn(2, 64), layer("int8", 64)[1])
    result = exact.clone()
    result[1, 3] = torch.nan
    assert "1 of 128 values are wrong: at [1, 3]" in tolerance.mismatch(result, exact, bound)
