"""transformers with bitsandbytes opens what we save, and we open what it saves."""

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import qbackends

pytest.importorskip("bitsandbytes")


def reopen(path):
    model, found = AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.float32, device_map="cpu", output_loading_info=True
    )
    assert not found["missing_keys"]
    return model


@pytest.mark.parametrize(
    ("family", "scheme", "head", "changes"),
    [
        ("llama", "nf4", None, {"tie_word_embeddings": True}),
        ("qwen2", "fp4-g128", "fp4", {}),
        ("gpt2", "nf4", None, {}),
        ("gpt_neox", "nf4", None, {}),
    ],
)
def test_it_opens_our_4_bits(build, distance, tmp_path, family, scheme, head, changes):
    ours = qbackends.apply(build(family, **changes), scheme, head=head, backend="reference")
    qbackends.save(ours, tmp_path, "bitsandbytes")
    # On processors with AVX512-BF16 it multiplies in bfloat16.
    assert distance(reopen(tmp_path), ours) < 2e-2


def test_it_opens_our_int8(build, distance, tmp_path):
    ours = qbackends.apply(build(), skip="o_proj", backend="reference")
    qbackends.save(ours, tmp_path, "bitsandbytes")
    theirs = reopen(tmp_path)
    weight = theirs.model.layers[1].mlp.up_proj.weight
    values = weight.data * (weight.SCB / 127).unsqueeze(1)
    assert torch.equal(values, ours.model.layers[1].mlp.up_proj.dequantize())
    assert distance(theirs, ours) < 0.05  # it rounds its activations to 8 bits


def test_we_open_blocks_that_span_rows_in_bfloat16_storage(build, distance, tmp_path):
    build(hidden_size=96, intermediate_size=160).save_pretrained(tmp_path / "float")
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_use_double_quant=True, bnb_4bit_quant_storage=torch.bfloat16
    )
    theirs = AutoModelForCausalLM.from_pretrained(
        tmp_path / "float", quantization_config=config, dtype=torch.bfloat16, device_map="cpu"
    )
    theirs.save_pretrained(tmp_path / "fp4")
    theirs.train()  # which keeps it from its AVX512-BF16 kernel, where such blocks fail
    assert distance(qbackends.load(tmp_path / "fp4", backend="reference"), theirs) < 0.05
