"""Each common refusal or warning is followed to its end, as a user would follow it."""

import json
import re
import warnings
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForSequenceClassification
from typer.testing import CliRunner

import qbackends
from helpers import distance, layers
from qbackends.cli import app

REFERENCE = {"backend": "reference"}


def vllm_warning(model, path, format=None):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        qbackends.save(model, path, format)
    return next((str(w.message) for w in caught if "vLLM" in str(w.message)), None)


def only(part, scheme):
    return lambda name, module: scheme if part in name else "int4-g32-sym"


@pytest.mark.parametrize(
    ("family", "scheme", "head", "format", "cause", "taken"),
    [
        ("llama", "int4-g32", None, None, "symmetric 4 or 8", "compressed-tensors"),
        ("llama", "int4-g32", None, "gptq", "symmetric 4 or 8", "compressed-tensors"),
        ("llama", "int3-g32-sym", None, "gptq", "symmetric 4 or 8", "compressed-tensors"),
        ("llama", "int4-g16-sym", None, "gptq", "groups of 32", "compressed-tensors"),
        ("llama", "int4-g128-sym", None, "gptq", "whole groups", "float"),
        ("llama", "int4-g16", None, "awq", "multiples of 32", "compressed-tensors"),
        ("mixtral", "int4-g32", None, "gptq", "symmetric 4 or 8", "awq"),
        ("llama", "nf4", None, None, "plugin", "float"),
        ("gemma", "int8", "int8", None, "does not read", "compressed-tensors"),
        ("gpt2", "int8", "int8", None, "does not read", "gptq"),
        ("llama", only("v_proj", "int8"), None, None, "'v_proj' is int8", "float"),
        ("llama", only("v_proj", None), None, None, "'v_proj' is float", "float"),
        ("llama", only("up_proj", "int4-g64-sym"), None, None, "as one", "gptq"),
    ],
)
def test_a_file_that_vllm_refuses_names_one_that_it_takes(
    tiny, logits, tmp_path, family, scheme, head, format, cause, taken
):
    model = qbackends.apply(tiny(family), scheme, head=head, **REFERENCE)
    expected, warning = logits(model), vllm_warning(model, tmp_path / "first", format)
    assert cause in warning
    assert re.search(r"It takes.*?format '(.*?)'", warning)[1] == taken
    if "head=None" in warning:
        qbackends.apply(model, head=None)
    assert vllm_warning(model, tmp_path / "second", taken) is None
    assert distance(logits(qbackends.load(tmp_path / "second", **REFERENCE)), expected) < 1e-5


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "bert", "gpt_oss"])
def test_the_small_file_that_is_advised_is_one_that_vllm_takes(tiny, tmp_path, family):
    warning = vllm_warning(qbackends.apply(tiny(family), "nf4"), tmp_path)
    model = qbackends.apply(tiny(family), "int4-g32-sym", head=None)
    assert ("'int4-g32-sym', head=None" in warning) == (vllm_warning(model, tmp_path) is None)


@pytest.mark.parametrize(
    ("scheme", "head", "format"),
    [
        ("int4-g32-sym", None, "gptq"),
        ("int8", None, "gptq"),
        ("int4-g32", None, "awq"),
        ("int4-g32", "int8", None),
        (only("down_proj", "int8"), None, None),
        ("nf4", "int8", "qbackends"),
    ],
)
def test_other_files_get_no_warning(tiny, tmp_path, scheme, head, format):
    assert vllm_warning(qbackends.apply(tiny(), scheme, head=head), tmp_path, format) is None


def test_vllm_does_not_run_act_order(saved, tmp_path):
    model, _ = saved(scheme="int4-g32-sym")
    mlp = model.model.layers[0].mlp
    mlp.up_proj = qbackends.Linear(replace(mlp.up_proj.unpack(), perm=torch.randperm(64)))
    assert re.search("act-order.*'float'", vllm_warning(model, tmp_path / "out"))


@pytest.mark.parametrize(("family", "name"), [("llama", "lm_head"), ("neox", "embed_out")])
def test_a_quantized_head_is_always_named(tiny, tmp_path, family, name):
    assert qbackends.save(qbackends.apply(tiny(family)), tmp_path) == "compressed-tensors"
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert {"Linear", name} <= set(settings["config_groups"]["group_0"]["targets"])


