"""The schemes with features: 5 and 6 bits, offsets, two-level scales and the newer code books."""

import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qbackends
from helpers import distance, logits, needs_transformers_5, statistics_of, tiny
from qbackends import LayerSpec, Linear, Scheme, samples
from qbackends.codebooks import CODEBOOKS, MULTIPLIERS
from qbackends.methods import rtn
from qbackends.nn import slicing
from qbackends_cpu import CpuLinear
from qbackends_methods import gptq

# Each with the relative error that rounding normal weights may have, and its bits a weight.
SCHEMES = {
    "int5": (0.052, 5.1875),
    "int6-g64-sym": (0.026, 6.25),
    "q4_1": (0.081, 5),
    "q2_k": (0.345, 2.625),
    "q3_k": (0.185, 3.4375),
    "q4_k": (0.081, 4.5),
    "q5_k": (0.04, 5.5),
    "q6_k": (0.02, 6.5625),
    "iq4_nl": (0.087, 4.5),
    "iq4_xs": (0.087, 4.25),
    "mxfp4": (0.115, 4.25),
    "nvfp4": (0.097, 4.5),
    "fp8": (0.027, 8),
}
CPU = torch.device("cpu")


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def test_e4m3_is_torch_s():
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    torch.testing.assert_close(
        torch.tensor(CODEBOOKS["e4m3"]), codes.float(), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("name", SCHEMES)
def test_rounding_has_its_error_and_size(name):
    matrix, scheme, (error, bits) = normal(32, 2048) / 50, Scheme.parse(name), SCHEMES[name]
    assert Scheme.parse(str(scheme)) == scheme
    weight = rtn.quantize(matrix, scheme)
    assert distance(weight.dequantize(), matrix) < error
    assert (
        bits <= sum(t.nbytes for t in weight.tensors().values()) * 8 / matrix.numel() < bits + 0.02
    )


@pytest.mark.parametrize("name", SCHEMES)
@given(width=st.integers(1, 600), size=st.sampled_from([0, 1e-12, 1e-4, 1, 1e6]))
def test_any_width_and_size_rounds_to_finite_values_that_the_cpu_backend_keeps(name, width, size):
    matrix = normal(3, width, seed=width) * size
    matrix[1] = 0
    weight = rtn.quantize(matrix, Scheme.parse(name))
    weight.check_values()
    values = weight.dequantize()
    assert not values[1].any()
    assert (values - matrix).abs().max() <= 0.4 * matrix.abs().max()
    kernel = CpuLinear(weight, LayerSpec(weight.scheme, width, 3, CPU, torch.float32))
    assert torch.equal(kernel.rows(torch.arange(3)), values)
    assert all(torch.equal(t, getattr(weight, k)) for k, t in kernel.unpack().tensors().items())


@pytest.mark.parametrize("name", SCHEMES)
def test_gptq_beats_rounding(name):
    matrix, scheme = normal(16, 256) / 50, Scheme.parse(name)
    x = normal(2048, 32, seed=1) @ normal(32, 256, seed=2) + normal(2048, 256, seed=3)
    calibrated = gptq.quantize(matrix, scheme, statistics_of(x))
    errors = [
        distance(x @ w.dequantize().T, x @ matrix.T)
        for w in (calibrated, rtn.quantize(matrix, scheme))
    ]
    assert errors[0] < 0.7 * errors[1]


@pytest.mark.parametrize("name", SCHEMES)
def test_a_layer_keeps_its_values_through_a_state_dict_a_pickle_and_a_cut(name):
    weight = samples.random_weight(LayerSpec(Scheme.parse(name), 768, 20, CPU, torch.float32))
    layer, other, file = (
        Linear(weight),
        Linear.from_float(torch.nn.Linear(768, 20, False)),
        io.BytesIO(),
    )
    assert layer.backend == "cpu"
    assert layer.state_dict()["weight"][0] == 2
    other.load_state_dict(layer.state_dict())
    torch.save(other, file)
    back = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(back.unpack().dequantize(), weight.dequantize())
    rows, columns = torch.arange(3, 9), torch.arange(384, 768)
    part = slicing.cut(weight, rows, columns, "layer")
    assert torch.equal(part.dequantize(), weight.dequantize()[3:9, 384:])


def test_a_plugin_that_extends_one_of_ours_is_not_offered_them():
    class Older(CpuLinear):
        name = "older"

    with pytest.raises(qbackends.BackendError, match="does not know the features of q4_k"):
        qbackends.apply(tiny(), "q4_k", backend=Older)
    assert qbackends.report(qbackends.apply(tiny(), "q4_k", backend="cpu:isa=portable"))


@pytest.mark.parametrize("how", ["apply", "load", "from_pretrained", "alone"])
def test_embedding_quantizes_a_table_that_no_head_shares(tmp_path, how):
    needs_transformers_5()
    original = tiny()
    original.save_pretrained(tmp_path / "float")
    options = {"scheme": "int8", "embedding": "q5_1"}
    if how == "apply":
        model = qbackends.apply(copy.deepcopy(original), **options)
    elif how == "from_pretrained":
        config = qbackends.QuantConfig(**options)
        model = type(original).from_pretrained(tmp_path / "float", quantization_config=config)
    else:
        model = qbackends.load(
            tmp_path / "float", **options | {"scheme": None} if how == "alone" else options
        )
    table = rtn.quantize(original.model.embed_tokens.weight, Scheme.parse("q5_1")).dequantize()
    assert torch.equal(model.model.embed_tokens(torch.arange(96)), table)
    assert qbackends.save(model, tmp_path / "out", "qbackends") == qbackends.save(
        model, tmp_path / "b"
    )
    back = qbackends.load(tmp_path / "out")
    row = qbackends.report(back).layers[0]
    assert (row.scheme, row.reason) == ("q5_1", "its own table")
    assert row.nbytes < table.nbytes / 4
    assert torch.equal(logits(back), logits(model))
    assert torch.equal(qbackends.dequantize(back).model.embed_tokens.weight, table)


def test_embedding_leaves_a_tied_table_to_the_head_and_positions_float():
    with pytest.warns(qbackends.QuantWarning, match="Use head="):
        models = {
            h: qbackends.apply(tiny("gpt2"), head=h, embedding="int4") for h in (None, "int8")
        }
    for head, model in models.items():
        assert [row.scheme for row in qbackends.report(model).layers[:2]] == [head, None]


@pytest.mark.parametrize("multipliers", MULTIPLIERS)
@pytest.mark.parametrize("base", ["int4-g32-sym", "int4-g32-offset", "iq4-g32", "e2m1-g32"])
@pytest.mark.parametrize("costs", [None, torch.ones(512), (torch.arange(512) > 99).float()])
def test_every_kind_of_two_level_scale_rounds_well_or_is_refused(base, multipliers, costs):
    matrix, scheme = torch.randn(8, 512), Scheme.parse(f"{base}-{multipliers}")
    if scheme.offsets and multipliers == "e8m0":
        with pytest.raises(qbackends.UsageError, match="too coarse"):
            rtn.quantize(matrix, scheme, costs)
    else:
        assert (
            rtn.quantize(matrix, scheme, costs).dequantize() - matrix
        ).norm() < 0.2 * matrix.norm()
