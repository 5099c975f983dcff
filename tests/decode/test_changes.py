"""Hooks, patches, adapters and edits take effect at once, and a model stays an ordinary object."""

import copy
import gc
import inspect
import pickle
import weakref
from functools import wraps

import numpy as np
import pytest
import torch
from torch import nn
from transformers import masking_utils
from transformers.models.llama import modeling_llama as llama

import qbackends
from decoding import fed, generate, quantized, steps
from helpers import distance, own_code, tiny, token_ids
from qbackends import registry
from qbackends_cpu import CpuLinear
from qbackends_cpu.decoder import CpuDecoder


def decoded(model):
    return fed(model, token_ids(), [5, 1, 1])


def doubled(function):
    return wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_every_hook_sees_every_token(register):
    model, seen = quantized(num_hidden_layers=1), []
    before = generate(model, token_ids(), 3)
    for module in model.modules():
        if not isinstance(module, qbackends.QuantLinear | nn.ModuleList):
            with getattr(module, register)(lambda module, *_: seen.append(module)):
                assert torch.equal(generate(model, token_ids(), 3), before)
            assert seen.count(module) == 3, module
    with steps(model) as taken:
        generate(model, token_ids(), 3)
    assert len(taken) == 3
    seen.clear()
    register = getattr(nn.modules.module, register.replace("_", "_module_", 1))
    with register(lambda module, *_: seen.append(module)):
        generate(model, token_ids(), 3)
    assert seen.count(model.model.layers[0].mlp.up_proj) == seen.count(model) == 3


def own_token_only(**options):
    return masking_utils.sdpa_mask(
        **options | {"mask_function": lambda b, h, q, k: q == k, "allow_is_causal_skip": False}
    )


SDPA, MASKS = nn.functional.scaled_dot_product_attention, masking_utils.AttentionMaskInterface
CHANGES = {
    "scaling": lambda block: (block.self_attn, "scaling", 1.0),
    "epsilon": lambda block: (block.input_layernorm, "variance_epsilon", 1.0),
    "norm weight": lambda block: (block.input_layernorm, "weight", nn.Parameter(torch.ones(64))),
    "norm data": lambda block: (block.input_layernorm.weight, "data", torch.ones(64)),
    "bias": lambda block: (block.mlp.down_proj, "bias", nn.Parameter(torch.ones(64))),
    "activation": lambda block: (block.mlp, "act_fn", nn.Tanh()),
    "layer": lambda block: (block.self_attn, "o_proj", block.self_attn.q_proj),
    "kernel": lambda block: (block.mlp.up_proj, "kernel", block.mlp.gate_proj.kernel),
    "column order": lambda block: (block.mlp.up_proj, "perm", torch.arange(64).flip(0)),
    "norm": lambda block: (block, "post_attention_layernorm", nn.Identity()),
    "depth": lambda block: (block.self_attn.config, "num_hidden_layers", 1),
    "own forward": lambda block: (block.mlp.up_proj, "forward", doubled(block.mlp.up_proj.forward)),
    "rotary code": lambda _: (llama, "rotate_half", lambda x: x),
    "norm code": lambda _: (llama.LlamaRMSNorm, "forward", doubled(llama.LlamaRMSNorm.forward)),
    "mlp code": lambda _: (llama.LlamaMLP, "forward", doubled(llama.LlamaMLP.forward)),
    "linear code": lambda _: (qbackends.Linear, "forward", doubled(qbackends.Linear.forward)),
    "kernel code": lambda _: (CpuLinear, "matmul", doubled(CpuLinear.matmul)),
    "sdpa": lambda _: (nn.functional, "scaled_dot_product_attention", doubled(SDPA)),
    "mask": lambda _: (MASKS, "_global_mapping", {**MASKS._global_mapping, "sdpa": own_token_only}),
    "attention code": lambda _: (
        llama.LlamaAttention,
        "forward",
        lambda self, hidden_states, **_: (hidden_states, None),
    ),
}


@pytest.mark.filterwarnings("error::qbackends.QuantWarning")
@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_applies(monkeypatch, change):
    model = quantized()
    plain, before = own_code(model), decoded(model)
    for arguments in [CHANGES[change](each.model.layers[0]) for each in (model, plain)]:
        monkeypatch.setattr(*arguments)
    assert distance(decoded(model), before) > 0.02
    assert distance(decoded(model), decoded(plain)) < 0.004
    assert torch.equal(generate(model, token_ids()), generate(plain, token_ids()))


def test_edits_in_place_apply_on_the_decoder():
    model = quantized()
    plain, before = own_code(model), decoded(model)
    for each in (model, plain):
        each.model.norm.weight.data[:32] = 0
        each.model.rotary_emb.inv_freq.mul_(2)
        each.model.layers[0].mlp.up_proj.weight.data.mul_(2)
        each.share_memory()
    with steps(model) as seen:
        assert distance(decoded(model), decoded(plain)) < 0.004 < distance(decoded(model), before)
    assert len(seen) == 6


def test_a_float_weight_that_is_transposed_in_its_own_memory():
    model = quantized(options={"skip": "o_proj"})
    before = decoded(model)
    weight = model.model.layers[0].self_attn.o_proj.weight
    weight.data = weight.data.T
    assert distance(decoded(model), decoded(own_code(model))) < 0.004
    assert distance(decoded(model), before) > 0.02


