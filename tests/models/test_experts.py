import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers.integrations.moe import batched_mm_experts_forward, use_experts_implementation

import qbackends
from helpers import dequantized_twin, distance, layers, logits, tiny, token_ids


@pytest.mark.parametrize("has_gate", [True, False])
@pytest.mark.parametrize("is_transposed", [True, False])
@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("has_post_expert_norm", [True, False])
def test_each_layout_of_the_experts_interface(
    has_gate, is_transposed, has_bias, has_post_expert_norm
):
    layout = dict(locals())

    @use_experts_implementation(**layout)
    class Stack(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 3, nn.SiLU()
            self.gain = nn.Parameter(torch.rand(3, 1))
            up = ("gate_up_proj", 64) if has_gate else ("up_proj", 32)
            for name, outputs in (up, ("down_proj", 32)):
                shape = (32, outputs) if is_transposed else (outputs, 32)
                setattr(self, name, nn.Parameter(torch.randn(3, *shape)))
                if has_bias:
                    setattr(self, f"{name}_bias", nn.Parameter(torch.randn(3, outputs)))

        def _apply_post_expert_norm(self, y, experts):
            return y * self.gain[experts]

        forward = batched_mm_experts_forward

    model = nn.ModuleDict({"experts": Stack(SimpleNamespace(_experts_implementation="eager"))})
    quantized = qbackends.apply(copy.deepcopy(model), "int4", backend="reference")
    inputs = torch.randn(5, 32), torch.rand(5, 3).topk(2).indices, torch.rand(5, 2)
    assert len(layers(quantized)) == 6
    expected = dequantized_twin(model, quantized).experts(*inputs)
    assert distance(quantized.experts(*inputs), expected) < 1e-5
    assert distance(quantized.experts(*(part[3:4] for part in inputs)), expected[3:4]) < 1e-5


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
def test_a_real_family_is_quantized_copied_and_differentiated(family):
    original = tiny(family, num_local_experts=4, num_experts_per_tok=2, head_dim=16)
    model = qbackends.apply(copy.deepcopy(original), "int4", backend="reference")
    twin = dequantized_twin(original, model)
    assert all(parameter.ndim < 3 for parameter in model.parameters())
    assert distance(logits(model), logits(twin)) < 1e-5
    restored = pickle.loads(pickle.dumps(model))
    restored.load_state_dict(model.state_dict())
    assert torch.equal(logits(restored), logits(model))
    for each in (model, twin):
        each(token_ids(), labels=token_ids()).loss.backward()
    assert distance(*(each.model.embed_tokens.weight.grad for each in (model, twin))) < 1e-4


def test_skipped_experts_are_untouched_and_reported():
    model = tiny("mixtral")
    experts = model.model.layers[0].mlp.experts
    qbackends.apply(qbackends.apply(model, skip="layers.0.mlp"))
    assert model.model.layers[0].mlp.experts is experts
    rows = {row.name: row for row in qbackends.report(model).layers}
    assert rows["model.layers.0.mlp.experts"].reason == "skip='layers.0.mlp'"
    assert rows["model.layers.1.mlp.experts.7.down_proj"].scheme == "int8"
