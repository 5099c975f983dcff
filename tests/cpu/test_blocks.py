"""A fused block decodes to the same bits as its own code, and runs that code when it must."""

import copy
import gc
import inspect
import pickle
import platform
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from itertools import compress
from types import FunctionType

import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers.models.llama import modeling_llama as llama

import qbackends
from helpers import native_calls, tiny, token_ids, unfused
from qbackends_cpu import CpuLinear
from qbackends_cpu.extension import native

DTYPES = [torch.float32, torch.bfloat16]
pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs fused norms")


def quantized(family="llama", dtype=torch.float32, scheme="int4", **changes):
    model = tiny(family, head_dim=16, **changes)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            nn.init.normal_(parameter, 1, 0.3)
    return qbackends.apply(model.to(dtype), scheme)


def decoded(model, batch=2, **settings):
    """The logits of a padded prompt, and of two tokens after it."""
    ids = token_ids(batch)
    mask = torch.arange(ids.shape[1]) >= torch.arange(batch)[:, None]
    settings |= {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(ids, attention_mask=mask.long(), **settings).logits)


def products(model, **settings):
    """How many fused products a token takes. The logits must be those of the model's own code."""
    assert torch.equal(decoded(model, **settings), decoded(unfused(model), **settings))
    return native_calls(lambda: decoded(model, **settings)).count(native.fused_matmuls) / 2


@given(
    st.lists(
        st.sampled_from(["int4", "int4-g32-sym", "int3-g32", "int8", "nf4"]), min_size=1, max_size=4
    ),
    st.sampled_from([16, 100, 576]),
    st.sampled_from([1, 3, 7, 140]),
    st.sampled_from(DTYPES),
    st.tuples(*[st.booleans()] * 3),
    st.data(),
)
def test_a_projection_has_the_bits_of_its_steps(schemes, width, rows, dtype, steps, data):
    sizes = st.just(40) if steps[2] else st.sampled_from([1, 17, 64, 700])
    layers = [
        qbackends.Linear.from_float(nn.Linear(width, data.draw(sizes), False), s, backend="cpu")
        for s in schemes
    ]
    norm, (x, times) = llama.LlamaRMSNorm(width).to(dtype), torch.randn(2, rows, width).to(dtype)
    nn.init.normal_(norm.weight)
    plus = torch.randn(rows, 40).to(dtype)
    parts = {"norm": (norm.weight, norm.variance_epsilon), "times": times, "plus": plus}
    given = dict(compress(parts.items(), steps))
    with torch.no_grad():
        found = CpuLinear.fused_matmuls([layer.kernel for layer in layers], x, **given)
        x = norm(x) if steps[0] else x
        for layer, y in zip(layers, found, strict=True):
            wanted = layer(x * times if steps[1] else x)
            assert torch.equal(y, plus + wanted if steps[2] else wanted)


def test_what_c_cannot_take_is_passed_on():
    kernel, other = (qbackends.Linear.from_float(nn.Linear(k, 32)).kernel for k in (32, 64))
    x = torch.randn(2, 32)
    assert CpuLinear.fused_matmuls([kernel], x, norm=(x[0], 1e-6), times=x, plus=x) is not None
    assert CpuLinear.fused_matmuls([kernel, other], x) is None
    assert CpuLinear.fused_matmuls([kernel] * 5, x) is CpuLinear.fused_matmuls([], x) is None
    for bad in (x.half(), x.mT.contiguous().mT, x[:, :16], x[:0], x.to("meta"), x._neg_view()):
        assert CpuLinear.fused_matmuls([kernel], bad) is None
        assert CpuLinear.fused_matmuls([kernel], x, norm=(bad, 1e-6)) is None
        assert CpuLinear.fused_matmuls([kernel], x, times=bad) is None
        assert CpuLinear.fused_matmuls([kernel], x, plus=bad) is None


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("family", "changes", "count"),
    [
        ("llama", {}, 8),
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}, 8),
        ("llama", {"attn_implementation": "eager"}, 8),
        ("mistral", {"sliding_window": 4}, 8),
        ("qwen2", {}, 8),
        ("qwen3", {}, 8),
        ("mixtral", {}, 0 if transformers.__version__.startswith("4.") else 4),
        ("granite", {"residual_multiplier": 0.5}, 0),
    ],
)
def test_families_decode_to_the_same_bits(family, changes, count, dtype):
    model = quantized(family, dtype, **changes)
    assert products(model) == products(model, batch=1) == count


@pytest.mark.parametrize("settings", [{"num_beams": 2}, {"cache_implementation": "static"}])
def test_other_ways_to_generate(settings):
    assert products(quantized(), **settings) == 8


