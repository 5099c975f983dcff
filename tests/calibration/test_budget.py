"""Size budgets: what they count, what they choose, and what they refuse."""

import copy
import json
import re
import subprocess
import sys

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from typer.testing import CliRunner

import gguf_models
import qbackends
from qbackends import CalibrationError, QuantWarning, Scheme, UsageError
from qbackends.calibration import sensitivity
from qbackends.checkpoints.checkpoint import Checkpoint
from qbackends.cli import app
from qbackends.model.size import Size, bytes_text
from qbackends_methods import gptq

pytestmark = pytest.mark.filterwarnings("ignore:.*vLLM will not open")


def saved_bytes(model, path, format="qbackends", **options):
    qbackends.save(model, path, format, **options)
    return on_disk(path)


def on_disk(path):
    return Checkpoint(path).tensor_bytes


def smallest(model, **options):
    with pytest.raises(UsageError, match="does not fit in 1 bytes") as refusal:
        qbackends.apply(model, size=1, **options)
    return int(re.search(r"is ([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def bits(model):
    return {name: s and Scheme.parse(s).bits for name, s in qbackends.report(model).plan.items()}


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [
        *[(size, 89_900_000) for size in ("89.9MB", " 89.9 mb", 89.9e6, "89,900,000", "8.99e7")],
        *[
            ("1.5GiB", 3 << 29),
            (4096, 4096),
            ("4,096 bytes", 4096),
            ("4.5 bits", 450),
            ("4bpw", 400),
        ],
    ],
)
def test_sizes_are_read_exactly(size, nbytes):
    assert Size.parse(size).nbytes(weights=800) == nbytes


@pytest.mark.parametrize(
    "size", ["", "MB", "90M", "1,500GB", "0MB", -5, 4.5, True, float("nan"), [1]]
)
def test_what_is_not_a_size_is_refused(size):
    with pytest.raises(UsageError, match="Cannot read the size"):
        qbackends.apply(nn.Linear(8, 8), size=size)


@given(st.integers(1, 10**13))
def test_a_printed_size_holds_its_bytes(nbytes):
    assert nbytes <= Size.parse(bytes_text(nbytes)).nbytes(0) <= nbytes * 1.01 + 10


@pytest.mark.parametrize(
    "family", ["llama", "tied", "gpt2", "gemma2", "mixtral", "mamba", "bert", "albert", "t5"]
)
@pytest.mark.filterwarnings("ignore:The output did not depend on")
def test_the_smallest_size_is_what_is_saved(tiny, tmp_path, family):
    model = tiny(family, num_hidden_layers=1)
    least = smallest(model)
    with pytest.raises(UsageError, match="does not fit"):
        qbackends.apply(model, size=least - 1)
    assert not any(bits(model).values())
    assert saved_bytes(qbackends.apply(model, size=least), tmp_path) == least


@pytest.mark.parametrize("format", ["compressed-tensors", "gptq", "awq", "bitsandbytes"])
def test_a_shared_format_holds_its_budget(tiny, tokens, tmp_path, format):
    model = tiny(intermediate_size=128, num_hidden_layers=2)
    size = smallest(model, save_as=format) + 20_000
    qbackends.apply(model, size=size, save_as=format, calibration=tokens(4))
    assert size - 20_200 <= saved_bytes(model, tmp_path, format) <= size
    plan = qbackends.report(model).plan
    for parts in (("self_attn.q", "self_attn.k", "self_attn.v"), ("mlp.gate", "mlp.up")):
        assert len({plan[f"model.layers.0.{part}_proj"] for part in parts}) == 1
    assert (len(set(plan.values())) > 2) == (format == "compressed-tensors")


@pytest.mark.parametrize("family", ["llama 3, tied", "mixtral", "gpt2"])
def test_a_gguf_file_holds_its_budget(tmp_path, family):
    model, tokenizer = gguf_models.float_model(family), gguf_models.tokenizer()
    size = int(smallest(model, save_as="gguf") * 1.7)
    qbackends.apply(model, size=size, save_as="gguf")
    nbytes = saved_bytes(model, tmp_path / "m.gguf", "gguf", tokenizer=tokenizer)
    assert 0.97 * size < nbytes <= size


def test_skipped_and_given_parts_are_kept_and_counted(tiny, tmp_path):
    model = tiny().bfloat16().float()
    options = {"skip": ["layers.1", "embed_tokens"], "head": "nf4"}
    size = smallest(model, **options) + 20_000
    plan = qbackends.report(qbackends.apply(model, size=size, **options)).plan
    assert 0.98 * size < saved_bytes(model, tmp_path) <= size
    assert plan["lm_head"] == "nf4"
    assert [name for name, scheme in plan.items() if scheme is None] == [
        name for name in plan if ".layers.1." in name or "embed" in name
    ]
    assert type(model.model.embed_tokens) is nn.Embedding


def test_layers_that_are_already_quantized_count(tiny, tmp_path):
    model = tiny()
    qbackends.apply(model.model.layers[0], "int8")
    size = smallest(model) + 20_000
    with pytest.warns(QuantWarning, match="already quantized stay"):
        qbackends.apply(model, size=size)
    assert 0.98 * size < saved_bytes(model, tmp_path) <= size


@pytest.mark.parametrize("factor", [1e-9, 1e8])
def test_scales_beyond_float16_do_not_exceed_the_size(tmp_path, factor):
    model, x = nn.Sequential(nn.Linear(128, 64, bias=False)), torch.randn(16, 128)
    model[0].weight.data *= factor
    exact = model(x)
    qbackends.apply(model, size="6.5 bits")
    assert saved_bytes(model, tmp_path) <= 128 * 64 * 6.5 / 8
    assert (model(x) - exact).norm() < 0.05 * exact.norm()


class Branches(nn.Module):
    """Two equal layers, one of which matters 64 times as much, and one that nothing uses."""

    def __init__(self):
        super().__init__()
        self.loud, self.quiet, self.idle = (nn.Linear(128, 128) for _ in range(3))

    def forward(self, x):
        return self.loud(x).mul_(8) + self.quiet(x)


@pytest.mark.parametrize("data", [None, torch.randn(512, 128)], ids=["no data", "calibrated"])
def test_bits_go_where_the_output_needs_them(data):
    model, x = Branches(), torch.randn(256, 128)
    exact, uniform = model(x), qbackends.apply(copy.deepcopy(model), "int5-g128")
    with pytest.warns(QuantWarning) as caught:
        qbackends.apply(model, size="5.5 bits", calibration=data)
    assert "did not depend on 'idle'" in str(caught[0].message)
    widths = bits(model)
    assert widths["loud"] >= widths["quiet"] + 2
    assert widths["loud"] >= widths["idle"] > widths["quiet"]
    assert (model(x) - exact).norm() < 0.8 * (uniform(x) - exact).norm()
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("family", "calibrated"), [("tied", False), ("mixtral", True), ("mamba", True)]
)
def test_load_gives_what_apply_gives(tiny, tokens, same_weights, tmp_path, family, calibrated):
    tiny(family, num_hidden_layers=1).save_pretrained(tmp_path)
    options = {"size": "5 bits", "calibration": tokens(8) if calibrated else None}
    with torch.inference_mode():
        applied = qbackends.apply(copy.deepcopy(qbackends.load(tmp_path)), **options)
    state = torch.get_rng_state()
    assert same_weights(qbackends.load(tmp_path, **options), applied)
    assert torch.equal(torch.get_rng_state(), state)


