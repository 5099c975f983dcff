import copy
import gc
import warnings
import weakref

import pytest
import torch
from torch import nn

import qbackends
from qbackends import CalibrationError, QuantWarning
from qbackends.calibration import statistics
from qbackends.calibration.data import batches, sources
from qbackends.calibration.journal import Journal
from qbackends.calibration.sequential import Scheduler
from qbackends.model.plan import make_plan
from qbackends_methods import Gptq


def quantize(model, calibration=None, scheme="int3-g32", **options):
    return qbackends.apply(model, scheme, calibration=calibration, backend="reference", **options)


@torch.no_grad()
def logits(model, ids):
    more = {"decoder_input_ids": ids} if getattr(model.config, "is_encoder_decoder", 0) else {}
    return model(input_ids=ids, **more).logits.float()


@pytest.mark.filterwarnings("error::qbackends.QuantWarning")
@pytest.mark.parametrize(
    "family", ["llama", "tied", "gpt2", "neox", "opt", "gemma2", "mixtral", "bert", "albert", "t5"]
)
def test_any_architecture_beats_rounding_on_fresh_data(tiny, tokens, family):
    fresh = tokens(8, seed=1)
    exact = logits(tiny(family), fresh)
    calibrated, rounded = quantize(tiny(family), tokens(48)), quantize(tiny(family))
    loss, plain = ((logits(m, fresh) - exact).square().mean() for m in (calibrated, rounded))
    assert loss < 0.7 * plain
    assert not any("forward" in vars(module) for module in calibrated.modules())


@pytest.mark.parametrize(
    ("family", "writers"),
    [
        ("llama", {"self_attn.o_proj", "mlp.down_proj"}),
        ("gpt2", {"attn.c_proj", "mlp.c_proj"}),
        ("neox", {"attention.dense", "mlp.dense_4h_to_h"}),
        ("opt", {"self_attn.out_proj", "fc2"}),
        ("mixtral", {"self_attn.o_proj"}),
        ("gemma2", set()),  # a norm stands between each layer and the stream
        ("bert", set()),
    ],
)
def test_probing_finds_the_layers_that_write_to_the_residual_stream(tiny, tokens, family, writers):
    model = tiny(family, num_hidden_layers=2)
    scheduler = Scheduler(model, make_plan(model, "int8").targets, Gptq(), Journal(None, ()), None)
    found = batches.join(sources.samples(model, tokens(4), None, None, None))
    with torch.no_grad(), scheduler.running(found, torch.device("cpu")) as steps:
        list(steps)
    assert list(scheduler.residual_layers.values()) == [writers]


def test_layers_that_share_an_input_share_a_hessian(tiny, tokens, monkeypatch):
    summed, collect = [], statistics.collect
    monkeypatch.setattr(statistics, "collect", lambda *a: summed.append(a[0].name) or collect(*a))
    quantize(tiny(num_hidden_layers=1), tokens(4))
    names = [name.split(".")[-1] for name in summed]
    assert names == ["q_proj", "o_proj", "gate_proj", "down_proj", "lm_head"]


class Backwards(nn.Module):
    """Runs its layers in another order than it declares them, and writes into their input."""

    def __init__(self):
        super().__init__()
        self.last, self.second, self.first = nn.Linear(32, 8), nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        y = self.first(x)
        x[:, :16] *= 100
        return self.last(y + self.second(x))


def test_order_and_inputs_come_from_the_forward_pass(monkeypatch):
    seen, collect = {}, statistics.collect
    monkeypatch.setattr(statistics, "collect", lambda *a: seen.setdefault(a[0].name, collect(*a)))
    x = torch.randn(300, 32)
    before = x.clone()
    quantize(Backwards(), [x])
    assert list(seen) == ["first", "second", "last"]
    assert seen["second"].gram[0, 0] > 1000 * seen["first"].gram[0, 0]
    assert torch.equal(x, before)


