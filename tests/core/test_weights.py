import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qbackends
from qbackends import QuantWeight, Scheme, bitpack

bits = st.sampled_from([2, 3, 4, 8])
sizes = st.none() | st.integers(1, 200)
schemes = st.builds(Scheme, bits, sizes, st.booleans())
codebooks = st.builds(Scheme, st.just(4), sizes, st.just(True), st.sampled_from(["nf4", "fp4"]))


def rounded(values, scheme):
    layer = torch.nn.Linear(values.shape[1], values.shape[0], bias=False)
    layer.weight.data = values
    return qbackends.Linear.from_float(layer, scheme, backend="reference")


@pytest.mark.parametrize(
    ("text", "inputs", "expected"),
    [
        ("int8", 576, Scheme(8, None, True)),
        ("int4", 4096, Scheme(4, 128, False)),
        ("int4", 576, Scheme(4, 64, False)),
        ("int4", 96, Scheme(4, 32, False)),
        ("int4", 100, Scheme(4, 128, False)),
        ("int4-g32-sym", 576, Scheme(4, 32, True)),
        (" INT3-G64 ", 100, Scheme(3, 64, False)),
        ("int2-row", 100, Scheme(2, None, False)),
        ("nf4", 576, Scheme(4, 64, True, "nf4")),
    ],
)
def test_scheme_names(text, inputs, expected):
    assert Scheme.parse(text, inputs) == expected


@given(schemes | codebooks)
def test_a_scheme_reads_its_own_name(scheme):
    assert Scheme.parse(str(scheme), 96) == scheme


@pytest.mark.parametrize("text", ["int7", "int4-g0", "int4-g", "fp16", "", "nf4-asym", 4])
def test_an_unknown_scheme_is_named(text):
    with pytest.raises(ValueError, match=f"Unknown scheme {text!r}") as caught:
        Scheme.parse(text)
    assert isinstance(caught.value, qbackends.Error)


@given(bits, st.integers(0, 3), st.integers(1, 100))
def test_codes_pack_as_a_little_endian_bit_stream(bits, rows, count):
    codes = torch.randint(0, 1 << bits, (rows, count), dtype=torch.uint8)
    packed = bitpack.pack(codes, bits)
    for row, words in zip(codes.tolist(), packed, strict=True):
        stream = int.from_bytes(words.numpy().tobytes(), "little")
        assert stream == sum(code << bits * i for i, code in enumerate(row))
    assert torch.equal(bitpack.unpack(packed.T.contiguous().T, bits, count), codes)


def test_dequantize_by_hand():
    codes = torch.tensor([[0, 15, 3]])
    zeros = torch.tensor([[1, 5]], dtype=torch.uint8)
    weight = QuantWeight.from_codes(
        Scheme(4, 2, False), codes, torch.tensor([[0.5, 10]]), zeros, torch.tensor([2, 0, 1])
    )
    assert weight.dequantize().tolist() == [[7, -20, -0.5]]


@given(schemes, st.integers(1, 5), st.integers(1, 300), st.sampled_from([1e-9, 0.02, 1e7]))
def test_rounding_is_as_close_as_a_grid_that_spans_the_group(scheme, rows, width, scale):
    values = torch.randn(rows, width) * scale
    errors = rounded(values, scheme).dequantize() - values
    size = scheme.group_width(width)
    for group, error in zip(values.split(size, 1), errors.split(size, 1), strict=True):
        step = 2.04 * group.abs().amax(1) / (2**scheme.bits - 1 - (scheme.bits == 8))
        assert (error.square().mean(1).sqrt() <= step / 2).all()


@pytest.mark.parametrize("scheme", ["int8", "int4-g32", "int4-g32-sym", "int2-g32", "nf4-g32"])
def test_zero_rows_and_groups_are_exact_and_spare_their_neighbours(scheme):
    values = torch.randn(4, 96)
    plain = rounded(values.clone(), scheme).dequantize()
    values[1], values[2, 32:64], values[3, :32] = 0, 0, values[3, :32].abs()
    layer = rounded(values, scheme)
    copy = rounded(torch.ones(4, 96), scheme)
    copy.load_state_dict(layer.state_dict())
    result = copy.dequantize()
    assert not result[1].any()
    assert not result[2, 32:64].any()
    assert torch.equal(result[0], plain[0])
    assert (result[3, :32] >= 0).all()
    assert torch.equal(result, layer.dequantize())


def test_tensors_that_do_not_fit_are_refused():
    packed = torch.zeros(2, 8, dtype=torch.int32)
    with pytest.raises(qbackends.WeightError, match=r"'scales' is .*\[2, 3\].*\[2, 2\]"):
        QuantWeight(Scheme(4, 32), 64, packed, torch.ones(2, 3))
    with pytest.raises(qbackends.WeightError, match="needs zero points"):
        QuantWeight(Scheme(4, 32, False), 64, packed, torch.ones(2, 2))
    with pytest.raises(qbackends.WeightError, match=r"0\.\.15"):
        QuantWeight.from_codes(Scheme(4), torch.tensor([[16]]), torch.ones(1, 1))
