"""Shortcuts and fused steps change no bit, and step aside for whoever needs to see the call."""

import copy
import pickle
import platform

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from transformers.models.llama import modeling_llama as llama

import qbackends
from helpers import Minimal, logits, native_calls, tiny, token_ids, unfused
from qbackends_cpu import CpuLinear
from qbackends_cpu.extension import native

DTYPES = [torch.float32, torch.bfloat16]
# Elsewhere torch may add in another order, and then the norm is rightly left alone.
pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="counts fused norms")


def quantized(family="llama", dtype=torch.float32, **changes):
    return qbackends.apply(tiny(family, **changes).to(dtype), "int4", backend="cpu")


def steps_taken(run):
    """How often ``run`` calls the norm and the rotation in C."""
    calls = native_calls(run)
    return calls.count(native.rms_norm), calls.count(native.rotate)


@given(st.integers(16, 20000), st.integers(1, 3), st.sampled_from(DTYPES), st.integers(-60, 60))
def test_the_norm_has_torch_s_bits(width, rows, dtype, exponent):
    norm, x = llama.LlamaRMSNorm(width).to(dtype), torch.randn(rows, width) * 2.0**exponent
    nn.init.normal_(norm.weight)
    x = x.to(dtype)
    assert torch.equal(CpuLinear.rms_norm(x, norm.weight, norm.variance_epsilon), norm(x))


@given(st.tuples(*[st.integers(1, 5)] * 3, st.integers(1, 70)), st.sampled_from(DTYPES), st.data())
def test_the_rotation_has_torch_s_bits(shape, dtype, data):
    batch, heads, length, width = *shape[:3], 2 * shape[3]
    q = torch.randn(batch, length, heads, 3 * width, dtype=dtype)[..., -width:].transpose(1, 2)
    cos, sin = torch.randn(2, data.draw(st.sampled_from([1, batch])), length, width, dtype=dtype)
    for x in (q, q.contiguous()):
        assert torch.equal(
            CpuLinear.rotate(x, cos, sin), llama.apply_rotary_pos_emb(x, x, cos, sin)[0]
        )


def test_what_c_cannot_take_is_passed_on():
    x, weight, table = torch.randn(1, 2, 3, 32), torch.randn(32), torch.randn(1, 3, 32)
    for bad in (x.half(), x.mT, x[..., :16], x[:0], x.to("meta"), x._neg_view(), x[0, 0, 0, 0]):
        assert CpuLinear.rms_norm(bad, weight, 1e-6) is None
        assert CpuLinear.rotate(bad, table, table) is None
    for bad in (table.bfloat16(), table[:, :2], table.repeat(2, 1, 1), table.to("meta")):
        assert CpuLinear.rms_norm(x, bad, 1e-6) is None
        assert CpuLinear.rotate(x, table, bad) is CpuLinear.rotate(x, bad, table) is None


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("family", "steps"),
    [("llama", (5, 4)), ("qwen3", (9, 4)), ("gemma", (0, 4)), ("cohere", (0, 0))],
)
def test_a_model_gives_the_same_logits_and_keeps_its_tree(family, steps, dtype):
    model = quantized(family, dtype, head_dim=16)
    plain = unfused(model)
    assert steps_taken(lambda: logits(model)) == steps
    assert steps_taken(lambda: logits(plain)) == (0, 0)
    assert torch.equal(logits(model), logits(plain))
    assert repr(model) == repr(plain)
    assert list(model.state_dict()) == list(plain.state_dict())
    twin, saved = copy.deepcopy(model), pickle.dumps(model)
    assert steps_taken(lambda: logits(twin)) == steps
    assert b"Fused" not in saved
    restored = pickle.loads(saved)
    assert torch.equal(logits(restored), logits(model))
    qbackends.apply(restored)
    assert steps_taken(lambda: logits(restored)) == steps


def test_the_reference_and_the_switch_leave_the_classes_alone(monkeypatch):
    assert type(qbackends.apply(tiny(), backend="reference").model.norm) is llama.LlamaRMSNorm
    monkeypatch.setenv("QBACKENDS_FUSE", "0")
    assert type(quantized().model.norm) is llama.LlamaRMSNorm


