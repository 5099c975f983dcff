"""Our plugin against bitsandbytes' own modules."""

import subprocess
import sys

import bitsandbytes as bnb
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qbackends
from qbackends import LayerSpec, QuantWeight, Scheme, samples, tolerance
from qbackends_bitsandbytes import BitsAndBytesLinear, int8

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
CPU = torch.device("cpu")


def pair(inputs, outputs, threshold=6.0):
    """A stock Linear8bitLt, and our layer on the weight that it made."""
    stock = bnb.nn.Linear8bitLt(inputs, outputs, False, False, threshold).to("cpu").eval()
    scales = (stock.weight.SCB / 127).unsqueeze(1)
    weight = QuantWeight.from_codes(Scheme(8), stock.weight.CB.int() + 128, scales)
    return stock, qbackends.Linear(weight, backend=f"bitsandbytes:threshold={threshold}")


def check(layer, x, bits=8):
    y = layer(x)
    assert tolerance.mismatch(y, *tolerance.expected(x, layer.unpack(), bits)) is None


@given(
    st.integers(2, 300),
    st.integers(1, 70),
    st.integers(1, 20),
    st.sampled_from(DTYPES),
    st.sampled_from([0.0, 2.0, 6.0]),
)
def test_it_matches_linear8bitlt(inputs, outputs, rows, dtype, threshold):
    stock, ours = pair(inputs, outputs, threshold)
    x = torch.randn(rows, inputs).to(dtype)
    x[0, 1::17] *= 30
    wanted = stock(x.clone())
    # A scale can move by its last bit on the way through absmax / 127.
    slack = 2 * torch.finfo(dtype).eps * float(wanted.abs().max())
    torch.testing.assert_close(ours(x), wanted, rtol=0, atol=slack)


@pytest.mark.parametrize("rows", [1, 33])
@pytest.mark.parametrize("outputs", [1, 2, 48])
def test_one_input_is_right_where_linear8bitlt_is_wrong_on_avx512(rows, outputs):
    check(pair(1, outputs)[1], torch.randn(rows, 1))


def test_it_matches_across_blocks_of_outputs():
    stock, ours = pair(2048, 1100)
    x = torch.randn(3, 2048) * 2
    torch.testing.assert_close(ours(x), stock(x), rtol=0, atol=1e-5)


def test_the_threshold_decides_which_columns_stay_float():
    x = torch.randn(4, 256) / 10
    x[:, 7] = 5
    errors = []
    for threshold in (4.0, 6.0):
        torch.manual_seed(0)
        _, layer = pair(256, 64, threshold)
        errors.append((layer(x) - x @ layer.dequantize().T).norm())
    assert errors[0] < errors[1] / 5


@pytest.mark.parametrize("threshold", [0.0, 6.0, 1e9])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_outside_float16_are_rescaled(threshold, dtype):
    stock, ours = pair(128, 32, threshold)
    sizes = torch.tensor([1, 1e5, 1e-9, 0, 1e20, 1e-25]).unsqueeze(1)
    x = (torch.randn(6, 128) * sizes).to(dtype)
    check(ours, x)
    for row in x.split(1):
        check(ours, row)
    assert not stock(x[2:3]).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_product_for_wide_dtypes_on_cuda_is_right(dtype):
    layer = pair(128, 32)[1]
    x = torch.randn(5, 128).to(dtype)
    x[1, 3] = 1e7
    rounded, peaks, outliers = int8.round_rows(x, 6.0)
    y = int8.wide_product(x, rounded, layer.kernel.codes, peaks, layer.kernel.absmax, outliers)
    assert y.dtype == dtype
    assert tolerance.mismatch(y, *tolerance.expected(x, layer.unpack(), 8)) is None


@given(
    st.sampled_from(["nf4", "fp4", "nf4-g128", "fp4-g4096"]),
    st.integers(1, 300),
    st.integers(1, 70),
    st.sampled_from(DTYPES),
)
def test_code_books_meet_the_tight_bound(scheme, inputs, outputs, dtype):
    weight = samples.random_weight(LayerSpec(Scheme.parse(scheme), inputs, outputs, CPU, dtype))
    layer = qbackends.Linear(weight, backend="bitsandbytes", dtype=dtype)
    assert torch.equal(layer.unpack().packed, weight.packed)
    check(layer, torch.randn(3, inputs).to(dtype), bits=None)


@pytest.mark.parametrize("book", ["nf4", "fp4"])
def test_code_books_match_linear4bit(book):
    linear, x = torch.nn.Linear(128, 48, bias=False), torch.randn(5, 128)
    stock = bnb.nn.Linear4bit(128, 48, False, torch.float32, False, book)
    stock.load_state_dict(linear.state_dict())
    ours = qbackends.Linear.from_float(linear, book, backend="bitsandbytes")
    torch.testing.assert_close(ours(x), stock.to("cpu")(x), rtol=0, atol=1e-3)


def test_it_is_never_chosen_unasked():
    for scheme in ("int8", "nf4"):
        assert qbackends.Linear.from_float(torch.nn.Linear(64, 8), scheme).backend != "bitsandbytes"
    assert BitsAndBytesLinear.priority < 0


@pytest.mark.parametrize(
    ("scheme", "backend", "reason"),
    [
        ("int4", "bitsandbytes", "int8, nf4 and fp4 only"),
        ("nf4-g48", "bitsandbytes", "powers of two"),
        ("int8", "bitsandbytes:threshold=-1", "give a positive one"),
        ("int8", "bitsandbytes:threshold=nan", "give a positive one"),
    ],
)
def test_refusals_give_the_remedy(scheme, backend, reason):
    with pytest.raises(qbackends.BackendError, match=reason):
        qbackends.Linear.from_float(torch.nn.Linear(96, 8), scheme, backend=backend)


def test_the_library_is_imported_only_when_named_and_may_be_missing():
    script = """
import sys, torch, qbackends
linear = torch.nn.Linear(64, 8)
qbackends.Linear.from_float(linear, "nf4")
assert "bitsandbytes" not in sys.modules
sys.modules["bitsandbytes"] = None
qbackends.Linear.from_float(linear, backend="bitsandbytes")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "BackendError" in done.stderr
    assert "pip install 'bitsandbytes>=0.50'" in done.stderr
