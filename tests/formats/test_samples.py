"""Folders written by the real tools, with logits from each tool's own dequantization."""

import warnings

import pytest
import torch
from safetensors.torch import load_file

import qbackends
from qbackends.checkpoints.saving import WRITABLE

TOOLS = {"autoawq": 2, "autogptq": 6, "bnb": 5, "gptqmodel": 6, "llmcompressor": 3}


def samples(shared, tool):
    folders = sorted((shared / "checkpoints").glob(f"{tool}*"))
    assert len(folders) >= TOOLS[tool]
    return [(path, load_file(path / "expected" / "expected.safetensors")) for path in folders]


def load(path, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = qbackends.load(path, **options)
    warned = [w for w in caught if w.category is qbackends.QuantWarning]
    assert len(warned) == (path.name == "autogptq-llama-4bit-g32-asym-zeropoint0"), path.name
    return model


@torch.no_grad()
def error(model, expected):
    return model(expected["input_ids"]).logits.float() - expected["logits"]


@pytest.mark.parametrize("tool", TOOLS)
def test_expected_logits_on_the_reference_backend(shared, tool):
    for path, expected in samples(shared, tool):
        model = load(path, backend="reference")
        assert error(model, expected).abs().max() < 1e-4, path.name
        assert sum(isinstance(m, qbackends.Linear) for m in model.modules()) >= 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tool", TOOLS)
def test_they_run_on_the_backends_that_are_chosen(shared, tool, dtype):
    for path, expected in samples(shared, tool):
        # The median leaves out tokens that rounding sends to another expert.
        rows = error(load(path, dtype=dtype), expected).norm(dim=2) / expected["logits"].norm(dim=2)
        assert rows.median() < 0.05, path.name


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize(
    "format", [None, *(pytest.param(name, marks=pytest.mark.slow) for name in WRITABLE)]
)
def test_saving_them_is_exact_or_refused(shared, tmp_path, tool, format):
    for path, expected in samples(shared, tool):
        try:
            qbackends.save(load(path, backend="reference"), tmp_path / "out", format)
        except qbackends.CheckpointError as refusal:
            if format in (None, "qbackends") or "cannot hold" not in str(refusal):
                raise
        else:
            again = load(tmp_path / "out", backend="reference")
            assert error(again, expected).abs().max() < 1e-4, path.name