def test_mixed_schemes_and_float_layers():
    def scheme(name, _):
        return {"k_proj": "int8", "up_proj": "nf4"}.get(name.rpartition(".")[2], "int4")

    assert products(quantized(scheme=scheme)) == 8
    assert products(qbackends.apply(tiny(), skip="layers.0.self_attn.v_proj")) == 4


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_every_hook_sees_every_token(register):
    model = quantized()
    before, seen = decoded(model), []
    for module in model.model.layers[0].modules():
        if not isinstance(module, qbackends.QuantLinear):
            with getattr(module, register)(lambda module, *_: seen.append(module)):
                assert torch.equal(decoded(model), before)
            assert seen.count(module) == 3
            assert native_calls(lambda: decoded(model)).count(native.fused_matmuls) == 16
    seen.clear()
    register = getattr(nn.modules.module, register.replace("_", "_module_", 1))
    with register(lambda module, *_: seen.append(module)):
        decoded(model)
    assert seen.count(model.model.layers[0].mlp.up_proj) == 3


def doubled(function):
    return wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


CHANGES = {
    "scaling": lambda block: (block.self_attn, "scaling", 1.0),
    "epsilon": lambda block: (block.input_layernorm, "variance_epsilon", 1.0),
    "norm weight": lambda block: (block.input_layernorm, "weight", nn.Parameter(torch.ones(64))),
    "bias": lambda block: (block.mlp.down_proj, "bias", nn.Parameter(torch.ones(64))),
    "activation": lambda block: (block.mlp, "act_fn", nn.Tanh()),
    "layer": lambda block: (block.self_attn, "o_proj", block.self_attn.q_proj),
    "kernel": lambda block: (block.mlp.up_proj, "kernel", block.mlp.gate_proj.kernel),
    "column order": lambda block: (block.mlp.up_proj, "perm", torch.arange(64).flip(0)),
    "norm": lambda block: (block, "post_attention_layernorm", nn.Identity()),
    "attention function": lambda block: (block.self_attn.config, "_attn_implementation", "eager"),
    "own forward": lambda block: (block.mlp.up_proj, "forward", doubled(block.mlp.up_proj.forward)),
    "rotary code": lambda _: (llama, "rotate_half", lambda x: x),
    "norm code": lambda _: (llama.LlamaRMSNorm, "forward", doubled(llama.LlamaRMSNorm.forward)),
    "mlp code": lambda _: (llama.LlamaMLP, "forward", doubled(llama.LlamaMLP.forward)),
    "linear code": lambda _: (qbackends.Linear, "forward", doubled(qbackends.Linear.forward)),
    "kernel code": lambda _: (CpuLinear, "matmul", doubled(CpuLinear.matmul)),
    "attention code": lambda _: (
        llama.LlamaAttention,
        "forward",
        lambda self, hidden_states, **_: (hidden_states, None),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_applies(monkeypatch, change):
    model = quantized()
    plain, before = unfused(model), decoded(model)
    changes = [CHANGES[change](each.model.layers[0]) for each in (model, plain)]
    for arguments in changes:
        monkeypatch.setattr(*arguments)
    assert not torch.equal(decoded(model), before)
    assert torch.equal(decoded(model), decoded(plain))


SEEN = []


def logs(self, x):
    SEEN.append(x)
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def calls_twice(self, x):
    self.act_fn(x)
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def branches(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)) if x.any() else x


def writes(self, x):
    self.last = x
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def asks_the_type(self, x):
    if isinstance(x, torch.Tensor):
        return x
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def edits_in_place(self, x):
    y = self.act_fn(self.gate_proj(x))
    y *= self.up_proj(x)
    return self.down_proj(y)


def does_no_more(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def as_if_stock(function):
    """What a later transformers might hold."""
    return FunctionType(function.__code__.replace(co_filename=llama.__file__), vars(llama))


@pytest.mark.parametrize(
    "forward", [does_no_more, logs, calls_twice, branches, writes, asks_the_type, edits_in_place]
)
def test_code_that_does_anything_more_is_run(monkeypatch, forward):
    model = quantized()
    assert products(model) == 8
    monkeypatch.setattr(llama, "SEEN", SEEN, raising=False)
    monkeypatch.setattr(llama.LlamaMLP, "forward", as_if_stock(forward))
    assert products(model) == (8 if forward is does_no_more else 4)
    assert all(type(x) is torch.Tensor for x in SEEN)


def test_a_patch_is_run_even_where_a_stand_in_would_not_notice(monkeypatch):
    model = quantized()
    target, seen = model.model.layers[0].mlp, []

    def forward(self, x, target=target, seen=seen):
        if self is target:
            seen.append(x)
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))

    moved = FunctionType(forward.__code__, vars(llama), None, forward.__defaults__)
    for patch in (forward, moved):
        monkeypatch.setattr(llama.LlamaMLP, "forward", patch)
        decoded(model)
    assert [type(x) for x in seen] == [torch.Tensor] * 6