@pytest.mark.filterwarnings("ignore::qbackends.QuantWarning")
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_merged_qlora_model_reaches_gptq(tiny, logits, tmp_path, is_tied):
    model = qbackends.apply(tiny(tie_word_embeddings=is_tied), "int4", **REFERENCE)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    for name, parameter in model.named_parameters():
        parameter.data.add_(0.01 * ("lora_B" in name))
    model = model.merge_and_unload()
    expected = logits(model)
    with pytest.raises(qbackends.CheckpointError, match=r"qbackends\.apply\(model, head=None\)"):
        qbackends.save(model, tmp_path, "gptq")
    assert distance(logits(qbackends.apply(model, head=None)), expected) < 1e-5
    with pytest.raises(
        qbackends.CheckpointError, match=r"one scheme.*dequantize\(model\) and then"
    ):
        qbackends.save(model, tmp_path, "gptq")
    qbackends.apply(qbackends.dequantize(model), "int8", head=None, **REFERENCE)
    qbackends.save(model, tmp_path, "gptq")
    assert distance(logits(qbackends.load(tmp_path, **REFERENCE)), expected) < 0.03


@pytest.mark.filterwarnings("ignore:vLLM")
@pytest.mark.parametrize(
    ("format", "family", "options", "remedy"),
    [
        ("gptq", "llama", {"scheme": "nf4"}, {"scheme": "int4"}),
        ("gptq", "bert", {}, {"skip": ["cls.predictions.transform.dense"]}),
        ("awq", "llama", {"scheme": "int3-g32"}, {"scheme": "int4"}),
        ("compressed-tensors", "mixtral", {}, {"scheme": "int4-g32-sym"}),
        ("bitsandbytes", "llama", {}, {"scheme": "nf4"}),
        ("bitsandbytes", "mixtral", {"scheme": "nf4"}, {"skip": ["experts"]}),
        ("gptq", "llama", {"skip": "layers.0.mlp"}, "compressed-tensors"),
        ("awq", "gpt2", {}, "gptq"),
    ],
)
def test_the_remedy_of_each_format(tiny, logits, tmp_path, format, family, options, remedy):
    options = {"scheme": "int4-g32", "head": None, **REFERENCE} | options
    model = qbackends.apply(tiny(family), **options)
    with pytest.raises(qbackends.CheckpointError) as refusal:
        qbackends.save(model, tmp_path, format)
    if isinstance(remedy, str):
        format = remedy
    else:
        qbackends.apply(qbackends.dequantize(model), **options | remedy)
    for value in [remedy] if isinstance(remedy, str) else remedy.values():
        assert repr(value) in str(refusal.value)
    qbackends.save(model, tmp_path, format)
    assert torch.equal(logits(qbackends.load(tmp_path, **REFERENCE)), logits(model))


@pytest.mark.filterwarnings("ignore:vLLM", "ignore:You passed `quantization_config`")
@pytest.mark.parametrize(
    ("format", "family", "head"),
    [
        *(("qbackends", family, "int8") for family in ("llama", "gemma", "bert", "mixtral")),
        ("gptq", "llama", None),
        ("compressed-tensors", "llama", "int8"),
    ],
)
def test_a_new_task_head_on_a_quantized_checkpoint(saved, tmp_path, format, family, head):
    model, folder = saved(format, family=family, head=head)
    Auto, ids = AutoModelForSequenceClassification, torch.arange(3, 9)[None]
    config = transformers.AutoConfig.from_pretrained(folder.path, num_labels=3)
    routes = [lambda: qbackends.load(folder.path, model=Auto, config=config)]
    if format == "qbackends":
        options = {"num_labels": 3, "quantization_config": qbackends.QuantConfig()}
        routes.append(lambda: Auto.from_pretrained(folder.path, **options))
    for route in routes:
        with pytest.warns(qbackends.QuantWarning, match="new, in float and at random"):
            classifier = qbackends.apply(route(), **REFERENCE)
        new = classifier.classifier if family == "bert" else classifier.score
        assert (type(new), new.out_features) == (torch.nn.Linear, 3)
        assert layers(classifier.base_model).keys() == layers(model.base_model).keys()
        hidden = (m.base_model(ids).last_hidden_state for m in (classifier, model))
        assert distance(*hidden) < 1e-5
        classifier(ids, labels=torch.tensor([1])).loss.backward()
        assert new.weight.any() and new.weight.grad.any()  # noqa: PT018
        qbackends.save(classifier, tmp_path / "classifier")
        again = qbackends.load(tmp_path / "classifier", **REFERENCE)
        assert torch.equal(again(ids).logits, classifier(ids).logits)


