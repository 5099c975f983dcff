"""A plugin's method takes the place of ours in the one quantize loop, behind a gate."""

from dataclasses import replace

import pytest
import torch
import transformers

import qbackends
from features import NEW
from helpers import layers, needs_transformers_5, tiny, token_ids
from qbackends import registry
from qbackends.methods import Method, rtn
from qbackends.model.plan import make_plan


class Negated(Method):
    """Rounds the negative of each weight, and keeps the statistics that it is given."""

    name = "Negated"

    def __init__(self):
        self.seen = []

    def quantize(self, weight, scheme, statistics):
        self.seen.append(statistics)
        return rtn.quantize(-weight, scheme)


@pytest.fixture
def method(monkeypatch):
    monkeypatch.setitem(registry.discover().methods, "negated", found := Negated())
    return found


@pytest.mark.parametrize("needs_data", [False, True])
@pytest.mark.parametrize("route", ["apply", "load"])
def test_the_loop_installs_what_another_method_makes(method, needs_data, route, tmp_path):
    model, method.needs_data = tiny(), needs_data
    data = token_ids(8, 32) if needs_data else None
    targets = make_plan(model, "int4").targets
    expected = {t.name: rtn.quantize(-t.matrix(), t.spec.scheme) for t in targets}
    options = {"scheme": "int4", "method": "negated", "calibration": data}
    if route == "load":
        needs_transformers_5()
        model.save_pretrained(tmp_path)
    model = (
        qbackends.apply(model, **options)
        if route == "apply"
        else qbackends.load(tmp_path, **options)
    )
    assert layers(model).keys() == expected.keys()
    for name, layer in layers(model).items():
        assert torch.equal(layer.dequantize(), expected[name].dequantize())
    tokens = [statistics and statistics.tokens for statistics in method.seen]
    assert tokens == [data.numel() if needs_data else None] * len(expected)


def test_a_size_offers_a_method_only_what_it_takes_and_tells_it_the_costs(method):
    method.decline = lambda scheme: "use 4 or 8 bits" * (scheme.bits < 4) or None
    model = qbackends.apply(tiny(), size="6.5 bits", method="negated")
    assert {layer.scheme.bits for layer in layers(model).values()} == {4, 8}
    assert all(each.gram is None and each.costs.max() == 1 for each in method.seen)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "nope"}, "Cannot find the method 'nope'.*rounding, gptq"),
        ({"method": "gptq"}, "needs calibration data"),
        ({"method": "rounding", "calibration": token_ids()}, "would not use calibration data"),
        ({"method": "negated", "scheme": "nf4"}, "_proj' by Negated: use integers"),
    ],
)
def test_a_method_that_does_not_fit_the_call_is_refused(method, options, message):
    method.decline = lambda scheme: scheme.codebook and "use integers"
    with pytest.raises(qbackends.UsageError, match=message):
        qbackends.apply(model := tiny(), **options)
    assert not layers(model)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda weight: weight.dequantize(), "not a QuantWeight"),
        (lambda weight: weight.slip, "AttributeError"),
        (lambda weight: weight.select(slice(1)), "1x64.*not int8, 64x64"),
        (lambda weight: replace(weight, scales=weight.scales / 0), "NaN or inf"),
    ],
)
def test_a_bad_weight_is_never_installed(method, spoil, cause):
    method.quantize = lambda weight, scheme, _: spoil(rtn.quantize(weight, scheme))
    with pytest.raises(qbackends.WeightError, match=f"Negated made no valid.*q_proj.*{cause}"):
        qbackends.apply(model := tiny(), method="negated")
    assert not layers(model)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize(("data", "method"), [(None, "rounding"), (token_ids(), "GPTQ")])
def test_apply_refuses_an_unknown_feature_before_any_change(family, data, method):
    model = tiny(family)
    before = list(model.modules())
    with pytest.raises(qbackends.UsageError, match=f"'lm_head' by {method}.*float-offsets"):
        qbackends.apply(model, "int4", head=NEW, calibration=data)
    assert list(model.modules()) == before


def test_load_and_from_pretrained_refuse_an_unknown_feature(tmp_path):
    needs_transformers_5()
    tiny().save_pretrained(tmp_path)
    config, message = qbackends.QuantConfig(NEW), "_proj' by rounding.*float-offsets"
    with pytest.raises(qbackends.UsageError, match=message):
        qbackends.load(tmp_path, scheme=NEW)
    with pytest.raises(qbackends.UsageError, match=message):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)


def test_a_single_matrix_is_gated_too():
    weight = torch.randn(8, 32)
    with pytest.raises(qbackends.UsageError, match=r"by rounding.*float-offsets"):
        rtn.quantize(weight, NEW)
    with pytest.raises(qbackends.UsageError, match=r"by rounding.*float-offsets"):
        qbackends.Linear.from_float(torch.nn.Linear(32, 8), NEW)


def test_a_method_that_lists_the_feature_passes_the_gate(method):
    method.features = NEW.features
    # The refusal now comes from the next gate, that of the backends.
    with pytest.raises(qbackends.BackendError, match="float-offsets"):
        qbackends.apply(tiny(), NEW, method="negated")