@pytest.mark.parametrize("family", ["gpt2", "t5"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_not_data(tiny, tokens, same_weights, family, side):
    rows = [row[: 20 + 7 * (i % 3)] for i, row in enumerate(tokens(12))]
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=0, padding_side=side)
    padded = {"input_ids": ids.masked_fill(ids == 0, 77), "attention_mask": (ids != 0).long()}
    assert same_weights(quantize(tiny(family), [padded]), quantize(tiny(family), rows))


def test_padding_that_cannot_be_cut_off_is_masked(tiny, same_weights):
    embeds, mask = torch.randn(8, 32, 64), (torch.arange(32) < 20).long().expand(8, 32)
    results = [
        quantize(tiny(), [{"inputs_embeds": x, "attention_mask": mask}], head=None)
        for x in (embeds, embeds.masked_fill(mask[..., None] == 0, 3))
    ]
    assert same_weights(*results)


def test_an_expert_with_no_token_is_rounded_with_a_notice(tiny):
    def build():
        return tiny("mixtral", num_hidden_layers=1)

    with pytest.warns(QuantWarning, match=r"No calibration token reached .*experts\.\d") as caught:
        model = quantize(build(), torch.full((4, 48), 9))
    rounded, notice = quantize(build()), " ".join(str(warning.message) for warning in caught)
    idle = [name for name, _ in model.named_modules() if repr(name) in notice]
    assert len(idle) == 4
    for name in idle:
        assert torch.equal(*(m.get_submodule(name).dequantize() for m in (model, rounded)))


def test_a_model_that_reads_a_weight_itself_is_calibrated_around_it(tiny, tokens):
    exact = logits(tiny("mamba"), tokens(2, seed=1))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No calibration token reached '[^ ]*dt_proj")
        model = quantize(tiny("mamba"), tokens(16, 16), "int8")
    assert (logits(model, tokens(2, seed=1)) - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(tiny, tokens, dtype):
    exact = logits(tiny(), tokens(4, seed=1))
    models = quantize(tiny().to(dtype), tokens()), quantize(tiny().to(dtype))
    loss, plain = ((logits(m, tokens(4, seed=1)) - exact).square().mean() for m in models)
    assert loss < 0.8 * plain


def test_inf_in_the_data_names_the_layer_and_changes_nothing(same_weights):
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8))
    original, x = copy.deepcopy(model), torch.randn(100, 32)
    x[17, 3] = torch.inf
    with pytest.raises(CalibrationError, match=r"layer '0' hold NaN or inf"):
        quantize(model, [x])
    assert same_weights(model, original)


def test_an_overflow_deep_in_the_model_changes_nothing(tiny, tokens, same_weights):
    model = tiny()
    model.model.layers[2].input_layernorm.weight.data[0] = torch.inf
    original = copy.deepcopy(model)
    with pytest.raises(CalibrationError, match=r"layers\.2\.self_attn\.q_proj"):
        quantize(model, tokens())
    assert same_weights(model, original)
    assert not any("forward" in vars(module) for module in model.modules())


def test_inputs_that_the_model_rejects_are_named():
    with pytest.raises(CalibrationError, match=r"\[100, 31\]"):
        quantize(nn.Sequential(nn.Linear(32, 8)), [torch.randn(100, 31)])


def test_dropout_the_global_generator_and_inference_mode_play_no_part(tiny, tokens, same_weights):
    training, state = tiny("gpt2").train(), torch.get_rng_state()
    with torch.inference_mode():
        quantize(training, tokens(8))
    assert torch.equal(state, torch.get_rng_state())
    assert all(module.training for module in training.modules())
    assert same_weights(training, quantize(tiny("gpt2"), tokens(8)))


def test_float_weights_are_freed_without_the_garbage_collector(tiny, tokens):
    model = tiny()
    weight = weakref.ref(model.model.layers[1].mlp.up_proj.weight)
    gc.disable()
    try:
        quantize(model, tokens(4))
        assert weight() is None
    finally:
        gc.enable()


def test_a_model_calibrates_on_its_own_text(tiny):
    fresh = torch.randint(264, (4, 24))
    exact, state = logits(tiny(), fresh), torch.get_rng_state()
    model = tiny(max_position_embeddings=24)
    settings = model.generation_config
    quantize(model, "self")
    assert torch.equal(state, torch.get_rng_state())
    assert model.generation_config is settings
    loss, plain = ((logits(m, fresh) - exact).square().mean() for m in (model, quantize(tiny())))
    assert loss < 0.8 * plain


@pytest.mark.parametrize("family", ["t5", "bert"])
def test_only_a_causal_model_can_write_its_own_text(tiny, family):
    with pytest.raises(CalibrationError, match="causal language model"):
        quantize(tiny(family), "self")


def stack():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, 8))


def test_the_callers_autocast_plays_no_part(same_weights):
    x = list(torch.randn(3, 100, 32))
    with torch.autocast("cpu"):
        inside = quantize(stack(), x)
    assert same_weights(inside, quantize(stack(), x))


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad, torch.autocast])
def test_a_mode_that_the_forward_sets_stays_inside_its_pass(mode):
    def state():
        on = (torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu"))
        return (*on, torch.is_grad_enabled())

    class Modal(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.states = stack(), set()

        def forward(self, x):
            with mode("cpu") if mode is torch.autocast else mode():
                x = self.layers[:3](x)
                self.states.add(("inside", state()))
            self.states.add(("after", state()))
            return self.layers[3](x.float().clone())

    x, before = list(torch.randn(3, 100, 32)), state()
    with torch.no_grad():
        exact = (plain := Modal())(x[0])
    model = quantize(Modal(), x, "int8")
    assert state() == before
    assert model.states == plain.states
    with torch.no_grad():
        assert (model(x[0]) - exact).norm() < 0.03 * exact.norm()


def test_an_offloaded_model_gets_the_same_weights(tiny, tokens):
    from accelerate import cpu_offload

    models = [tiny(num_hidden_layers=2, mlp_bias=True) for _ in range(2)]
    for model in models:
        model.model.layers[0].mlp.up_proj.bias.data.fill_(0.5)
    cpu_offload(models[0], "cpu")
    torch.testing.assert_close(*(logits(quantize(m, tokens(4)), tokens(2, seed=1)) for m in models))
