"""The real kernels, in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import qbackends
from qbackends import registry, samples, tolerance
from qbackends_triton import tiles
from qbackends_triton.layout import Layout

pytestmark = pytest.mark.usefixtures("interpreter")
DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def build(scheme, k, n, dtype=torch.float16, backend="triton", fine=False):
    spec = qbackends.LayerSpec(qbackends.Scheme.parse(scheme), k, n, torch.device("cpu"), dtype)
    weight = samples.random_weight(spec)
    if fine:
        weight = replace(weight, scales=weight.scales.float() * 1.0123)
    cls = registry.find(backend)
    assert cls.decline(spec) is None
    return cls(weight, spec), weight


def verify(kernel, weight, *counts):
    for m in counts:
        x = torch.randn(m, weight.in_features).to(kernel.spec.dtype)
        y = kernel.matmul(x)
        assert y.dtype == x.dtype
        assert tolerance.mismatch(y, *tolerance.expected(x, weight)) is None, f"{m} rows"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scheme", ["int4-g128", "int8", "int2-g32-sym"])
def test_three_regimes(scheme, dtype):
    kernel, weight = build(scheme, 272, 37, dtype, fine=scheme == "int8")
    assert [launch.variant.kernel for _, launch in kernel._product().fused[:2]] == ["gemv", "mma"]
    assert len(kernel._product().fused) < 129
    verify(kernel, weight, 1, 3, 129)


@pytest.mark.parametrize(("card", "rows"), [("sm_70", 2), ("sm_75", 5), ("sm_90", 65)])
def test_the_tiles_of_real_cards(card, rows):
    verify(
        *build("int4-g128", 130, 35 if rows < 9 else 131, backend=f"triton:card={card}"), 1, rows
    )


@pytest.mark.parametrize(("k", "rows"), [(2600, 1), (900, 2)])
def test_split_k_is_right_and_repeats(k, rows):
    kernel, weight = build("int8-g64", k, 9)
    assert kernel._product().fused[rows - 1][1].splits > 1
    verify(kernel, weight, rows)
    x = torch.randn(rows, k).half()
    assert torch.equal(kernel.matmul(x), kernel.matmul(x))


def test_scratch_is_bounded():
    kernel, weight = build("int4-g64", 128, 100, backend="triton:scratch_mib=0.01")
    assert kernel._product().block * 128 * 2 <= 0.01 * 2**20
    verify(kernel, weight, 130)


@settings(max_examples=12, suppress_health_check=list(HealthCheck))
@given(
    bits=st.sampled_from([4, 8, 2]),
    group=st.sampled_from([16, 32, 48, 64, 96, 128, 256, None]),
    symmetric=st.booleans(),
    k=st.integers(1, 300),
    n=st.integers(1, 70),
    m=st.sampled_from([1, 2, 17, 33, 130]),
    dtype=st.sampled_from(DTYPES),
    fine=st.booleans(),
)
def test_any_layer(bits, group, symmetric, k, n, m, dtype, fine):
    verify(*build(qbackends.Scheme(bits, group, symmetric), k, n, dtype, fine=fine), m)


@pytest.mark.parametrize(("rows", "k"), [(1, 2600), (3, 520), (130, 200)])
def test_every_access_lies_inside_a_tensor(monkeypatch, rows, k):
    from triton.runtime import interpreter

    spans, accesses = [], []
    convert = interpreter._implicit_cvt

    def note(argument):
        if isinstance(argument, torch.Tensor):
            spans.append((argument.data_ptr(), argument.data_ptr() + argument.nbytes))
        return convert(argument)

    def watch(name, mask_position):
        real = getattr(interpreter.InterpreterBuilder, name)

        def access(self, pointers, *rest, **options):
            addresses = pointers.data[rest[mask_position].data]
            inside = sum((low <= addresses) & (addresses < high) for low, high in spans)
            accesses.append(bool((inside > 0).all()))
            return real(self, pointers, *rest, **options)

        monkeypatch.setattr(interpreter.InterpreterBuilder, name, access)

    monkeypatch.setattr(interpreter, "_implicit_cvt", note)
    watch("create_masked_load", 0)
    watch("create_masked_store", 1)
    verify(*build("int8-g32", k, 7, fine=True), rows)
    assert len(accesses) > 4
    assert all(accesses)


def test_offsets_beyond_32_bits():
    """The last rows of a weight with 2**32 elements, whose other pages are never touched."""
    from qbackends_triton import launcher

    small, weight = build("int8", 128, 8, fine=True)
    n = 1 << 26
    try:
        codes = torch.empty(2, n, 32, dtype=torch.int16)
    except RuntimeError:
        pytest.skip("this machine does not lend 8 GiB of address space")
    grids, fine = torch.empty(1, n, dtype=torch.int32), torch.empty(1, n, dtype=torch.uint8)
    codes[:, -8:], grids[:, -8:], fine[:, -8:] = small.codes, small.grids, small.fine
    variant = tiles.dequantizer(tiles.INTERPRETER, Layout(8, 0, fine=True), torch.float32, 8)
    block = torch.empty(8, 128)
    launcher.load(variant, None)(2, 1, codes, grids, fine, n, 128, 0x4B000000, block, n - 8, 8)
    assert torch.equal(block, weight.dequantize())


def test_act_order_through_a_whole_layer():
    _, weight = build("int4-g32", 128, 16)
    scales = weight.scales.float() * 10.0 ** torch.arange(4)
    weight = replace(weight, scales=scales, perm=torch.randperm(128))
    layer = qbackends.Linear(weight, backend="triton")
    assert layer.backend == "triton"
    assert torch.equal(layer(torch.eye(128)).T, weight.dequantize())


def test_automatic_choice_never_interprets():
    assert qbackends.Linear.from_float(torch.nn.Linear(64, 8), "int4").backend != "triton"


def test_no_kernel_is_loaded_after_construction():
    from qbackends_triton import launcher

    kernel, weight = build("int8", 48, 5)
    before = launcher.load.cache_info()
    verify(kernel, weight, 1, 2, 17, 33, 128, 129, 1000)
    assert launcher.load.cache_info() == before


@settings(suppress_health_check=list(HealthCheck))
@given(
    bits=st.sampled_from([4, 8, 2]),
    group=st.sampled_from([16, 32, 96, 128, None]),
    symmetric=st.booleans(),
    k=st.integers(1, 600),
    n=st.integers(1, 9),
    fine=st.booleans(),
)
def test_unpack_and_rows_are_exact(bits, group, symmetric, k, n, fine):
    kernel, weight = build(qbackends.Scheme(bits, group, symmetric), k, n, fine=fine)
    torch.testing.assert_close(kernel.unpack().tensors(), weight.tensors(), rtol=0, atol=0)
    index = torch.randint(n, (5,))
    assert torch.equal(kernel.rows(index), weight.dequantize()[index])
