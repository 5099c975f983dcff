from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qbackends
from helpers import run_python
from qbackends import registry, samples, tolerance
from qbackends_aten import AtenLinear

pytestmark = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"),
    reason="torch's int4 kernel is vectorized only for AVX2 and AVX-512",
)


def spec_of(scheme, k, n, dtype=torch.bfloat16, device="cpu"):
    return qbackends.LayerSpec(qbackends.Scheme.parse(scheme), k, n, torch.device(device), dtype)


def build(scheme, k, n):
    spec = spec_of(scheme, k, n)
    assert AtenLinear.decline(spec) is None
    weight = samples.random_weight(spec)
    weight = replace(weight, scales=weight.scales.float() * 1.0123)
    return AtenLinear(weight, spec), weight


SCHEMES = st.sampled_from(
    ["int8", "int4-g32", "int4-g96", "int4-g128-sym", "int4-g512", "int4-row"]
)


@given(SCHEMES, st.integers(1, 20), st.integers(1, 140), st.integers(1, 80), st.booleans())
def test_products_and_inverses(scheme, blocks, n, m, positive):
    kernel, weight = build(scheme, 32 * blocks, n)
    x = torch.randn(m, 32 * blocks).bfloat16()
    x = x.abs() if positive else x
    y = kernel.matmul(x)
    assert y.dtype == x.dtype
    assert y.is_contiguous()
    assert tolerance.mismatch(y, *tolerance.expected(x, weight)) is None
    torch.testing.assert_close(kernel.unpack().tensors(), weight.tensors(), rtol=0, atol=0)
    index = torch.randint(n, (7,))
    assert torch.equal(kernel.rows(index), weight.dequantize()[index])


def test_the_rounding_of_scales_does_not_add_up_over_inputs_of_one_sign():
    kernel, weight = build("int4-g256", 2048, 600)
    x = torch.rand(4, 2048).bfloat16()
    exact, bound = tolerance.expected(x, weight)
    assert tolerance.mismatch(kernel.matmul(x), exact, bound) is None
    kernel.residuals.zero_()
    assert tolerance.mismatch(kernel.matmul(x), exact, bound) is not None


@pytest.mark.parametrize("scheme", ["int8", "int4-g64"])
def test_several_blocks_and_an_unaligned_input(scheme):
    kernel, weight = build(scheme, 8192, 200)
    for m in (2, 70):
        x = torch.randn(m * 8192 + 1).bfloat16()[1:].view(m, 8192)
        assert tolerance.mismatch(kernel.matmul(x), *tolerance.expected(x, weight)) is None
    assert torch.equal(kernel.unpack().packed, weight.packed)


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (spec_of("int8", 33, 16), "wrong or crashes"),
        (spec_of("int8", 100, 16), "wrong or crashes"),
        (spec_of("int4-g32", 100, 16), "multiples of 32"),
        (spec_of("int4-g16", 128, 16), "multiples of 32"),
        (spec_of("int8", 1 << 16, 1 << 15), "32 bits"),
        (spec_of("int8", 128, 16, torch.float32), "only in bfloat16"),
        (spec_of("int4", 128, 16, torch.float16), "only in bfloat16"),
        (spec_of("nf4", 128, 16), "no kernel"),
        (spec_of("int8-g32", 128, 16), "no kernel"),
        (spec_of("int4", 128, 16, device="meta"), "has no _weight_int4pack_mm"),
    ],
    ids=str,
)
def test_refusals(spec, reason):
    assert reason in AtenLinear.decline(spec)


def test_it_ranks_between_the_c_kernels_and_the_reference():
    assert registry.find("cpu").priority > AtenLinear.priority > registry.find("reference").priority


def test_codes_packed_for_another_cpu_are_refused():
    kernel, _ = build("int4-g32", 32, 16)
    kernel.isa = "another"
    with pytest.raises(qbackends.BackendError, match="Export the model again"):
        kernel.matmul(torch.ones(1, 32).bfloat16())


def test_the_inverse_follows_another_of_torchs_layouts():
    code = (
        "import torch; from qbackends_aten import nibbles;"
        "codes = torch.randint(16, (100, 96), dtype=torch.uint8);"
        "assert torch.equal(nibbles.unpack(nibbles.pack(codes), 96, slice(0, 100)), codes)"
    )
    done = run_python("-c", code, ATEN_CPU_CAPABILITY="default")
    assert done.returncode == 0, done.stderr
