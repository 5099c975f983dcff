"""llama.cpp opens our GGUF files, and we open the ones that it quantizes."""

import ctypes

import numpy as np
import pytest
import torch
import transformers

import qbackends
from gguf_models import FAMILIES, TEXT, VOCABULARY, float_model, tokenizer
from helpers import SMOLLM, distance, logits
from qbackends.formats.ggml_blocks import KEPT

llama_cpp = pytest.importorskip("llama_cpp", reason="runs in `tox -e llama-cpp`")
IDS = torch.randint(3, VOCABULARY, (1, 40), generator=torch.Generator().manual_seed(0))


def opened(file):
    return llama_cpp.Llama(str(file), n_ctx=128, logits_all=True, n_threads=1, verbose=False)


def error(model, file, ids=IDS):
    """The median over the tokens leaves out those that rounding sends to another expert."""
    theirs = opened(file)
    theirs.eval(ids[0].tolist())
    found, wanted = torch.tensor(np.array(theirs.scores[: ids.shape[1]])), logits(model, ids)[0]
    return ((found - wanted).norm(dim=1) / wanted.norm(dim=1)).median()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_in_float_and_quantized(tmp_path, family):
    model, file = float_model(family), tmp_path / "model.gguf"
    model.set_attn_implementation("eager")  # which alone caps Gemma 2's scores
    qbackends.save(model, file, tokenizer=tokenizer())
    assert error(model, file) < 0.003
    qbackends.apply(model, "q4_k", head="q6_k", embedding="q8_0", backend="reference")
    qbackends.save(model, file, tokenizer=tokenizer())
    assert error(model, file) < 0.04


@pytest.mark.parametrize("scheme", [kind.name for kind in KEPT if kind.name != "NVFP4"])
def test_each_type(tmp_path, scheme):
    model = qbackends.apply(float_model(), scheme, head=scheme, backend="reference")
    qbackends.save(model, tmp_path / "model.gguf", tokenizer=tokenizer())
    assert error(model, tmp_path / "model.gguf") < 0.04


@pytest.mark.parametrize("family", ["llama 3, tied", "mixtral"])
def test_a_size_budget(tmp_path, family):
    model = qbackends.apply(float_model(family), size="5 bits", save_as="gguf")
    assert len(set(qbackends.report(model).plan.values())) > 2
    qbackends.save(model, tmp_path / "model.gguf", tokenizer=tokenizer())
    assert error(model, tmp_path / "model.gguf") < 0.04


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q4_1", "IQ4_XS", "TQ2_0"])
@pytest.mark.parametrize("family", ["llama 3, tied", "mixtral", "gemma2"])
def test_we_open_what_it_quantizes(tmp_path, family, kind):
    source, target = tmp_path / "float.gguf", tmp_path / "small.gguf"
    qbackends.save(float_model(family), source, tokenizer=tokenizer())
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert not llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings))
    model = qbackends.load(target, backend="reference")
    assert (
        error(model, target) < 0.04 < distance(logits(model, IDS), logits(float_model(family), IDS))
    )


@pytest.mark.parametrize("kind", ["bytes", "digits", "pieces"])
def test_it_gives_the_same_token_ids(tmp_path, kind):
    qbackends.save(float_model(), tmp_path / "model.gguf", tokenizer=tokenizer(kind))
    theirs = opened(tmp_path / "model.gguf")
    assert theirs.tokenize(TEXT.encode(), special=True) == tokenizer(kind)(TEXT).input_ids
    assert theirs.metadata["tokenizer.chat_template"] == tokenizer(kind).chat_template


def test_a_real_model_chats(tmp_path):
    model = qbackends.load(SMOLLM, scheme="q8_0", head="q8_0")
    qbackends.save(model, tmp_path / "model.gguf")
    original = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    theirs, turns = (
        opened(tmp_path / "model.gguf"),
        [{"role": "user", "content": "The capital of France?"}],
    )
    assert theirs.tokenize(TEXT.encode(), special=True) == original(TEXT).input_ids
    answer = theirs.create_chat_completion(turns, temperature=0, max_tokens=16)
    assert "Paris" in answer["choices"][0]["message"]["content"]
    assert error(model, tmp_path / "model.gguf", torch.tensor([original(TEXT).input_ids])) < 0.05
