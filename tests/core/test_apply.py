import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from transformers.models.falcon.modeling_falcon import FalconLinear
from transformers.pytorch_utils import Conv1D

import qbackends
from helpers import distance, layers, logits, tiny, token_ids
from qbackends_methods import rounding


def reasons(model):
    return {row.name: row.reason for row in qbackends.report(model).layers if row.scheme is None}


def test_it_quantizes_in_place_and_leaves_the_random_state_alone():
    model = tiny()
    expected, state = logits(model), torch.get_rng_state()
    assert qbackends.apply(model) is model
    assert torch.equal(torch.get_rng_state(), state)
    assert len(layers(model)) == 15
    assert {(str(m.scheme), m.backend) for m in layers(model).values()} == {("int8", "cpu")}
    assert 0 < distance(logits(model), expected) < 0.03
    assert list(reasons(model)) == ["model.embed_tokens"]


def test_the_report_counts_real_bytes():
    model = nn.Sequential(nn.Linear(128, 64, bias=False), nn.Linear(64, 8, bias=False))
    report = qbackends.report(qbackends.apply(model, "int4", skip="1", backend="reference"))
    assert report.float_nbytes == 4 * (128 * 64 + 64 * 8)
    assert report.nbytes == 128 * 64 // 2 + 64 * 3 + 4 * 64 * 8
    assert "int4-g128  reference" in str(report)
    assert "skip='1'" in str(report)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_tied_embedding_reads_the_head_and_the_float_table_is_gone(family):
    model = tiny(family, tie_word_embeddings=True)
    embedded, table = (
        model.model.embed_tokens(token_ids()).detach(),
        weakref.ref(model.lm_head.weight),
    )
    qbackends.apply(model, "int4")
    gc.collect()
    assert table() is None
    assert str(model.lm_head.scheme) == "int8"
    assert 0 < distance(model.model.embed_tokens(token_ids()), embedded) < 0.01
    expected = logits(model)
    model.tie_weights()
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.get_input_embeddings().weight is twin.lm_head.weight
        assert torch.equal(logits(twin), expected)
    assert [key for key in model.state_dict() if "packed" in key and "layers" not in key] == [
        "lm_head.packed"
    ]
    assert "embed_tokens.packed" in model.model.state_dict()
    model.model.bfloat16()
    assert model.model(token_ids()).last_hidden_state.dtype == torch.bfloat16


@pytest.mark.parametrize("bad", [-1, 96])
def test_an_id_outside_a_tied_embedding_is_an_index_error(bad):
    model = qbackends.apply(tiny(tie_word_embeddings=True))
    with pytest.raises(IndexError, match=f"id {bad} is outside"):
        model(torch.tensor([[3, bad]]))
    assert model.lm_head.backend == "cpu"


def test_a_state_dict_restores_a_tied_model():
    model, other = (qbackends.apply(tiny(tie_word_embeddings=True), s) for s in ("int4", "int8"))
    other.lm_head.weight.zero_()
    other.load_state_dict(model.state_dict())
    assert torch.equal(logits(other), logits(model))


def test_head_skip_and_a_scheme_function():
    model = tiny(tie_word_embeddings=True)

    def scheme(name, module):
        return {"q_proj": "int3-g32", "k_proj": None}.get(name.rpartition(".")[2], "int4")

    with pytest.warns(qbackends.QuantWarning, match="skip='proj' matches no module"):
        qbackends.apply(model, scheme, head=None, skip=["layers.0", "[ou]*_proj", "proj"])
    assert {
        name.removeprefix("model.layers."): str(m.scheme) for name, m in layers(model).items()
    } == {
        "1.self_attn.q_proj": "int3-g32",
        "1.self_attn.v_proj": "int4-g64",
        "1.mlp.gate_proj": "int4-g64",
        "1.mlp.down_proj": "int4-g128",
    }
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert reasons(model)["lm_head"] == "head=None"


def test_routers_stay_float_whatever_the_user_skips():
    names = ("gate", "router", "experts", "mine")
    model = nn.ModuleDict({"moe": nn.ModuleDict({name: nn.Linear(8, 8) for name in names})})
    model["gate"] = nn.Linear(8, 8)
    assert set(layers(qbackends.apply(model, skip=["mine"]))) == {"moe.experts", "gate"}


def test_a_square_conv1d_is_not_transposed():
    model, x = nn.Sequential(Conv1D(64, 64)), torch.randn(3, 64)
    expected = model(x)
    assert 0 < distance(qbackends.apply(model)(x), expected) < 0.02


