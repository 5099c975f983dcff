"""auto-gptq 0.7.1, which needs transformers 4.51, against ``load``, which needs 5.

So these tests run beside auto-gptq, and hand folders to a second process. That one imports
transformers 5 from the folder that QBACKENDS_TRANSFORMERS_5 names.
"""

import os

import pytest
import torch
import transformers

import qbackends
from helpers import run_python

auto_gptq = pytest.importorskip("auto_gptq", reason="runs in `tox -e auto-gptq`")

PRELUDE = """
import sys, torch, transformers, qbackends
from pathlib import Path
root, ids = Path(sys.argv[1]), torch.arange(3, 51).view(2, 24)
torch.set_grad_enabled(False)
torch.manual_seed(0)
"""
OPEN = """
for path in root.glob("*/"):
    torch.save(qbackends.load(path, backend="reference")(ids).logits, path / "logits")
"""
SAVE = """
for name, (family, scheme, changes) in CASES.items():
    config = transformers.AutoConfig.from_pretrained(root / name, **changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    list(model.parameters())[2].data[:5].abs_()  # rows whose zero points are 0
    qbackends.apply(model, scheme, head=None, backend="reference")
    qbackends.save(model, root / name, "gptq")
    torch.save(model(ids).logits, root / name / "logits")
"""
ROPE = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}}
OURS = {
    "int4": ("llama", "int4-g32", ROPE),
    "tied": ("llama", "int4-g64-sym", {"tie_word_embeddings": True}),
    "int2": ("llama", "int2-g32", {}),
    "int3": ("llama", "int3-g32", {}),
    "int8": ("qwen2", "int8", {}),
    "gpt2": ("gpt2", "int4", {}),
    "neox": (
        "gpt_neox",
        "int4",
        {"rope_parameters": ROPE["rope_parameters"] | {"partial_rotary_factor": 0.5}},
    ),
    "mixtral": ("mixtral", "int4-g32", {"num_local_experts": 3}),
}
THEIRS = {
    "act-order": ("llama", {"bits": 4, "group_size": 32, "desc_act": True, "sym": False}),
    "int3-rows": ("gpt_neox", {"bits": 3, "group_size": -1, "desc_act": True}),
    "int8": ("gpt2", {"bits": 8, "group_size": 64, "desc_act": False}),
}


def with_transformers_5(script, root):
    child = run_python("-c", PRELUDE + script, root, path=os.environ["QBACKENDS_TRANSFORMERS_5"])
    assert child.returncode == 0, child.stderr[-3000:]


def open_in_float32(path):
    """auto-gptq's own reader and layers, made to compute in float32 instead of float16."""
    model = auto_gptq.AutoGPTQForCausalLM.from_quantized(
        str(path), device="cpu", torch_dtype=torch.float32, use_cuda_fp16=False,
        disable_exllama=True, disable_exllamav2=True,
    )  # fmt: skip
    return model.float().eval()


@pytest.fixture(autouse=True)
def _restore_initialisers(monkeypatch):
    """auto-gptq turns these into no-ops for the whole process."""
    for name in ("kaiming_uniform_", "uniform_", "normal_"):
        monkeypatch.setattr(torch.nn.init, name, getattr(torch.nn.init, name))
    monkeypatch.setattr(transformers.modeling_utils, "_init_weights", True)


@pytest.fixture
def theirs(build, tmp_path, monkeypatch):
    """Folders that auto-gptq quantized. It asks for a GPU, though its arithmetic needs none."""
    monkeypatch.setattr(auto_gptq.modeling._base, "CUDA_0", torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    ids = torch.randint(3, 128, (8, 1, 64))
    for name, (family, _) in THEIRS.items():
        build(family).save_pretrained(tmp_path / "float" / name)
    for name, (_, settings) in THEIRS.items():
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            model = auto_gptq.AutoGPTQForCausalLM.from_pretrained(
                str(tmp_path / "float" / name),
                auto_gptq.BaseQuantizeConfig(**settings),
                torch_dtype=torch.float32,
            )
        model.quantize([{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in ids])
        model.save_quantized(str(tmp_path / "gptq" / name))
    return tmp_path / "gptq"


def test_we_open_and_adopt_what_it_quantizes(theirs, logits):
    with_transformers_5(OPEN, theirs)
    for name in THEIRS:
        model = open_in_float32(theirs / name)
        expected = logits(model)
        torch.testing.assert_close(
            torch.load(theirs / name / "logits"), expected, atol=1e-4, rtol=0
        )
        qbackends.apply(model, backend="reference")
        assert not any(hasattr(module, "qweight") for module in model.modules())
        torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=0)


def test_it_opens_what_we_save(build, logits, tmp_path):
    for name, (family, _, _) in OURS.items():
        build(family).config.save_pretrained(tmp_path / name)
    with_transformers_5(f"CASES = {OURS!r}\n{SAVE}", tmp_path)
    for name in OURS:
        expected = torch.load(tmp_path / name / "logits")
        torch.testing.assert_close(
            logits(open_in_float32(tmp_path / name)), expected, atol=1e-4, rtol=0, msg=name
        )


def test_saving_under_transformers_4(build, logits, tmp_path):
    model = qbackends.apply(build(tie_word_embeddings=True), "int4", head=None, backend="reference")
    assert qbackends.save(model, tmp_path / "gptq") == "gptq"
    model.save_pretrained(tmp_path / "own")
    with_transformers_5(OPEN, tmp_path)
    for name in ("gptq", "own"):
        torch.testing.assert_close(torch.load(tmp_path / name / "logits"), logits(model))
    torch.testing.assert_close(logits(open_in_float32(tmp_path / "gptq")), logits(model))
    with pytest.raises(qbackends.UsageError, match="transformers 5"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "own")
