"""The method is a part of the one quantize loop that can be exchanged, and it is gated."""

import pytest
import torch
import transformers

import qbackends
from features import NEW
from helpers import layers, needs_transformers_5, tiny, token_ids
from qbackends.methods import gptq, rtn
from qbackends.methods.base import Method
from qbackends.methods.hessian import Hessian
from qbackends.model.plan import make_plan
from qbackends.model.quantize import quantize
from qbackends.selection import Selector


class Negated(Method):
    """Rounds the negative of each weight, and keeps the statistics that it is given."""

    name = "negated"

    def __init__(self, needs_data):
        self.needs_data, self.seen = needs_data, []

    def quantize(self, weight, scheme, statistics=None):
        self.seen.append(statistics)
        return rtn.quantize(-weight, scheme)


@pytest.mark.parametrize("needs_data", [False, True])
def test_the_loop_installs_what_another_method_makes(needs_data):
    model, method, data = tiny(), Negated(needs_data), token_ids(8, 32)
    plan = make_plan(model, "int4")
    expected = {t.name: rtn.quantize(-t.matrix(), t.spec.scheme) for t in plan.targets}
    quantize(plan, method, Selector("reference"), data if needs_data else None)
    assert layers(model).keys() == expected.keys()
    for name, layer in layers(model).items():
        assert torch.equal(layer.dequantize(), expected[name].dequantize())
    tokens = [statistics and statistics.tokens for statistics in method.seen]
    assert tokens == [data.numel() if needs_data else None] * len(expected)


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
    with pytest.raises(qbackends.UsageError, match=r"by GPTQ.*float-offsets"):
        gptq.quantize(weight, NEW, Hessian.factor(torch.eye(32), 100))


def test_a_method_that_lists_the_feature_passes_the_gate():
    method = Negated(needs_data=False)
    method.features = NEW.features
    # The refusal now comes from the next gate, that of the backends.
    with pytest.raises(qbackends.BackendError, match="float-offsets"):
        quantize(make_plan(tiny(), NEW), method, Selector())