def test_data_that_can_be_read_once_is_enough(tiny, tokens, same_weights):
    models = (tiny(num_hidden_layers=1) for _ in range(2))
    data = (tokens(8), iter(tokens(8)))
    pairs = zip(models, data, strict=True)
    assert same_weights(*(qbackends.apply(m, size="5 bits", calibration=d) for m, d in pairs))


def test_a_named_backend_limits_the_choice(tiny):
    model = qbackends.apply(tiny(intermediate_size=128), size="9 bits", backend="bitsandbytes")
    assert {row.backend for row in qbackends.report(model).layers if "proj" in row.name} == {
        "bitsandbytes"
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "int4", "size": "1MB"}, "a size or a scheme, not both"),
        ({"save_as": "gguf"}, "Give a size"),
        ({"size": "1MB", "save_as": "float"}, "has one size"),
        ({"size": "1MB", "save_as": "gguf", "head": "int8"}, "cannot hold layer 'lm_head'"),
        ({"size": "1MB", "save_as": "gptq", "head": "int8"}, "keep the head in float"),
    ],
)
def test_requests_that_conflict_are_refused(tiny, options, message):
    with pytest.raises(qbackends.Error, match=message):
        qbackends.apply(tiny(), **options)


def test_a_model_that_takes_no_made_up_input_asks_for_data():
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Flatten(), nn.Linear(128, 64))
    with pytest.raises(CalibrationError, match="Give calibration data"):
        qbackends.apply(model, size="5 bits")
    assert "forward" not in vars(model[2])
    qbackends.apply(model, size="5 bits", calibration=torch.randn(256, 3, 4, 4))
    assert bits(model) == {"2": 4}


