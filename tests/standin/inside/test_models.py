"""Whole models on another device, beside the same calls on the CPU."""

import copy
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import qbackends
from helpers import distance, layers, logits, tiny, token_ids
from qbackends import cli
from standin import FIRST, SECOND, counting

SAMPLES = Path(__file__).parents[2] / "formats" / "samples"
MODELS = {
    "llama": lambda: tiny(),
    "tied": lambda: tiny(tie_word_embeddings=True),
    "conv1d": lambda: tiny("gpt2"),
    # transformers' other ways to run float experts need operators that only CUDA has.
    "experts": lambda: tiny(
        "mixtral", num_local_experts=2, num_hidden_layers=1, experts_implementation="eager"
    ),
}
# What chooses its own backend ends on the reference here, and says so.
pytestmark = pytest.mark.filterwarnings("ignore:.*reference backend:qbackends.QuantWarning")


def quantized(model, scheme="int4", **options):
    return qbackends.apply(model, scheme, backend="reference", **options)


def devices(model):
    tensors = [*model.parameters(), *model.buffers()]
    return {str(t.device) for t in tensors} | {str(m.spec.device) for m in layers(model).values()}


def assert_same_weights(model, expected):
    def weights(model):
        return {name: m.unpack().to("cpu").tensors() for name, m in layers(model).items()}

    assert weights(expected)
    torch.testing.assert_close(weights(model), weights(expected), rtol=0, atol=0)


def assert_same_answers(model, expected):
    ids = token_ids() % model.config.vocab_size
    assert distance(logits(model, ids.to(FIRST)).cpu(), logits(expected, ids)) < 1e-5


def assert_moved(model, expected):
    assert devices(model) == {FIRST}
    assert_same_weights(model, expected)
    assert_same_answers(model, expected)


@pytest.mark.parametrize("kind", MODELS)
def test_apply_and_dequantize(kind):
    model, expected = quantized(MODELS[kind]().to(FIRST)), quantized(MODELS[kind]())
    assert_moved(model, expected)
    assert "reference" in str(qbackends.report(model))
    qbackends.dequantize(model)
    assert (layers(model), devices(model)) == ({}, {FIRST})
    assert_same_answers(model, expected)


def test_a_quantized_model_moves_there_and_back():
    expected = quantized(MODELS["tied"](), "nf4")
    model = copy.deepcopy(expected).to(FIRST)
    assert_moved(copy.deepcopy(model), expected)
    assert torch.equal(logits(model.cpu()), logits(expected))


@pytest.mark.parametrize("backend", [None, "reference"])
@pytest.mark.parametrize("how", ["apply", "move", "load"])
def test_a_model_warns_once_if_it_ends_on_the_reference_unasked(tmp_path, how, backend):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = qbackends.apply(tiny().to(FIRST if how == "apply" else "cpu"), backend=backend)
        if how == "load":
            qbackends.save(model, tmp_path, "qbackends")
            model = qbackends.load(tmp_path, device=FIRST, backend=backend)
        logits(model.to(FIRST), token_ids().to(FIRST))
    assert {layer.backend for layer in layers(model).values()} == {"reference"}
    said = [w.category for w in caught if "reference backend" in str(w.message)]
    assert said == ([qbackends.QuantWarning] if backend is None else [])


def test_a_state_dict_crosses_devices():
    expected, model = quantized(tiny(), "nf4"), quantized(tiny(initializer_range=1.0).to(FIRST))
    model.load_state_dict(expected.state_dict())
    assert_moved(model, expected)


@pytest.mark.parametrize("scheme", ["int8", "int4", "nf4"])
def test_a_tied_embedding_never_waits_for_the_device(scheme):
    model = quantized(MODELS["tied"]().to(FIRST), head=scheme)
    ids = token_ids().to(FIRST)
    with counting() as tally:
        rows = model.get_input_embeddings()(ids)
    assert tally.syncs == {}
    assert tally.launches.total() <= 28
    assert torch.equal(rows, model.lm_head.dequantize()[ids])


def test_generate_waits_no_more_than_the_float_model():
    def generate(model, device):
        with counting() as tally:
            ids = model.generate(token_ids().to(device), max_new_tokens=3, do_sample=False)
        return ids.tolist(), tally.syncs.total()

    model = MODELS["tied"]().to(FIRST)
    _, float_syncs = generate(model, FIRST)
    ids, syncs = generate(quantized(model, "nf4"), FIRST)
    assert ids == generate(quantized(MODELS["tied"](), "nf4"), "cpu")[0]
    assert syncs == float_syncs


