"""The kernels against the dequantized weight, and against each other."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qbackends
from qbackends import registry, samples, tolerance
from qbackends_cpu import CpuLinear
from qbackends_cpu.extension import ISAS

SCHEMES = ["int2-g32", "int3-g64", "int4-g128", "int4-g32-sym", "int8", "int8-g64", "nf4", "fp4"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def build(scheme, inputs, outputs, dtype=torch.float32, isa="auto"):
    scheme = qbackends.Scheme.parse(scheme, inputs)
    spec = qbackends.LayerSpec(scheme, inputs, outputs, torch.device("cpu"), dtype)
    weight = samples.random_weight(spec)
    return registry.find(f"cpu:isa={isa}")(weight, spec), weight


@st.composite
def cases(draw):
    kind = draw(st.sampled_from(["int2", "int3", "int4", "int8", "nf4", "fp4"]))
    group = draw(st.sampled_from(["row", "g7", "g16", "g32", "g48", "g64", "g128", "g160"]))
    symmetry = draw(st.sampled_from(["-sym", "-asym"])) if kind.startswith("int") else ""
    sizes = draw(st.integers(1, 700)), draw(st.integers(1, 150))
    return f"{kind}-{group}{symmetry}", *sizes, draw(st.sampled_from(DTYPES))


@settings(max_examples=120)
@given(cases(), st.sampled_from([1, 2, 3, 4, 5, 9, 31, 129]))
def test_every_instruction_set_is_right_and_agrees_with_the_portable_twin(case, rows):
    twin, weight = build(*case, isa="portable")
    x = torch.randn(rows, case[1]).to(case[3])
    exact, bound = tolerance.expected(x, weight, CpuLinear.activation_bits)
    expected = twin.matmul(x)
    for isa in ISAS:
        y = build(*case, isa=isa)[0].matmul(x)
        assert y.dtype == x.dtype
        assert tolerance.mismatch(y, exact, bound) is None
        # Both round the inputs alike, so only float rounding may part them.
        assert tolerance.mismatch(y, expected.double(), tolerance.expected(x, weight)[1]) is None


@given(cases())
def test_packing_loses_nothing(case):
    kernel, weight = build(*case)
    unpacked = kernel.unpack().tensors()
    assert all(torch.equal(unpacked[name], value) for name, value in weight.tensors().items())
    index = torch.randint(case[2], (5,))
    assert torch.equal(kernel.rows(index), weight.dequantize()[index])


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_row_has_the_same_bits_in_any_batch(scheme, isa):
    kernel, _ = build(scheme, 416, 150, isa=isa)
    x = torch.randn(140, 416)
    whole = kernel.matmul(x)
    for rows in (1, 2, 3, 4, 7, 16):
        assert torch.equal(kernel.matmul(x[-rows:]), whole[-rows:])


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("rows", [1, 2, 9])
def test_the_largest_codes_and_inputs_do_not_overflow(isa, bits, rows):
    kernel, weight = build(f"int{bits}-row-asym", 4096, 2, isa=isa)
    top = (1 << bits) - 1
    codes = torch.tensor([[top], [0]], dtype=torch.uint8).repeat(1, 4096)
    weight = qbackends.QuantWeight.from_codes(
        weight.scheme, codes, torch.ones(2, 1), top - codes[:, :1]
    )
    y = type(kernel)(weight, kernel.spec).matmul(-torch.ones(rows, 4096))
    torch.testing.assert_close(y, torch.tensor([-1.0, 1.0]).repeat(rows, 1) * top * 4096)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("scheme", ["int4", "int8", "nf4"])
def test_rows_of_any_size_or_none_leave_their_neighbours_alone(scheme, isa):
    kernel, weight = build(scheme, 192, 20, isa=isa)
    x = torch.randn(6, 192) * torch.tensor([1, 1e30, 1e-30, 0, 1, 1])[:, None]
    x[4, 7], x[5, 191] = torch.nan, torch.inf
    y = kernel.matmul(x)
    assert tolerance.mismatch(y[:4], *tolerance.expected(x[:4], weight, 8)) is None
    assert not y[3].any()
    assert not y[4:].isfinite().any()


def test_int4_holds_one_copy_of_at_most_4_6_bits_a_weight():
    layer = qbackends.Linear.from_float(torch.nn.Linear(1024, 256, False), "int4", backend="cpu")
    layer(torch.randn(40, 1024))
    loose = [v for m in layer.modules() for v in vars(m).values() if isinstance(v, torch.Tensor)]
    held = [*layer.parameters(), *layer.buffers(), *loose]
    assert 4 < sum(t.untyped_storage().nbytes() for t in held) * 8 / (1024 * 256) <= 4.6


def test_a_weight_on_huge_pages_has_its_exact_size_and_can_be_shared_and_traced():
    layer = qbackends.Linear(build("int8", 2048, 1100)[1], backend="cpu")
    x, packed = torch.randn(1, 2048), layer.kernel.packed
    y = layer(x)
    assert tolerance.mismatch(y, *tolerance.expected(x, layer.unpack(), 8)) is None
    assert packed.untyped_storage().nbytes() == packed.nbytes > 2 << 20
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), y)
    assert torch.equal(layer.share_memory()(x), y)
    assert packed.is_shared()


@pytest.mark.parametrize(
    "x",
    [
        torch.zeros(2, 63),
        torch.zeros(()),
        torch.zeros(2, 64, dtype=torch.float64),
        torch.zeros(2, 64, dtype=torch.int32),
        torch.zeros(2, 64, device="meta"),
    ],
)
def test_a_bad_input_never_reaches_c(x):
    with pytest.raises(qbackends.InputError, match="needs"):
        build("int4", 64, 16)[0].matmul(x)


def test_views_are_read_as_their_values():
    kernel, _ = build("int4", 64, 16)
    for x in (
        torch.randn(64, 3).T,
        torch.randn(1, 64).expand(3, 64),
        torch.randn(3, 64)._neg_view(),
    ):
        assert torch.equal(kernel.matmul(x), kernel.matmul(torch.tensor(x.tolist())))


@pytest.mark.parametrize("index", [-1, 20])
def test_a_row_outside_the_weight_is_refused(index):
    with pytest.raises(qbackends.InputError, match=r"0\.\.19"):
        build("int4", 64, 20)[0].rows(torch.tensor([index]))


def test_a_buffer_of_the_wrong_size_is_refused():
    kernel, _ = build("int4", 64, 32)
    kernel.packed = kernel.packed[:1].clone()
    with pytest.raises(ValueError, match="does not match"):
        kernel.matmul(torch.zeros(1, 64))


def test_an_instruction_set_that_this_machine_lacks_is_declined():
    absent = "neon" if "neon" not in ISAS else "avx2"
    with pytest.raises(qbackends.BackendError, match=f"cannot run isa={absent}"):
        qbackends.Linear.from_float(torch.nn.Linear(32, 16), backend=f"cpu:isa={absent}")