def test_inspect_finds_a_fused_module_s_own_code():
    block = quantized().model.layers[0]
    for module in (block, block.self_attn, block.input_layernorm):
        assert inspect.getmodule(type(module)) is llama
        original = getattr(llama, type(module).__name__)
        assert inspect.getsource(type(module)) == inspect.getsource(original)


def test_what_a_cache_writes_into_the_options_reaches_attention(monkeypatch):
    class Marking(transformers.DynamicCache):
        def update(self, *args, kwargs):
            kwargs["mark"] = True
            return super().update(*args)

    def attention(*args, mark=False, **kwargs):
        marks.append(mark)
        return llama.eager_attention_forward(*args, **kwargs)

    if "kwargs=kwargs" not in inspect.getsource(llama.LlamaAttention):
        pytest.skip("this transformers does not give a cache the options")
    monkeypatch.setitem(llama.ALL_ATTENTION_FUNCTIONS, "sdpa", attention)
    model, marks = quantized(), []
    with torch.no_grad():
        calls = native_calls(lambda: model(token_ids(1, 1), None, None, Marking()))
    assert (calls.count(native.fused_matmuls), marks) == (8, [True, True])


def test_a_failing_backend_is_replaced_in_the_middle_of_a_block(monkeypatch):
    model = quantized()
    decoded(model)
    broken = model.model.layers[0].mlp.down_proj
    weight = broken.kernel.unpack()
    monkeypatch.setattr(broken.kernel, "unpack", lambda: weight)
    broken.kernel.packed = broken.kernel.packed[:1]
    with pytest.warns(qbackends.QuantWarning, match="has taken over"), torch.no_grad():
        found = model(token_ids(2, 1)).logits
    assert broken.backend != "cpu"
    with torch.no_grad(), broken.register_forward_hook(lambda *_: None):
        assert torch.equal(found, model(token_ids(2, 1)).logits)


def test_a_wrong_projection_fails_its_trial():
    class Forgetful(CpuLinear):
        @staticmethod
        def fused_matmuls(kernels, x, *, plus, **steps):
            return CpuLinear.fused_matmuls(kernels, x, **steps)

    with pytest.raises(qbackends.BackendError, match=r"fused_matmuls\(\) does not give"):
        qbackends.apply(tiny(), backend=Forgetful)


def test_gradients_and_checkpointing_use_the_block_s_own_code():
    model, calls = quantized().train(), []
    plain = unfused(model)
    for each in (model, plain):
        each(token_ids(2, 1)).logits.sum().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)
    model.gradient_checkpointing_enable()
    model.model.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(1))
    model(token_ids(), use_cache=False).logits.sum().backward()
    assert len(calls) == 2


@pytest.mark.parametrize("start", [tiny, quantized])
def test_a_block_with_a_wrapped_forward_still_checkpoints(start):
    model, calls = start(), []
    add_hook_to_module(model.model.layers[0], ModelHook())
    qbackends.apply(model, "int4").train().gradient_checkpointing_enable()
    model.model.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(1))
    model(token_ids(), use_cache=False).logits.sum().backward()
    assert len(calls) == 2


def test_callers_that_start_together_get_their_own_results():
    model, batches = quantized(), [1, 2, 3] * 2
    with ThreadPoolExecutor(len(batches)) as pool:
        found = list(pool.map(lambda batch: decoded(model, batch), batches))
    for batch, logits in zip(batches, found, strict=True):
        assert torch.equal(logits, decoded(unfused(model), batch))


def test_a_used_model_copies_and_pickles():
    model = quantized()
    before = decoded(model)
    assert products(copy.deepcopy(model)) == 8
    assert torch.equal(decoded(pickle.loads(pickle.dumps(model))), before)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_what_leaves_a_used_model_is_freed(no_collector):
    model = quantized()
    gc.collect()
    decoded(model)
    block = model.model.layers[0]
    gone = weakref.ref(block.mlp.up_proj.kernel)
    model.bfloat16()
    assert gone() is None

    with block.mlp.up_proj.register_forward_hook(hook := lambda *_: None):
        decoded(model)
    gone, hook = weakref.ref(hook), None
    assert gone() is None

    decoded(model)
    gone, block.mlp = weakref.ref(block.mlp), model.model.layers[1].mlp
    decoded(model, batch=1)
    assert gone() is None

    gone = [weakref.ref(module) for module in block.modules()]
    del model.model.layers, block
    assert not any(reference() is not None for reference in gone)
