"""Folders written by the real tools, with logits from each tool's own dequantization.

samples/make.py makes the committed ones. Larger ones are tested too, if they lie beside the clone.
"""

import json
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import qbackends
from qbackends.formats.registry import writables

SAMPLES = Path(__file__).with_name("samples")
COMMITTED = [
    "autoawq-gemm",
    "autogptq-act-order",
    "autoround-asym-awq",
    "autoround-asym-mixed",
    "autoround-sym",
    "bnb-nf4-double",
    "gptqmodel-asym",
    "llmcompressor-input-scale",
    "llmcompressor-kv-scales",
    "llmcompressor-w4a16",
]
# The least number of folders that each tool has beside the clone.
BESIDE = {"autoawq": 2, "autogptq": 6, "bnb": 5, "gptqmodel": 6, "llmcompressor": 3}
WARNED = {
    "autogptq-llama-4bit-g32-asym-zeropoint0",
    "llmcompressor-input-scale",
    "llmcompressor-kv-scales",
}


@pytest.fixture(params=[*COMMITTED, *BESIDE], ids=[*COMMITTED, *(f"beside-{t}" for t in BESIDE)])
def samples(request):
    """Folders, each with its expected tensors."""
    folders = [SAMPLES / request.param]
    if request.param in BESIDE:
        root = request.getfixturevalue("shared") / "checkpoints"
        folders = sorted(root.glob(f"{request.param}*"))
        assert len(folders) >= BESIDE[request.param]
    return [(path, load_file(path / "expected" / "expected.safetensors")) for path in folders]


def load(path, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = qbackends.load(path, **options)
    warned = [str(w.message) for w in caught if w.category is qbackends.QuantWarning]
    assert len(warned) == (path.name in WARNED), (path.name, warned)
    return model


@torch.no_grad()
def error(model, expected):
    return model(expected["input_ids"]).logits.float() - expected["logits"]


def test_every_committed_sample_is_tested_and_small():
    assert sorted(path.parent.name for path in SAMPLES.glob("*/ORIGIN.json")) == COMMITTED
    for name in COMMITTED:
        files = [path for path in (SAMPLES / name).rglob("*") if path.is_file()]
        assert sum(path.stat().st_size for path in files) < 80_000, name


def test_expected_logits_on_the_reference_backend(samples):
    for path, expected in samples:
        model = load(path, backend="reference")
        assert error(model, expected).abs().max() < 1e-4, path.name
        least = 7 if path.parent == SAMPLES else 8  # a Llama block has seven layers
        assert sum(isinstance(m, qbackends.Linear) for m in model.modules()) >= least, path.name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_they_run_on_the_backends_that_are_chosen(samples, dtype):
    for path, expected in samples:
        # The median leaves out tokens that rounding sends to another expert.
        rows = error(load(path, dtype=dtype), expected).norm(dim=2) / expected["logits"].norm(dim=2)
        assert rows.median() < 0.05, path.name


@pytest.mark.parametrize(
    "format", [None, *(pytest.param(f.name, marks=pytest.mark.slow) for f in writables())]
)
def test_saving_them_is_exact_or_refused(samples, tmp_path, format):
    for path, expected in samples:
        model = load(path, backend="reference")
        try:
            with warnings.catch_warnings():  # save may warn that another reader refuses the file
                warnings.simplefilter("ignore", qbackends.QuantWarning)
                qbackends.save(model, tmp_path / "out", format)
        except qbackends.CheckpointError as refusal:
            if format in (None, "qbackends") or "cannot hold" not in str(refusal):
                raise
        else:
            again = load(tmp_path / "out", backend="reference")
            assert error(again, expected).abs().max() < 1e-4, path.name


@pytest.mark.filterwarnings("ignore:.*rounded activations")
def test_the_gguf_fp8_fp4_and_mlx_samples_beside_the_clone(shared):
    pytest.importorskip("gguf")
    folders = sorted((shared / "more-checkpoints").iterdir())
    assert len(folders) >= 21
    for path in folders:
        expected = load_file(path / "expected" / "expected.safetensors")
        assert error(qbackends.load(path, backend="reference"), expected).abs().max() < 1e-4, path
        rows = error(qbackends.load(path), expected).norm(dim=2) / expected["logits"].norm(dim=2)
        assert rows.median() < 0.05, path
        if path.name.startswith("gguf"):
            tokens = json.loads((path / "expected" / "tokens.json").read_text())
            assert qbackends.load_tokenizer(path)(tokens["text"]).input_ids == tokens["input_ids"]