@pytest.mark.parametrize(
    "options",
    [
        ("--scheme", "int3-g32", "--embedding", "q5_1", "--format", "qbackends"),
        ("--scheme", '{"q_proj": null, "*": "nf4"}', "--head", "float", "--format", "qbackends"),
        ("--scheme", "int4", "--format", "gptq", "--embedding", "float"),
        ("--scheme", "int4-g32", "--format", "compressed-tensors"),
        ("--scheme", "int4", "--format", "float"),
    ],
    ids=lambda options: options[-1],
)
def test_a_dry_run_prints_the_size_that_is_saved(folder, tmp_path, options, monkeypatch):
    command("quantize", folder, tmp_path / "out", *options)
    nbytes = on_disk(tmp_path / "out")
    monkeypatch.setattr("qbackends.checkpoints.containers.Entry.read", None)
    assert f"({nbytes:,} bytes)" in command("quantize", folder, "--dry-run", *options)


def test_a_plan_can_be_saved_edited_and_passed_back(folder, tmp_path):
    first, second, file = tmp_path / "a", tmp_path / "b", tmp_path / "plan.json"
    output = command("quantize", folder, first, "--size", "90kB", "--save-plan", file)
    assert 88_000 < on_disk(first) <= 90_000
    assert f"take {on_disk(first):,} bytes, for a budget of 90kB" in output
    plan = json.loads(file.read_text())
    assert {"lm_head", "model.embed_tokens"} < plan.keys()
    plan |= {"lm_head": "int6-g32", "model.layers.0.mlp.up_proj": None}
    file.write_text(json.dumps(plan))
    command("quantize", folder, second, "--scheme", file)
    assert qbackends.report(qbackends.load(second)).plan == plan


def test_a_stopped_run_measures_nothing_again(folder, tmp_path, same_weights, monkeypatch):
    (text := tmp_path / "text.txt").write_text(gguf_models.TEXT * 20)
    options = ("--size", "90kB", "--calibration", text, "--length", 64)
    command("quantize", folder, tmp_path / "whole", *options)
    solve, solved = gptq.quantize, []

    def stop_at_the_fifth(*args):
        solved.append(args)
        if len(solved) == 5:
            raise MemoryError
        return solve(*args)

    monkeypatch.setattr(gptq, "quantize", stop_at_the_fifth)
    with pytest.raises(MemoryError):
        command("quantize", folder, tmp_path / "out", *options)
    monkeypatch.setattr(sensitivity, "measure", None)
    command("quantize", folder, tmp_path / "out", *options)
    assert len(solved) == 3 * 7 + 1 + 1
    assert same_weights(*(qbackends.load(tmp_path / name) for name in ("whole", "out")))
    assert not (tmp_path / "out.partial").exists()


