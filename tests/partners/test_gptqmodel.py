"""gptqmodel quantizes models that we open and adopt, and opens ones that we save."""

from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import qbackends
from helpers import run_python

gptqmodel = pytest.importorskip("gptqmodel", reason="runs in `tox -e gptqmodel`")

TORCH = gptqmodel.BACKEND.TORCH
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
THEIRS = {
    "act-order": ("qwen2", {}, {"bits": 4, "group_size": 32, "desc_act": True, "sym": False}),
    "int3": ("gpt_neox", {}, {"bits": 3, "group_size": 64, "sym": False}),
    "int16-words": ("gpt2", {}, {"bits": 2, "sym": False, "pack_dtype": torch.int16}),
    "fused": (
        "phi3",
        {"pad_token_id": 0},
        {"bits": 8, "group_size": -1, "format": "gptq_v2", "lm_head": True, "desc_act": True},
    ),
    "halves-apart": (
        "glm",
        {"pad_token_id": 0, "head_dim": 32},
        {"bits": 4, "group_size": 32, "desc_act": True, "dynamic": {r".*\.up_proj": {"bits": 8}}},
    ),
    "experts": (
        "qwen2_moe",
        EXPERTS | {"shared_expert_intermediate_size": 128},
        {"bits": 4, "group_size": 32, "desc_act": True, "sym": False},
    ),
}


@pytest.fixture(autouse=True)
def _eager():
    """It would compile each of its layers, for minutes in all."""
    with torch.compiler.set_stance("force_eager"):
        yield


def save_tokenizer(path):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(128)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(path)


def quantize(model, settings, root):
    model.save_pretrained(root / "float")
    save_tokenizer(root / "float")
    # Its other packer takes minutes to compile, and writes 32-bit words only.
    config = gptqmodel.QuantizeConfig(**settings, offload_to_disk=False, pack_impl="original")
    peer = gptqmodel.GPTQModel.load(str(root / "float"), config, dtype=torch.float16, device="cpu")
    rows = torch.randint(3, 128, (8, 64)).tolist()
    peer.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in rows])
    peer.save(str(root / "theirs"))
    return root / "theirs", peer.model


def reopen(path, backend=None):
    options = {} if backend is None else {"backend": backend}
    return gptqmodel.GPTQModel.load(str(path), device="cpu", dtype=torch.float16, **options).model


def foreign(model):
    return [name for name, module in model.named_modules() if hasattr(module, "qweight")]


def gap(result, expected):
    """The median over tokens leaves out those that rounding sends to another expert."""
    return float(((result - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def assert_same_codes(adopted, stored, names):
    for name in names:
        found, expected = (model.get_submodule(name).unpack() for model in (adopted, stored))
        assert torch.equal(found.packed, expected.packed)
        assert torch.equal(found.zeros, expected.zeros)
        # Its kernel's first call rounds the scales to bfloat16.
        assert torch.equal(found.scales, expected.scales.to(found.scales.dtype))


@pytest.mark.parametrize("case", THEIRS)
def test_we_open_and_adopt_what_it_quantizes(build, logits, tmp_path, case):
    family, changes, settings = THEIRS[case]
    path, _ = quantize(build(family, **changes), settings, tmp_path)
    opened = logits(qbackends.load(path, backend="reference"))
    live = reopen(path, TORCH)
    names = foreign(live)
    assert len(names) >= 8
    assert gap(opened, logits(live)) < 0.02  # it computes in 16 bits
    qbackends.apply(live, backend="reference")
    assert all(isinstance(live.get_submodule(name), qbackends.Linear) for name in names)
    assert gap(logits(live.float()), opened) < 0.01
    qbackends.save(live, tmp_path / "ours")
    again = qbackends.load(tmp_path / "ours", backend="reference")
    assert gap(logits(again), logits(live)) < 1e-3  # its rotary table went through float16


def test_its_default_kernel_is_adopted_before_and_after_it_repacks(build, logits, tmp_path):
    settings = {"bits": 4, "group_size": 32, "desc_act": True, "sym": False}
    path, fresh = quantize(build(attention_bias=True), settings, tmp_path)
    stored = qbackends.load(path, backend="reference")
    cold, warm = reopen(path), reopen(path)
    names, expected = foreign(cold), logits(warm)
    assert not torch.equal(*(m.get_submodule(names[0]).qweight.flatten()[:8] for m in (cold, warm)))
    for live in (fresh, cold, warm):
        qbackends.apply(live, backend="reference")
        assert gap(logits(live), expected) < 0.02
        assert_same_codes(live, stored, names)


OURS = {
    "tied": ("llama", {"tie_word_embeddings": True}, "int4-g32", "gptq"),
    "neox": ("gpt_neox", {}, "int3-g32", "gptq"),
    "experts": ("qwen3_moe", EXPERTS | {"head_dim": 16}, "int8", "gptq"),
    "awq": ("qwen2", {}, "int4-g64", "awq"),
}
SAVE = """
import sys, torch, qbackends
from helpers import logits, tiny

for name, (family, changes, scheme, format) in CASES.items():
    model = tiny(family, vocab_size=128, eos_token_id=2, **changes)
    qbackends.apply(model, scheme, head=None, backend="reference")
    qbackends.save(model, f"{sys.argv[1]}/{name}", format)
    torch.save(logits(model, torch.arange(3, 51).view(2, 24)), f"{sys.argv[1]}/{name}/logits")
"""


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    """Folders from another process: in this one, gptqmodel rewrites the experts' classes."""
    root = tmp_path_factory.mktemp("ours")
    support = Path(__file__).parents[1] / "support"
    child = run_python("-c", f"CASES = {OURS!r}\n{SAVE}", root, path=support)
    assert child.returncode == 0, child.stderr[-3000:]
    for name in OURS:
        save_tokenizer(root / name)
    return root


@pytest.mark.parametrize("case", OURS)
def test_it_opens_what_we_save(ours, logits, case):
    live = reopen(ours / case, None if case == "awq" else TORCH)
    assert gap(logits(live), torch.load(ours / case / "logits")) < 0.02


@pytest.mark.parametrize("warm", [False, True])
def test_its_awq_layers_are_adopted(ours, logits, warm):
    live, stored = reopen(ours / "awq"), qbackends.load(ours / "awq", backend="reference")
    names = foreign(live)
    if warm:
        logits(live)
    qbackends.apply(live, backend="reference")
    assert len(names) == 14
    assert_same_codes(live, stored, names)