def test_moving_to_a_backend_without_steps_unfuses():
    model = qbackends.apply(quantized(), backend="reference")
    assert type(model.model.norm) is llama.LlamaRMSNorm
    assert steps_taken(lambda: logits(model)) == (0, 0)
    qbackends.apply(model, backend="cpu")
    assert steps_taken(lambda: logits(model)) == (5, 4)


def test_steps_come_only_from_the_model_s_own_backend():
    class Own(Minimal):
        rotate = staticmethod(lambda *arguments: CpuLinear.rotate(*arguments))

    model = qbackends.apply(tiny(), backend=Own)
    assert steps_taken(lambda: logits(model)) == (0, 4)


def test_code_that_only_looks_like_a_norm_is_left_alone():
    class Shifted(llama.LlamaRMSNorm):
        def forward(self, x):
            scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)
            return (1 + self.weight) * (x * scale)

    class Clipped(llama.LlamaRMSNorm):  # equal on any trial, and yet not the same
        def forward(self, x):
            scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)
            return self.weight * (x * scale) if x.pow(2).mean() < 1e9 else x

    model = qbackends.apply(nn.Sequential(Shifted(32), Clipped(32), nn.Linear(32, 8)))
    assert [type(module) for module in model[:2]] == [Shifted, Clipped]


def test_hooks_and_gradients_still_work():
    model, seen = quantized(), []
    plain, block = unfused(model), model.model.layers[0]
    for module in (block.input_layernorm, block.self_attn.q_proj, block.self_attn):
        module.register_forward_hook(lambda module, *_: seen.append(module))
    logits(model)
    assert seen == [block.input_layernorm, block.self_attn.q_proj, block.self_attn]
    for each in (model, plain):
        each(token_ids()).logits.sum().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)


@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [
        (llama, "rotate_half", lambda x: x),
        (llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k)),
        (llama, "eager_attention_forward", lambda _, q, *a, **k: (q.transpose(1, 2), None)),
        (llama.LlamaRMSNorm, "forward", lambda self, x: x),
        (llama.LlamaAttention, "forward", lambda self, hidden_states, **_: (hidden_states, None)),
    ],
)
def test_a_later_patch_of_the_model_s_code_applies(monkeypatch, owner, name, patch):
    model = quantized()
    model.config._attn_implementation = "eager"
    before = logits(model)
    monkeypatch.setattr(owner, name, patch)
    assert not torch.equal(logits(model), before)
    assert torch.equal(logits(model), logits(unfused(model)))


def test_a_recorded_graph_and_forward_gradients_see_every_step():
    model = nn.Sequential(llama.LlamaRMSNorm(32), nn.Linear(32, 8))
    qbackends.apply(model, backend="cpu")
    x, tangent = torch.randn(2, 3, 32)
    with torch.no_grad():
        assert steps_taken(lambda: model(x)) == (1, 0)
        assert torch.equal(make_fx(model)(tangent)(x), model(x))
        with forward_ad.dual_level():
            found = forward_ad.unpack_dual(model(forward_ad.make_dual(x, tangent))).tangent
        torch.testing.assert_close(found, torch.func.jvp(model, (x,), (tangent,))[1])


@pytest.mark.parametrize("where", ["subclass", "class", "layer"])
def test_the_shortcut_yields_to_a_replaced_matmul(monkeypatch, where):
    layer = qbackends.Linear.from_float(nn.Linear(32, 8, False), backend="cpu")
    kernel, real, x = layer.kernel, CpuLinear.matmul, torch.randn(2, 3, 32)
    expected = layer(x)
    assert torch.equal(kernel.shortcut(x), expected)

    def doubled(self, x):
        assert x.ndim == 2
        return 2 * real(self, x)

    if where == "subclass":
        kernel.__class__ = type("Doubling", (CpuLinear,), {"matmul": doubled})
    elif where == "class":
        monkeypatch.setattr(CpuLinear, "matmul", doubled)
    else:
        kernel.matmul = lambda x: doubled(kernel, x)
    assert torch.equal(layer(x), 2 * expected)