def test_save_takes_the_format_that_was_counted_and_warns_of_another(tiny, tmp_path):
    model = tiny("gpt2", num_hidden_layers=1)
    size = smallest(model, head=None)
    qbackends.apply(model, size=size, head=None)
    assert saved_bytes(model, tmp_path / "a", None) == size
    with pytest.warns(QuantWarning, match="counted in the format 'qbackends'"):
        qbackends.save(model, tmp_path / "b", "gptq")


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("mixtral", {"save_as": "bitsandbytes"}, "cannot rebuild the experts"),
        ("llama", {"save_as": "gptq", "skip": "layers.0.mlp.up_proj"}, "Quantize it too"),
        ("neox", {"save_as": "gguf"}, "not 'gpt_neox'"),
        ("tied", {"embedding": "float"}, "tied to its head"),
    ],
)
def test_what_could_not_be_done_is_refused_before_the_work(
    tiny, monkeypatch, family, options, message
):
    monkeypatch.setattr(sensitivity, "measure", None)
    with pytest.raises(qbackends.Error, match=message):
        qbackends.apply(tiny(family), size="1MB", **options)


def test_a_quantized_head_cannot_become_float_under_a_size(tiny):
    with pytest.raises(UsageError, match="start again from the float model"):
        qbackends.apply(qbackends.apply(tiny()), size="1MB", head=None)


def test_a_checkpoint_of_mixed_dtypes_fills_its_size(tiny, tmp_path):
    model = tiny(num_hidden_layers=1).bfloat16()
    model.model.norm.float()
    model.save_pretrained(tmp_path / "in")
    options = ("--size", "90kB", "--head", "float", "--embedding", "float", "--length", 16)
    command("quantize", tmp_path / "in", tmp_path / "out", *options)
    assert 88_000 < on_disk(tmp_path / "out") <= 90_000


def test_a_classifier_with_no_pad_token_and_a_table_of_positions_take_a_size(tiny, tokens):
    classifier = transformers.LlamaForSequenceClassification(tiny(num_hidden_layers=1).config)
    assert all(bits(qbackends.apply(classifier, size="6 bits", calibration=tokens(4))).values())

    class Positions(nn.Embedding):
        def forward(self, ids):
            return super().forward(torch.arange(ids.shape[1]).expand_as(ids))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.positions = nn.Embedding(264, 64), Positions(128, 64)

        def forward(self, ids):
            return self.tokens(ids) + self.positions(ids)

    with pytest.warns(QuantWarning, match="did not depend on 'positions'"):
        assert bits(qbackends.apply(Model(), size="7 bits")) == {"tokens": 6, "positions": 6}


@pytest.mark.slow
def test_two_processes_with_one_sample_between_them(folder, tmp_path):
    (text := tmp_path / "text.txt").write_text(gguf_models.TEXT * 20)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--standalone"]
    launch += ["--local-addr", "127.0.0.1", "-m", "qbackends"]
    options = ["--size", "90kB", "--calibration", text, "--samples", "1"]
    words = ["quantize", folder, tmp_path / "two", *options]
    subprocess.run([sys.executable, *launch, *words], check=True, timeout=900)
    command("quantize", folder, tmp_path / "one", *options)
    one, two = (qbackends.report(qbackends.load(tmp_path / n)).plan for n in ("one", "two"))
    assert one == two


@pytest.mark.parametrize("options", [("--size", "6.7 bits"), ("--scheme", "q4_k")])
def test_untrained_rows_and_dead_neurons_do_not_stop_a_gguf_file(tmp_path, options):
    model = gguf_models.float_model(num_hidden_layers=1)
    model.model.layers[0].mlp.up_proj.weight.data[:160] = 0
    model.model.layers[0].mlp.gate_proj.weight.data[-1] *= 1e-7
    model.model.embed_tokens.weight.data[-1] *= 1e-20
    model.save_pretrained(tmp_path / "float")
    gguf_models.tokenizer().save_pretrained(tmp_path / "float")
    command("quantize", tmp_path / "float", tmp_path / "m.gguf", *options)
    for name, layer in qbackends.load(tmp_path / "m.gguf").model.layers[0].mlp.named_children():
        if isinstance(layer, qbackends.Linear):
            wanted = model.model.layers[0].mlp.get_submodule(name).weight
            assert (layer.dequantize() - wanted).norm() < 0.2 * wanted.norm()
