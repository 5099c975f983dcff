"""The real kernels, in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import qbackends
from qbackends import registry, samples, tolerance
from qbackends.nn import descriptors
from qbackends_triton import tiles
from qbackends_triton.layout import FINE, Layout
from qbackends_triton.product import prepared

pytestmark = pytest.mark.usefixtures("interpreter")
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
GROUPS = st.sampled_from([16, 32, 48, 64, 96, 128, 256, None, 1, 24])
SCHEMES = st.builds(qbackends.Scheme, st.sampled_from([4, 8, 3, 2, 5, 6]), GROUPS, st.booleans())
SCHEMES |= st.builds(qbackends.Scheme, st.just(4), GROUPS, codebook=st.sampled_from(["nf4", "fp4"]))
FEATURED = [
    *("q4_k", "q6_k", "fp8", "nvfp4", "mxfp4", "iq4_xs", "q5_1", "q2_k", "q3_k", "q5_k"),
    *("e4m3-g128", "int8-row-offset", "int3-g24-offset", "int4-g8-offset-int8"),
]
SCHEMES |= st.sampled_from(FEATURED)


def build(scheme, k, n, dtype=torch.float16, backend="triton", fine=False):
    spec = qbackends.LayerSpec(qbackends.Scheme.parse(scheme), k, n, torch.device("cpu"), dtype)
    weight = samples.random_weight(spec)
    if fine:
        weight = replace(weight, scales=weight.scales.float() * 1.0123)
    cls = registry.find(backend)
    assert cls.decline(spec) is None
    return cls(weight, spec), weight


def product(kernel):
    return prepared(kernel.key, kernel.spec.dtype)


def verify_gradient(kernel, weight, m, dtype):
    grad, values = torch.randn(m, weight.out_features).to(dtype), weight.dequantize().double()
    bound = max(torch.finfo(dtype).eps, 2**-20) * (grad.double().abs() @ values.abs()) + 2**-24
    found = kernel.input_gradient(grad)
    assert found.dtype == dtype
    assert tolerance.mismatch(found, grad.double() @ values, bound) is None


def verify(kernel, weight, *counts, dtype=None):
    for m in counts:
        x = torch.randn(m, weight.in_features).to(dtype or kernel.spec.dtype)
        y = kernel.matmul(x)
        assert y.dtype == x.dtype
        assert tolerance.mismatch(y, *tolerance.expected(x, weight)) is None, f"{m} rows"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "scheme", ["int4-g128", "int8", "int2-g32-sym", "int3-g64", "nf4", *FEATURED[:4], "q5_1"]
)
def test_every_regime(scheme, dtype):
    kernel, weight = build(scheme, 272, 37, dtype, fine=scheme == "int8")
    launches = [launch for _, launch in product(kernel).fused]
    last = {launch.variant.kernel: m for m, launch in enumerate(launches, 1)}
    wanted = {"skinny", "mma"} if dtype != torch.float32 else {"gemv", "mma"}
    if weight.scheme.codebook and dtype == torch.float32:
        wanted = {"gemv"}
    if len(launches) <= 16:
        wanted -= {"mma"}
    assert set(last) == wanted
    verify(kernel, weight, 1, *last.values(), len(launches) + 1)


@pytest.mark.parametrize(("card", "rows"), [("sm_70", 2), ("sm_75", 5), ("sm_90", 65)])
def test_the_tiles_of_real_cards(card, rows):
    verify(
        *build("int4-g128", 130, 35 if rows < 9 else 131, backend=f"triton:card={card}"), 1, rows
    )


def test_split_k_is_right_and_repeats():
    k, rows = 900, 17
    kernel, weight = build("int8-g64", k, 9)
    assert product(kernel).fused[rows - 1][1].splits > 1
    verify(kernel, weight, rows)
    x = torch.randn(rows, k).half()
    assert torch.equal(kernel.matmul(x), kernel.matmul(x))


def test_scratch_is_bounded():
    kernel, weight = build("int4-g64", 128, 100, backend="triton:scratch_mib=0.01")
    assert product(kernel).block * 128 * 2 <= 0.01 * 2**20
    verify(kernel, weight, 130)


def test_the_gradient_is_cut_into_blocks_too():
    kernel, weight = build("int4-g64", 600, 20, backend="triton:scratch_mib=0.01")
    assert product(kernel).block_chunks == 2
    verify_gradient(kernel, weight, 3, torch.float16)


def test_a_program_from_before_the_key_still_runs():
    kernel, weight = build("int4-g64", 128, 8)
    del vars(kernel)["key"]
    verify(
        descriptors.restore(descriptors.descriptor_of(kernel), descriptors.tensors_of(kernel)),
        weight,
        1,
    )


@settings(max_examples=20, suppress_health_check=list(HealthCheck))
@given(
    scheme=SCHEMES,
    k=st.integers(1, 300),
    n=st.integers(1, 70),
    m=st.sampled_from([1, 2, 9, 17, 33, 130]),
    dtypes=st.tuples(st.sampled_from(DTYPES), st.sampled_from(DTYPES)),
    fine=st.booleans(),
)
def test_any_layer(scheme, k, n, m, dtypes, fine):
    kernel, weight = build(scheme, k, n, dtypes[0], fine=fine)
    verify(kernel, weight, m, dtype=dtypes[1])
    verify_gradient(kernel, weight, m, dtypes[1])


@pytest.mark.parametrize(
    ("scheme", "dtype", "rows", "k"),
    [
        ("int8-g32", torch.float32, 1, 2600),
        ("int8-g32", torch.float16, 3, 520),
        ("int3-g48", torch.float16, 17, 900),
        ("nf4", torch.float16, 130, 200),
        ("q5_k", torch.float16, 17, 520),
        ("q6_k", torch.float16, 2, 260),
        ("int4-g24", torch.float16, 1, 72),  # its padding would lie in a fourth group
    ],
    ids=str,
)
def test_every_access_lies_inside_a_tensor(monkeypatch, scheme, dtype, rows, k):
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
    kernel, weight = build(scheme, k, 7, dtype, fine=True)
    verify(kernel, weight, rows)
    verify_gradient(kernel, weight, rows, dtype)
    assert torch.equal(kernel.rows(torch.tensor([6, 0])), weight.dequantize()[[6, 0]])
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
    variant = tiles.dequantizer(tiles.INTERPRETER, Layout(8, 0, FINE), torch.float32, 8)
    block = torch.empty(8, 128)
    sizes = (n, 128, 0x4B000000, n - 8, 0, 8, 128)
    launcher.load(variant, None)(2, 1, (codes, grids, fine, None, block), sizes)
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
@given(scheme=SCHEMES, k=st.integers(1, 600), n=st.integers(1, 9), fine=st.booleans())
def test_unpack_and_rows_are_exact(scheme, k, n, fine):
    kernel, weight = build(scheme, k, n, fine=fine)
    torch.testing.assert_close(kernel.unpack().tensors(), weight.tensors(), rtol=0, atol=0)
    index = torch.randint(n, (5,))
    assert torch.equal(kernel.rows(index), weight.dequantize()[index])
