import copy
import subprocess
import sys
from pathlib import Path

import accelerate
import pytest
import torch
import transformers
from packaging.version import Version
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import qbackends
from qbackends import QuantConfig

SPLITS_EXPERTS = Version(transformers.__version__) >= Version("5.7")

FAMILIES = ["llama", "gemma", "neox", "gpt2", "mixtral", "gpt_oss", "t5", "bert"]


@pytest.mark.parametrize("family", FAMILIES)
def test_save_pretrained_reloads_both_ways(tiny, logits, tmp_path, family):
    model = qbackends.apply(tiny(family), "int4-g32")
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    for loaded in (qbackends.load(tmp_path), type(model).from_pretrained(tmp_path)):
        assert torch.equal(logits(loaded), logits(model))
        assert not loaded.training


@pytest.mark.parametrize("family", FAMILIES)
def test_quantization_config_equals_apply(tiny, logits, tmp_path, family):
    model = tiny(family)
    model.save_pretrained(tmp_path / "float")
    config = QuantConfig("int4-g32", skip="*.0" if family == "llama" else ())
    loaded = type(model).from_pretrained(tmp_path / "float", quantization_config=config)
    qbackends.apply(model, "int4-g32", skip=config.skip)
    assert qbackends.report(loaded) == qbackends.report(model)
    assert torch.equal(logits(loaded), logits(model))
    loaded.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(qbackends.load(tmp_path / "again")), logits(model))


def test_from_pretrained_keeps_its_options(saved):
    _, folder = saved("qbackends")
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager", "device_map": "auto"}
    loaded = AutoModelForCausalLM.from_pretrained(folder.path, **options)
    assert (loaded.dtype, loaded.config._attn_implementation) == (torch.bfloat16, "eager")
    assert loaded.config is loaded.model.config
    ids = loaded.generate(torch.tensor([[3, 4]]), min_new_tokens=2, max_new_tokens=2)
    assert ids.shape == (1, 4)
    assert copy.deepcopy(loaded).model.layers[0].mlp.up_proj.scheme.bits == 4


@pytest.mark.parametrize("device_map", [None, "auto"])
@pytest.mark.parametrize("is_float", [False, True])
def test_from_pretrained_builds_the_model_once(tiny, tmp_path, monkeypatch, is_float, device_map):
    model = tiny() if is_float else qbackends.apply(tiny())
    model.save_pretrained(tmp_path)
    built, build = [], type(model).__init__

    def counted(self, config):
        build(self, config)
        built.append(self.model.layers[0])

    monkeypatch.setattr(type(model), "__init__", counted)
    options = {"quantization_config": QuantConfig()} if is_float else {}
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map, **options)
    assert built == [loaded.model.layers[0]]
    assert isinstance(built[0].mlp.up_proj, qbackends.Linear)


@pytest.mark.parametrize("family", FAMILIES)
def test_from_pretrained_leaves_no_trace_of_hiding_the_skeleton(tiny, tmp_path, family):
    model = qbackends.apply(tiny(family))
    model.save_pretrained(tmp_path)
    ours, theirs = qbackends.load(tmp_path), type(model).from_pretrained(tmp_path)
    assert theirs.state_dict().keys() == ours.state_dict().keys()
    assert not any(tensor.is_meta for tensor in (*theirs.parameters(), *theirs.buffers()))
    assert [m.training for m in theirs.modules()] == [m.training for m in ours.modules()]
    assert "_resolve_parallel_plans" not in vars(theirs)
    for name in ("all_tied_weights_keys", "_keys_to_ignore_on_load_missing", "_no_split_modules"):
        assert getattr(theirs, name) == getattr(ours, name)


def test_from_pretrained_honours_the_arguments_of_the_model(tiny, tmp_path):
    model = qbackends.apply(transformers.BertModel(tiny("bert").config).eval())
    model.save_pretrained(tmp_path)
    loaded = transformers.BertModel.from_pretrained(tmp_path, add_pooling_layer=False)
    ids = torch.arange(3, 9)[None]
    assert loaded.pooler is None
    assert torch.equal(loaded(ids).last_hidden_state, model(ids).last_hidden_state)


def test_from_pretrained_honours_changes_to_the_config(saved):
    _, folder = saved("qbackends")
    with pytest.warns(qbackends.QuantWarning, match="no head"):
        model = AutoModelForSequenceClassification.from_pretrained(folder.path, num_labels=5)
    assert model.score.out_features == 5
    with pytest.raises(qbackends.CheckpointError, match="surplus"):
        AutoModelForCausalLM.from_pretrained(folder.path, num_hidden_layers=1)
    with pytest.raises(qbackends.CheckpointError, match="wrong shape"):
        AutoModelForCausalLM.from_pretrained(
            folder.path, vocab_size=100, ignore_mismatched_sizes=True
        )


