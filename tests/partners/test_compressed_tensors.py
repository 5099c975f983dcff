"""transformers with compressed-tensors opens what we save."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import qbackends

pytest.importorskip("compressed_tensors", reason="runs in `tox -e compressed-tensors`")


def mixed(name, module):
    return None if "o_proj" in name else "int8" if "mlp" in name else "int4-g64-sym"


@pytest.mark.parametrize(
    ("family", "scheme", "head", "changes"),
    [
        *(("llama", s, None, {}) for s in ("int4", "int4-g32-sym", "int3-g32", "int2-g32", "int8")),
        ("llama", "int4-row", None, {"tie_word_embeddings": True}),
        ("qwen2", mixed, "int8", {}),
        ("gpt_neox", "int4", None, {}),
        ("gpt_neox", "int4", "int8", {}),
        ("mixtral", "int4-g32-sym", None, {"num_local_experts": 3}),
        ("mixtral", mixed, "int8", {"num_local_experts": 3}),
    ],
)
def test_it_opens_ours(build, distance, tmp_path, family, scheme, head, changes):
    ours = qbackends.apply(build(family, **changes), scheme, head=head, backend="reference")
    qbackends.save(ours, tmp_path, "compressed-tensors")
    theirs, found = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, output_loading_info=True
    )
    assert not found["missing_keys"]
    assert not found["unexpected_keys"]
    # It multiplies experts' codes and scales in the scales' dtype, which is float16.
    assert distance(theirs, ours) < (2e-3 if family == "mixtral" else 1e-5)
