"""Rounding, GPTQ and single layers on another device: the CPU's bits, in few launches."""

import pytest
import torch

import qbackends
from helpers import statistics_of
from qbackends import LayerSpec, Scheme, samples, tolerance
from qbackends.cli import diagnosis
from qbackends.methods import rtn
from qbackends_methods import gptq
from standin import FIRST, counting

SCHEMES = ["int8", "int8-g32", "int4", "int4-g32-sym", "int3-g64", "int2-g32", "nf4", "fp4"]
SCHEMES += ["q4_k", "iq4_xs", "nvfp4", "fp8"]


def assert_same(weight, expected):
    assert str(weight.device) == FIRST
    ours = weight.to("cpu").tensors()
    torch.testing.assert_close(ours, expected.tensors(), rtol=0, atol=0)


def hessian(width, device):
    x = torch.randn(4 * width, width, generator=torch.Generator().manual_seed(0))
    return statistics_of(x, device)


@pytest.mark.parametrize("scheme", [Scheme.parse(name) for name in SCHEMES], ids=str)
def test_rounding_gives_the_cpus_bits(scheme):
    # float16 cannot hold the smaller scales, so they keep every bit of their division.
    values = torch.randn(200, 150) * torch.logspace(-9, 0, 200)[:, None]
    weight, expected = rtn.quantize(values.to(FIRST), scheme), rtn.quantize(values, scheme)
    assert_same(weight, expected)
    assert torch.equal(weight.dequantize().cpu(), expected.dequantize())


@pytest.mark.parametrize(("scheme", "most"), [("int8", 32), ("int4", 72), ("nf4", 48)])
def test_a_layer_of_many_cpu_blocks_is_rounded_in_one(scheme, most):
    scheme, values = Scheme.parse(scheme), torch.randn(1025, 2048).to(FIRST)
    rtn.quantize(values[:1], scheme)  # copies a code book to the device, once
    with counting() as rounding:
        weight = rtn.quantize(values, scheme)
    assert rounding.launches.total() <= most
    assert rounding.syncs.total() <= 2  # to see whether the scales fit 16 bits
    assert len(list(weight.blocks())) == 1 < len(list(weight.to("cpu").blocks()))


@pytest.mark.parametrize("scheme", ["int8", "int4", "int3-g64", "nf4"])
def test_a_layer_never_waits_for_the_device(scheme):
    original, x = torch.nn.Linear(128, 32), torch.randn(3, 128, requires_grad=True)
    expected = qbackends.Linear.from_float(original, scheme, backend="reference")(x)
    expected.sum().backward()
    layer = qbackends.Linear.from_float(original.to(FIRST), scheme, backend="reference")
    moved = x.detach().to(FIRST).requires_grad_()
    with counting() as forward:
        y = layer(moved)
    with counting() as backward:
        y.sum().backward()
    assert forward.syncs == backward.syncs == {}
    assert forward.launches.total() <= 28
    torch.testing.assert_close((y.cpu(), moved.grad.cpu()), (expected, x.grad))


@pytest.mark.parametrize(("scheme", "a_column"), [("int8", 5), ("int4", 15), ("nf4", 21)])
def test_gptq_gives_the_cpus_weight_in_few_launches(scheme, a_column):
    scheme, values = Scheme.parse(scheme), torch.randn(24, 128)
    moved, factored = values.to(FIRST), hessian(128, FIRST)
    with counting() as tally:
        weight = gptq.quantize(moved, scheme, factored)
    assert_same(weight, gptq.quantize(values, scheme, hessian(128, "cpu")))
    assert tally.launches.total() <= 128 * a_column + (1300 if scheme.bits == 4 else 100)
    assert tally.syncs.total() <= 7  # with those of the factorization


def test_gptq_takes_no_more_launches_for_more_rows():
    counts, factored = [], hessian(32, FIRST)
    for rows in (1, 4097):  # the CPU would search these in two blocks
        values = torch.randn(rows, 32).to(FIRST)
        with counting() as tally:
            gptq.quantize(values, Scheme.parse("int4-sym"), factored)
        counts.append(tally.launches.total())
    assert counts[1] <= counts[0] + 4


@pytest.mark.parametrize("has_float64", [False, True])
@pytest.mark.parametrize("scheme", ["int4", "nf4"])
def test_the_tolerance_is_the_same_wherever_it_is_computed(monkeypatch, scheme, has_float64):
    spec = LayerSpec(Scheme.parse(scheme), 512, 600, torch.device("cpu"), torch.bfloat16)
    x, weight = samples.exact_input(spec, 3), samples.random_weight(spec)
    if has_float64:
        monkeypatch.setattr(tolerance, "_HAVE_FLOAT64", (torch.device(FIRST).type,))
    with counting() as tally:
        found = tolerance.expected(x.to(FIRST), weight.to(FIRST), 8)
    torch.testing.assert_close(found, tolerance.expected(x, weight, 8), rtol=1e-12, atol=1e-15)
    assert tally.launches["mm"] == (4 if has_float64 else 0)


def test_doctor_tries_each_dtype_on_each_device():
    verdict = diagnosis._verdict("reference")
    dtypes = {run["dtype"] for run in verdict["runs"] if run["device"] == FIRST}
    assert (verdict["status"], dtypes) == ("ok", {"float32", "float16", "bfloat16"})
