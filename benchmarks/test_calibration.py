"""Calibration's quality and time, beside rounding and gptqmodel. quality.py does the measuring."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import qbackends

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
needs_gptqmodel = pytest.mark.skipif(
    not find_spec("gptqmodel"), reason="gptqmodel is not installed"
)


@pytest.fixture
def texts(request):
    """The folder of WikiText-2's splits."""
    folder = request.config.getoption("--text").parent
    if not all((folder / f"wikitext2-{split}.txt").exists() for split in ("valid", "test")):
        pytest.skip(f"wikitext2-valid.txt and wikitext2-test.txt are not in {folder}")
    return folder


@pytest.fixture
def measure(benchmark, texts, tmp_path):
    """Runs methods in turn, in a process of their own, since gptqmodel patches torch."""

    def run(model, *arguments):
        script, output = Path(__file__).with_name("quality.py"), tmp_path / "rows.jsonl"
        command = [sys.executable, script, "--output", output, model, texts, *arguments]
        benchmark.pedantic(subprocess.run, (command,), {"check": True, "cwd": tmp_path}, rounds=1)
        rows = {row["method"]: row for row in map(json.loads, output.read_text().splitlines())}
        benchmark.extra_info.update(rows)
        print(*rows.values(), sep="\n")
        return rows

    return run


def kl(row, kind="wikitext"):
    return row[kind]["kl"]


@pytest.mark.slow
def test_int4_with_data(measure):
    rows = measure(SMOL, "gptq", "minmax")
    assert kl(rows["gptq"]) <= 0.100
    for kind in ("chat", "code"):
        assert kl(rows["gptq"], kind) < kl(rows["minmax"], kind)


@pytest.mark.slow
def test_int4_with_no_data(measure):
    rows = measure(SMOL, "self", "bitsandbytes-nf4")
    assert kl(rows["self"]) <= 2 / 3 * kl(rows["bitsandbytes-nf4"])


@pytest.mark.slow
@pytest.mark.parametrize("model", ["openai-community/gpt2", "EleutherAI/pythia-160m"])
def test_other_models(measure, model):
    rows = measure(model, "gptq", "minmax", "--windows", "32", "--score", "wikitext")
    assert kl(rows["gptq"]) <= kl(rows["minmax"]) / 2


@needs_gptqmodel
@pytest.mark.parametrize("blocks", [3, pytest.param(30, marks=pytest.mark.slow)])
def test_beside_gptqmodel(measure, benchmark, blocks):
    options = ["--blocks", str(blocks), "--score", "wikitext"]
    rows = measure(SMOL, "float", "gptq", "gptqmodel", *options)
    ours = rows["gptq"]["cpu_seconds"]
    benchmark.extra_info["time over gptqmodel's"] = ours / rows["gptqmodel"]["cpu_seconds"]
    benchmark.extra_info["time in float passes"] = ours / rows["float"]["cpu_seconds"]
    assert kl(rows["gptq"]) < kl(rows["gptqmodel"])


@pytest.mark.slow
def test_gpt2_lands_on_its_published_perplexity(benchmark, texts):
    command = [sys.executable, "-m", "qbackends", "eval", "openai-community/gpt2", "--json"]
    command += ["--data", texts / "wikitext2-test.txt", "--samples", "0", "--length", "1024"]
    result = json.loads(benchmark.pedantic(subprocess.check_output, (command,), rounds=1))
    benchmark.extra_info.update(result)
    # Both with the script from transformers' docs: github.com/karpathy/llm.c/pull/276 and
    # github.com/huggingface/transformers/issues/13761.
    assert result["perplexity"] == pytest.approx(29.94, abs=0.02)


OPEN = """
import sys, torch
from gptqmodel import BACKEND, GPTQModel

model = GPTQModel.load(sys.argv[1], device="cpu", backend=BACKEND.TORCH, dtype=torch.float16)
torch.save(model.model(torch.load("ids.pt")).logits.float(), "logits.pt")
"""


@needs_gptqmodel
def test_gptqmodel_opens_a_calibrated_model(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, num_hidden_layers=2)
    ids = torch.randint(1000, (8, 256), generator=torch.Generator().manual_seed(0))
    exact = model(ids[:1]).logits
    qbackends.apply(model, "int4-g64", calibration=ids, head=None, backend="reference")
    qbackends.save(model, tmp_path / "int4", format="gptq")
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(tmp_path / "int4")
    torch.save(ids[:1], tmp_path / "ids.pt")
    subprocess.run([sys.executable, "-c", OPEN, tmp_path / "int4"], check=True, cwd=tmp_path)
    ours = model(ids[:1]).logits
    assert (torch.load(tmp_path / "logits.pt") - ours).norm() < 0.1 * (exact - ours).norm()