def test_from_pretrained_refuses_a_missing_tensor(saved):
    _, folder = saved("qbackends")
    folder.change({"model.layers.1.mlp.up_proj.scales": None})
    with pytest.raises(qbackends.CheckpointError, match=r"up_proj\.scales' is missing"):
        AutoModelForCausalLM.from_pretrained(folder.path)


def test_a_new_head_stays_float_and_trainable(tiny, tmp_path):
    tiny().save_pretrained(tmp_path)
    model = AutoModelForSequenceClassification.from_pretrained(
        tmp_path, quantization_config=QuantConfig()
    )
    assert type(model.score) is torch.nn.Linear
    assert isinstance(model.model.layers[0].mlp.up_proj, qbackends.Linear)


def test_the_config_round_trips_and_refuses_early():
    config = QuantConfig(qbackends.Scheme(4, 32), backend=["cpu"], skip="mlp", head=None)
    assert QuantConfig.from_dict(config.to_dict()).to_dict() == config.to_dict()
    with pytest.raises(qbackends.UsageError, match="int7"):
        QuantConfig("int7")


_WITHOUT_US = """
import sys, transformers
for path in sys.argv[1:]:
    try:
        transformers.AutoModelForCausalLM.from_pretrained(path)
    except RuntimeError:
        continue
    sys.exit(f"{path} opened")
assert "qbackends" not in sys.modules
"""


def test_our_folders_fail_loudly_without_us(tiny, tmp_path):
    models = {
        "whole": qbackends.apply(tiny()),
        "head": qbackends.apply(tiny("gemma"), lambda name, module: None),
        "experts": qbackends.apply(tiny("gpt_oss"), skip="self_attn", head=None),
    }
    if not SPLITS_EXPERTS:
        del models["experts"]
    for name, model in models.items():
        model.save_pretrained(tmp_path / f"{name}-pretrained")
        qbackends.save(model, tmp_path / name, "qbackends")
    child = subprocess.run(
        [sys.executable, "-c", _WITHOUT_US, *tmp_path.iterdir()], capture_output=True, text=True
    )
    assert child.returncode == 0, child.stderr[-2000:]


@pytest.mark.skipif(SPLITS_EXPERTS, reason="it needs an older transformers")
def test_experts_on_an_older_transformers_name_the_version():
    with pytest.raises(qbackends.UsageError, match=r"experts needs transformers 5\.7"):
        qbackends.load(Path(__file__).parents[1] / "released/v1/folders/experts")


@pytest.mark.parametrize("family", ["llama", "bert", "t5"])
def test_tying_again_changes_nothing(tiny, logits, family):
    model = qbackends.apply(tiny(family))
    expected = logits(model)
    model.tie_weights()
    assert torch.equal(logits(model), expected)


_REGISTERS = """
import sys, transformers
from qbackends import QuantConfig
print(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).lm_head)
"""


@pytest.mark.slow
def test_importing_the_config_is_enough_for_from_pretrained(saved):
    _, folder = saved("qbackends", head="int8")
    assert b"qbackends.Linear" in subprocess.check_output(
        [sys.executable, "-c", _REGISTERS, folder.path]
    )


@pytest.mark.parametrize("strategy", ["auto", "balanced", "balanced_low_0", "sequential"])
@pytest.mark.parametrize("cards", [1, 2])
def test_a_device_map_is_balanced_on_the_quantized_sizes(
    tiny, tmp_path, monkeypatch, strategy, cards
):
    """Only the last step, the move to the cards, is left out: there may be none here."""
    qbackends.apply(tiny(num_hidden_layers=8), "int4").save_pretrained(tmp_path)
    maps = []
    monkeypatch.setattr(accelerate, "dispatch_model", lambda _, found, **__: maps.append(found))
    limits = dict.fromkeys([*range(cards), "cpu"], "20GiB")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=strategy, max_memory=limits)
    assert "LlamaDecoderLayer" in model._no_split_modules
    places = [
        next(place for key, place in maps[0].items() if f"model.layers.{i}.".startswith(key))
        for i in range(8)
    ]
    assert "cpu" not in maps[0].values()
    if cards == 1 or strategy == "sequential":
        assert places == [0] * 8
    elif strategy == "balanced_low_0":
        assert places == [1] * 8
    else:
        assert 3 <= places.count(0) <= 6 and set(places) == {0, 1}  # noqa: PT018