@pytest.mark.parametrize("extra", [np.ones(3), object(), float("nan"), {"in": [torch.ones(2)]}])
def test_anything_may_be_kept_on_the_config(extra):
    model = quantized()
    model.config.extra = extra
    assert model.model.session() is model.model.session()
    with steps(model) as seen:
        decoded(model)
    assert len(seen) == 3


@pytest.mark.parametrize("mode", [lambda: torch.autocast("cpu"), lambda: torch.device("cpu")])
def test_a_report_in_a_torch_mode_does_not_decide_later_calls(mode):
    model = quantized()
    with mode():
        assert "own code, while" in qbackends.report(model).decoding
    assert qbackends.report(model).decoding == "the cpu decoder"


def test_applying_to_the_body_alone_keeps_the_decoder():
    model = quantized()
    qbackends.apply(model.model)
    assert qbackends.report(model).decoding == "the cpu decoder"
    qbackends.dequantize(model.model)
    assert distance(decoded(model), decoded(own_code(model))) < 0.004


def test_other_people_s_loops_and_wrappers_get_the_model_itself(monkeypatch):
    model = quantized()
    assert generate(model, token_ids(), custom_generate=lambda given, *_, **__: given) is model
    monkeypatch.setattr(type(model), "generate", lambda self, *_, **__: self)
    assert generate(model, token_ids()) is model


@pytest.mark.parametrize("name", ["forward", "prepare_inputs_for_generation"])
def test_a_patch_of_what_our_loop_replaces_is_called(monkeypatch, name):
    model, calls = quantized(), []
    before, real = generate(model, token_ids()), getattr(type(model), name)
    patch = wraps(real)(lambda *args, **kwargs: calls.append(1) or real(*args, **kwargs))
    monkeypatch.setattr(type(model), name, patch)
    assert torch.equal(generate(model, token_ids()), before)
    assert len(calls) == 6


def test_an_adapter_applies_and_the_decoder_returns_when_it_is_merged():
    peft = pytest.importorskip("peft")
    model = quantized()
    before = decoded(model)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    adapted = peft.get_peft_model(model, config).eval()
    assert distance(decoded(adapted), before) > 0.02
    assert "peft" in qbackends.report(adapted).decoding
    tokens = adapted.generate(input_ids=token_ids(), max_new_tokens=4, do_sample=False)
    assert torch.equal(tokens, generate(own_code(model), token_ids(), 4))
    wanted, merged = decoded(adapted), adapted.merge_and_unload()
    with steps(merged) as seen:
        assert distance(decoded(merged), wanted) < 0.03
    assert seen


def test_gradients_go_through_the_model_s_own_code():
    model = quantized()
    plain = own_code(model)
    for each in (model, plain):
        fed.__wrapped__(each, token_ids(), [6, 1]).sum().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)


def test_a_wrong_decoder_fails_its_trial_and_is_not_used(monkeypatch):
    class Unrotated(CpuDecoder):
        def step(self, runs, logits):
            return super().step([run._replace(position=0) for run in runs], logits)

    monkeypatch.setitem(registry.discover().decoders, "cpu", Unrotated)
    model = quantized()
    with pytest.warns(qbackends.QuantWarning, match="failed its trial: the keys of block 0"):
        assert torch.equal(decoded(model), decoded(own_code(model)))


def test_the_switch_and_other_backends_leave_the_model_alone(monkeypatch):
    model = quantized()
    qbackends.apply(model, backend="reference")
    assert type(model.model) is llama.LlamaModel
    assert "generate" not in vars(model)
    assert type(qbackends.dequantize(quantized()).model) is llama.LlamaModel
    monkeypatch.setenv("QBACKENDS_FUSE", "0")
    model = quantized()
    assert "QBACKENDS_FUSE" in qbackends.report(model).decoding
    assert type(model.model) is llama.LlamaModel


def test_the_model_keeps_its_class_and_signatures():
    model, plain = quantized(), tiny()
    assert type(model) is type(plain)
    assert isinstance(model.model, llama.LlamaModel)
    assert inspect.getsource(type(model.model)) == inspect.getsource(llama.LlamaModel)
    assert inspect.signature(model.generate) == inspect.signature(plain.generate)
    assert inspect.signature(model.model.forward) == inspect.signature(plain.model.forward)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_used_model_has_a_decoder_of_its_own(duplicate):
    model = quantized()
    before = generate(model, token_ids())
    twin = duplicate(model)
    model.model.norm.weight.data.neg_()
    with steps(twin) as seen:
        assert torch.equal(generate(twin, token_ids()), before)
    assert len(seen) == 6


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_a_used_model_and_its_old_weights_are_freed_at_once(no_collector):
    model = quantized()
    gc.collect()
    output = generate(model, token_ids(), return_dict_in_generate=True)
    gone = weakref.ref(model.model.layers[0].mlp.up_proj.kernel)
    model.bfloat16()
    assert gone() is None
    generate(model, token_ids())
    gone = [weakref.ref(module) for module in model.modules()]
    del model
    assert not any(reference() is not None for reference in gone)
    assert output.sequences.shape == (2, 13)


def test_generate_outlives_the_name_of_its_model():
    wanted = generate(quantized(), token_ids())
    method = quantized().generate
    gc.collect()
    assert torch.equal(method(token_ids(), max_new_tokens=6, do_sample=False), wanted)