def test_only_subclasses_that_act_like_a_linear_are_taken():
    class Plain(nn.Linear):
        pass

    class Clamps(nn.Linear):
        def forward(self, x):
            return super().forward(x).clamp(max=1e9)

    class Routes(nn.Linear):
        def forward(self, x):
            return super().forward(x).topk(2)

    model = nn.ModuleDict({c.__name__: c(8, 8) for c in (Plain, FalconLinear, Clamps, Routes)})
    model["normed"] = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    assert set(layers(qbackends.apply(model))) == {"Plain", "FalconLinear"}
    assert "forward of its own" in reasons(model)["Clamps"]
    assert "parametrization" in reasons(model)["normed"]


def test_modules_that_read_a_childs_weight_stay_right():
    model, x = (
        nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval(),
        torch.randn(2, 5, 64),
    )
    with torch.no_grad():
        expected = model(x)
        assert 0 < distance(qbackends.apply(model)(x), expected) < 0.01


def test_a_shared_layer_stays_shared_and_a_bare_one_changes_in_place():
    shared = nn.Linear(8, 8)
    model = qbackends.apply(nn.Sequential(shared, nn.ReLU(), shared))
    assert model[0] is model[2]
    assert isinstance(model[0], qbackends.Linear)
    assert qbackends.apply(shared) is shared
    assert torch.equal(shared(torch.ones(8)), model[0](torch.ones(8)))


def test_hooks_their_handles_and_the_training_flag_survive():
    model, seen = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8).eval()), []
    handle = model[0].register_forward_hook(lambda module, *_: seen.append(module))
    qbackends.apply(model)(torch.ones(8))
    handle.remove()
    model(torch.ones(8))
    assert seen == [model[0]]
    assert [layer.training for layer in model] == [True, False]


def test_float_weights_are_freed_as_it_goes(monkeypatch):
    model = tiny()
    weights = [weakref.ref(m.weight) for m in model.modules() if isinstance(m, nn.Linear)]
    alive, quantize = [], rounding.quantize

    def counting(*arguments):
        alive.append(sum(weight() is not None for weight in weights))
        return quantize(*arguments)

    monkeypatch.setattr(rounding, "quantize", counting)
    qbackends.apply(model)
    assert alive == list(range(15, 0, -1))


def test_a_second_call_does_no_harm():
    model = qbackends.apply(tiny(), "int4", skip="mlp", head=None)
    expected, before = logits(model), layers(model)
    qbackends.apply(model)
    with pytest.warns(qbackends.QuantWarning, match="already quantized"):
        qbackends.apply(model, "int2", skip="mlp")
    assert layers(model) == before
    assert torch.equal(logits(model), expected)
    weight = model.model.layers[0].self_attn.q_proj.dequantize()
    qbackends.apply(model, backend="reference")
    assert {layer.backend for layer in layers(model).values()} == {"reference"}
    assert torch.equal(model.model.layers[0].self_attn.q_proj.dequantize(), weight)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_refusal_leaves_the_model_as_it_was(value, family):
    model = tiny(family)
    model.lm_head.weight.data[5, 5] = value
    before = list(model.modules())
    with pytest.raises(ValueError, match="'lm_head' holds NaN or inf"):
        qbackends.apply(model)
    assert list(model.modules()) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scheme": "int7"}, "int7"),
        ({"head": "tiny"}, "tiny"),
        ({"scheme": lambda name, module: "int9"}, "q_proj.*int9"),
        ({"skip": [3]}, "skip"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(qbackends.UsageError, match=message):
        qbackends.apply(tiny(), **arguments)


def test_things_that_are_not_loaded_models_are_refused():
    with pytest.raises(TypeError, match=r"qbackends\.load"):
        qbackends.apply("gpt2")
    with pytest.raises(qbackends.WeightError, match="meta device"):
        qbackends.apply(nn.Sequential(nn.Linear(8, 8, device="meta")))
    with pytest.warns(qbackends.QuantWarning, match="No layer was quantized"):
        qbackends.apply(nn.Conv2d(3, 3, 3))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_an_interrupted_call_leaves_a_usable_model_and_the_next_finishes(monkeypatch, family):
    settings = {"num_local_experts": 2}  # each token gets both, so rounding cannot reroute it
    model, calls, quantize = tiny(family, **settings), iter(range(6)), rounding.quantize
    expected = logits(model)

    def interrupted(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return quantize(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(rounding, "quantize", interrupted)
        with pytest.raises(KeyboardInterrupt):
            qbackends.apply(model)
    assert len(layers(model)) == 6
    assert distance(logits(model), expected) < 0.03
    whole = qbackends.apply(tiny(family, **settings))
    assert torch.equal(logits(qbackends.apply(model)), logits(whole))
