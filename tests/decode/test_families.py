"""Each family on the decoder gives what its own code gives."""

import pytest
import torch

import qbackends
from decoding import fed, generate, quantized, steps
from helpers import distance, own_code, tiny, token_ids
from qbackends.decode.families import FAMILIES

MIXED = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
QWEN = {"use_sliding_window": True, "head_dim": 16, **MIXED}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 20, "final_logit_softcapping": 2.0, **MIXED}
CASES = [
    ("llama", {}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "head_dim": 24}),
    ("llama", {"tie_word_embeddings": True, "attn_implementation": "eager", "hidden_act": "relu"}),
    ("mistral", {"sliding_window": 9}),
    ("ministral", {"head_dim": 16, **MIXED}),
    ("mixtral", {"num_local_experts": 4, "sliding_window": 135}),
    ("smollm3", {"no_rope_layers": [1, 0], **QWEN}),
    ("qwen2", QWEN),
    ("qwen3", QWEN),
    ("qwen3_moe", {"norm_topk_prob": True, **MOE}),
    ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0], **MOE}),
    ("granite", {"residual_multiplier": 0.5, "embedding_multiplier": 3.0, "logits_scaling": 2.0}),
    ("gemma", {"head_dim": 16}),
    ("gemma2", {"attn_logit_softcapping": 0.5, "attn_implementation": "eager", **GEMMA}),
    ("gemma3_text", GEMMA),
    ("phi3", {"sliding_window": 9, "partial_rotary_factor": 0.75}),
    ("glm", {"head_dim": 16}),
    ("glm4", {"head_dim": 16}),
    ("gpt_neox", {}),
    ("gpt_neox", {"use_parallel_residual": False, "hidden_act": "gelu_new"}),
]
SCALINGS = [
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "dynamic", "factor": 3.0},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
    {
        **{"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 16},
        **{"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    {
        **{"rope_type": "longrope", "factor": 4.0, "original_max_position_embeddings": 16},
        **{"short_factor": [1.0] * 8, "long_factor": [1.0 + i for i in range(8)]},
    },
]


def row_errors(found, wanted):
    return (found.float() - wanted.float()).norm(dim=-1) / wanted.float().norm(dim=-1)


def agrees(model, sizes, limit, share=1.0):
    ids = token_ids(2, sum(sizes))
    with steps(model) as seen:
        found = fed(model, ids, sizes)
    assert sum(len(run.x) for runs in seen for run in runs) == ids.numel()
    assert row_errors(found, fed(own_code(model), ids, sizes)).quantile(share) < limit


def test_every_declared_family_has_a_case():
    assert {type(tiny(name, **changes)).__name__ for name, changes in CASES} == FAMILIES.keys()


@pytest.mark.parametrize(("family", "changes"), CASES)
def test_it_agrees_with_the_model_s_own_code_past_windows_and_pages(family, changes):
    model = quantized(family, **changes)
    has_ties = family in ("mixtral", "qwen3_moe")  # a near tie may pick another expert
    agrees(model, [5, 1, 150, 1, 3], 0.004, 0.97 if has_ties else 1)
    ids = token_ids(1, 12)
    with steps(model) as seen:
        tokens = generate(model, ids, 12)
    assert len(seen) == 12
    assert qbackends.report(model).decoding == "the cpu decoder"
    assert torch.equal(tokens, generate(own_code(model), ids, 12))


@pytest.mark.parametrize(("family", "changes"), CASES)
def test_our_loop_samples_from_the_logits_that_forward_gives(family, changes, monkeypatch):
    from qbackends.decode.sampling import Sampler

    model, ids = quantized(family, "int4", torch.bfloat16, **changes), token_ids(1, 12)
    seen, choose = [], Sampler.choose
    monkeypatch.setattr(
        Sampler, "choose", lambda s, x, *a: seen.append(x.copy()) or choose(s, x, *a)
    )
    generate(model, ids, 3)
    wanted = generate(model, ids, 3, return_dict_in_generate=True, output_logits=True).logits
    assert torch.equal(torch.stack(list(map(torch.from_numpy, seen))), torch.cat(wanted))


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
def test_each_kind_of_rotary_scaling(scaling):
    settings = {"rope_theta": 100.0, **scaling}
    model = quantized(rope_parameters=settings, max_position_embeddings=64)
    agrees(model, [10, 1, 20, 1, 40, 1, 1], 0.004)
    ids = token_ids(1, 12)
    assert torch.equal(generate(model, ids, 60), generate(own_code(model), ids, 60))


def test_phi_3_starts_again_where_its_frequencies_change():
    scaling = {"rope_theta": 100.0, **SCALINGS[-1]}
    model = quantized(
        "phi3",
        rope_parameters=scaling,
        original_max_position_embeddings=16,
        max_position_embeddings=64,
    )
    for length in (12, 16, 17):
        ids = token_ids(1, length)
        assert torch.equal(generate(model, ids, 10), generate(own_code(model), ids, 10))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "scheme",
    [
        *("int8-g32", "int4", "int3-g32", "int2-g32", "nf4", "fp4", "int5", "q4_1"),
        *("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs", "mxfp4", "nvfp4", "fp8"),
    ],
)
def test_every_scheme_and_dtype(scheme, dtype):
    agrees(quantized(scheme=scheme, dtype=dtype), [9, 1, 2], 0.06)


def test_act_order_float_layers_and_a_float_head():
    options = {"calibration": token_ids(8, 32), "skip": "layers.0.self_attn.v_proj", "head": None}
    model = quantized(scheme="int8-g32", options=options)
    for name in ("self_attn.q_proj", "self_attn.k_proj", "mlp.down_proj"):
        layer = model.model.layers[1].get_submodule(name)
        layer.perm = torch.randperm(layer.in_features)
    agrees(model, [9, 1, 2], 0.004)
    ids = token_ids(1)
    assert torch.equal(generate(model, ids), generate(own_code(model), ids))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values_beyond_float16_stay_finite(dtype):
    model = tiny().to(dtype)
    for block in model.model.layers:
        block.self_attn.v_proj.weight.data *= 2**20
        block.self_attn.o_proj.weight.data /= 2**20
    qbackends.apply(model, "int8")
    ids = token_ids()
    with steps(model) as seen:
        found = fed(model, ids, [6, 1])
    assert seen
    assert distance(found, fed(own_code(model), ids, [6, 1])) < 0.03


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: qbackends.apply(tiny("gpt2")), "no decoder knows GPT2LMHeadModel"),
        (lambda: qbackends.apply(tiny(), backend="reference"), "layers on reference"),
        (lambda: quantized(hidden_act="tanh"), "its activation is a torch.nn"),
        (lambda: quantized(attention_dropout=0.1).train(), "call model.eval()"),
        (lambda: quantized("gemma3_text", use_bidirectional_attention=True), "not causal"),
    ],
)
def test_any_other_model_runs_its_own_code_and_says_why(build, words):
    model = build()
    with steps(model) as seen:
        generate(model, token_ids())
    assert not seen
    assert f"Decoding: {qbackends.report(model).decoding}." in repr(qbackends.report(model))
    assert "the model's own code" in qbackends.report(model).decoding
    assert words in qbackends.report(model).decoding