@pytest.mark.parametrize(
    ("kind", "scheme", "layout"),
    [
        ("tied", "int3-g32", "qbackends"),
        ("experts", "int4", "qbackends"),
        ("llama", "int4", "gptq"),
        ("llama", "int4", "awq"),
        ("llama", "int4", "compressed-tensors"),
        ("llama", "int8", "bitsandbytes"),
        ("llama", "nf4", "bitsandbytes"),
        ("llama", "int4", "float"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*vLLM:qbackends.QuantWarning")
def test_save_writes_the_cpus_file_and_load_reads_it(tmp_path, kind, scheme, layout):
    head = "int8" if layout == "qbackends" else None
    folders = {FIRST: tmp_path / "there", "cpu": tmp_path / "here"}
    for device, folder in folders.items():
        model = quantized(MODELS[kind]().to(device), scheme, head=head)
        qbackends.save(model, folder, layout)
    ours, theirs = (load_file(folder / "model.safetensors") for folder in folders.values())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert len({(folder / "config.json").read_text() for folder in folders.values()}) == 1
    loaded = qbackends.load(folders[FIRST], device=FIRST, backend="reference")
    assert devices(loaded) == {FIRST}
    assert_same_answers(loaded, model)


@pytest.mark.parametrize(
    "name", ["autoawq-gemm", "autogptq-act-order", "bnb-nf4-double", "gptqmodel-asym"]
)
def test_load_reads_other_tools_files(name):
    options = {"backend": "reference", "dtype": torch.float32}
    model = qbackends.load(SAMPLES / name, device=FIRST, **options)
    assert_moved(model, qbackends.load(SAMPLES / name, **options))


@pytest.mark.parametrize("kind", ["tied", "experts"])
def test_load_rounds_a_float_checkpoint(tmp_path, kind):
    MODELS[kind]().save_pretrained(tmp_path)
    model = qbackends.load(tmp_path, scheme="int4", device=0, backend="reference")
    assert_moved(model, quantized(MODELS[kind]()))


@pytest.mark.parametrize("is_float", [False, True], ids=["stored", "rounded-on-the-way"])
@pytest.mark.parametrize(
    ("options", "places"),
    [
        ({"device_map": FIRST}, {FIRST}),
        ({"device_map": "auto"}, {FIRST, SECOND}),
        ({"device_map": "auto", "max_memory": {0: "1GiB", "cpu": "1GiB"}}, {FIRST}),
        ({"device_map": "auto", "max_memory": {0: 80_000, "cpu": 1 << 30}}, {FIRST, "meta"}),
    ],
    ids=["one-device", "balanced", "one-budget", "offloaded"],
)
def test_from_pretrained_places_the_model(tmp_path, caplog, is_float, options, places):
    model = tiny(num_hidden_layers=4, tie_word_embeddings=True)
    expected = quantized(copy.deepcopy(model))
    (model if is_float else expected).save_pretrained(tmp_path)
    if is_float:
        options = {**options, "quantization_config": qbackends.QuantConfig("int4")}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    assert "not tied" not in caplog.text
    assert devices(model) == places
    assert layers(model).keys() == layers(expected).keys()
    assert_same_answers(model, expected)


def small():
    return tiny(hidden_size=16, intermediate_size=16, num_hidden_layers=1)


@pytest.mark.parametrize("how", ["apply", "load", "two devices"])
def test_calibration_gives_what_it_does_on_the_cpu(tmp_path, how):
    data, options = token_ids(8, 32), {"scheme": "int4-sym", "backend": "reference"}
    small().save_pretrained(tmp_path)
    if how == "load":
        model = qbackends.load(tmp_path, calibration=data, device=FIRST, **options)
    else:
        places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "lm_head"], 0)
        places |= dict.fromkeys(["model.layers.0", "model.norm"], int(how == "two devices"))
        model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=places)
        qbackends.apply(model, calibration=data, **options)
    assert devices(model) == ({FIRST, SECOND} if how == "two devices" else {FIRST})
    expected = logits(qbackends.apply(small(), calibration=data, **options))
    # Attention rounds differently there, which may tip a few codes.
    gain = distance(logits(qbackends.apply(small(), **options)), expected)
    assert distance(logits(model, token_ids().to(FIRST)).cpu(), expected) < gain / 4


def test_the_quantize_command_calibrates_a_block_at_a_time_on_its_own_text(tmp_path):
    small().save_pretrained(tmp_path / "float")
    words = ["quantize", tmp_path / "float", tmp_path / "out", "--scheme", "int8"]
    words += ["--calibration", "self", "--samples", 4, "--length", 6, "--device", FIRST]
    with counting() as tally:
        result = CliRunner().invoke(cli.app, list(map(str, words)))
    assert result.exit_code == 0, result.output
    assert tally.launches["addmv_"] == 8 * 16  # each column of each layer
    assert distance(logits(qbackends.load(tmp_path / "out")), logits(small())) < 0.02


def test_a_size_is_spent_on_the_device(tmp_path):
    model = qbackends.apply(small().to(FIRST), size="10 bits", calibration=token_ids(8, 32))
    assert devices(model) == {FIRST}
    assert distance(logits(model, token_ids().to(FIRST)).cpu(), logits(small())) < 0.2
    small().save_pretrained(tmp_path / "float")
    words = ["quantize", tmp_path / "float", tmp_path / "out", "--size", "16 bits"]
    words += ["--samples", 4, "--length", 6, "--device", FIRST]
    result = CliRunner().invoke(cli.app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert distance(logits(qbackends.load(tmp_path / "out")), logits(small())) < 0.05


def test_a_lora_step():
    peft = pytest.importorskip("peft")

    def step(device):
        base = quantized(tiny().to(device), "nf4")
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules="all-linear")
        model, ids = peft.get_peft_model(base, config), token_ids().to(device)
        trained = [p for p in model.parameters() if p.requires_grad]
        model(ids, labels=ids).loss.backward()
        torch.optim.SGD(trained, lr=0.5).step()
        assert devices(model) == {device}
        return [p.detach().cpu() for p in trained], logits(model, ids).cpu()

    torch.testing.assert_close(step(FIRST), step("cpu"))


@pytest.mark.parametrize("reference_device", [FIRST, "cpu"])
def test_evaluate(reference_device):
    data = token_ids(2, 16)
    found = qbackends.evaluate(quantized(tiny().to(FIRST)), data, tiny().to(reference_device))
    expected = qbackends.evaluate(quantized(tiny()), data, tiny())

    def figures(result):
        errors = {layer.name: layer.error for layer in result.layers}
        return {"perplexity": result.perplexity, "kl": result.kl, **errors}

    assert figures(found) == pytest.approx(figures(expected), rel=1e-3)