def test_only_a_head_for_another_task_is_ever_new(saved, tmp_path):
    model, folder = saved("qbackends")
    qbackends.save(model.model, tmp_path / "base", "qbackends")
    with pytest.raises(qbackends.CheckpointError, match=r"'lm_head\.weight' is missing"):
        qbackends.load(tmp_path / "base", model=transformers.AutoModelForCausalLM)
    folder.change({"model.norm.weight": None})
    with pytest.raises(qbackends.CheckpointError, match=r"'model\.norm\.weight' is missing"):
        qbackends.load(folder.path, model=AutoModelForSequenceClassification)


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_from_pretrained_opens_the_base_model_alone(saved, family):
    model, folder = saved("qbackends", family=family, head="int8")
    assert qbackends.QuantConfig
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*left out")
        base = qbackends.apply(AutoModel.from_pretrained(folder.path), **REFERENCE)
    ids = torch.arange(3, 9)[None]
    assert distance(base(ids).last_hidden_state, model.model(ids).last_hidden_state) < 1e-5


@pytest.mark.parametrize(("dtype", "limit"), [(None, 1e-6), ("bfloat16", 0.02)])
def test_convert_to_float(saved, logits, tmp_path, dtype, limit):
    model, folder = saved("qbackends", family="gemma" if dtype else "mixtral", head="int8")
    words = ["convert", str(folder.path), str(tmp_path / "out"), "--format", "float"]
    result = CliRunner().invoke(app, words + ["--dtype", dtype] * bool(dtype))
    assert ("rounded to bfloat16" if dtype else "unchanged") in result.output
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert opened.dtype == getattr(torch, dtype or "float32")
    assert distance(logits(opened.float()), logits(model)) < limit


@pytest.mark.parametrize(
    ("family", "changes", "name"),
    [
        ("llama", {"rms_norm_eps": -1}, "rms_norm_eps"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ("llama", {"rope_parameters": None, "rope_theta": 0}, "rope_theta"),
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": -5.0}}, "rope_theta"),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 0.0}}, "factor"),
        ("llama", {"attention_dropout": 2.0}, "attention_dropout"),
        ("gpt2", {"layer_norm_epsilon": "-1e-5"}, "layer_norm_epsilon"),
        ("mixtral", {"num_experts_per_tok": 4}, "num_experts_per_tok"),
        ("t5", {"relative_attention_max_distance": 0}, "max_distance"),
        ("llama", {"embedding_multiplier": float("inf")}, "multiplier"),
        ("mixtral", {"sliding_window": -3}, "sliding_window"),
    ],
)
def test_settings_out_of_range_are_refused(saved, family, changes, name):
    _, folder = saved("qbackends", family=family)
    folder.configure(**changes)
    with pytest.raises(qbackends.CheckpointError, match=rf"config\.json.*{name}"):
        qbackends.load(folder.path)
    assert CliRunner().invoke(app, ["inspect", str(folder.path)]).exit_code == 1


@pytest.mark.filterwarnings("ignore:vLLM")
def test_scales_of_a_cache_or_of_inputs_open_with_a_note_but_not_smoothing(saved, logits):
    model, folder = saved()
    attention = "model.layers.0.self_attn"
    names = ("k_scale", "v_scale", "k_proj.k_scale", "q_proj.input_scale")
    folder.change({f"{attention}.{name}": torch.tensor(0.5) for name in names})
    with pytest.warns(qbackends.QuantWarning) as caught:
        loaded = qbackends.load(folder.path, **REFERENCE)
    assert ["KV cache" in str(warning.message) for warning in caught].count(True) == 1
    assert torch.equal(logits(loaded), logits(model))
    folder.change({f"{attention}.q_proj.input_scale": torch.rand(64)})
    with pytest.raises(qbackends.CheckpointError, match="surplus"):
        qbackends.load(folder.path)


@pytest.mark.parametrize("settings", [{"packing_format": "auto_round:mlx"}, {"data_type": "mx_fp"}])
def test_other_packings_of_auto_round_are_named(saved, settings):
    _, folder = saved(scheme="int4-g32-sym")
    folder.configure({"quant_method": "auto-round"} | settings)
    with pytest.raises(qbackends.CheckpointError, match=next(iter(settings.values()))):
        qbackends.load(folder.path)
