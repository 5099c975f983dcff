import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

_LLAMA = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.08,
}
_GPT = {
    "vocab_size": 96,
    "n_embd": 64,
    "n_layer": 2,
    "n_head": 4,
    "n_positions": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_T5 = {"vocab_size": 96, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 1, "num_heads": 4}
_NO_GROUPS = {key: value for key, value in _LLAMA.items() if key != "num_key_value_heads"}
_SEQ2SEQ = {
    **{f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in
       {"layers": 1, "attention_heads": 4, "ffn_dim": 128}.items()},
    "vocab_size": 96, "d_model": 64, "pad_token_id": 0, "decoder_start_token_id": 0,
}  # fmt: skip
FAMILIES = {
    "llama": ("LlamaForCausalLM", _LLAMA),
    "qwen2": ("Qwen2ForCausalLM", _LLAMA),
    "diffllama": ("DiffLlamaForCausalLM", _LLAMA),
    "llama4": (
        "Llama4ForCausalLM",
        _LLAMA | {"num_local_experts": 3, "head_dim": 16, "intermediate_size_mlp": 128},
    ),
    "gemma": ("GemmaForCausalLM", _LLAMA | {"head_dim": 16}),
    "glm": ("GlmForCausalLM", _LLAMA | {"head_dim": 16}),
    "neox": ("GPTNeoXForCausalLM", _NO_GROUPS),
    "falcon": ("FalconForCausalLM", _NO_GROUPS),
    "bert": ("BertForMaskedLM", _NO_GROUPS),
    "mixtral": ("MixtralForCausalLM", _LLAMA | {"num_local_experts": 3}),
    "gpt_oss": (
        "GptOssForCausalLM",
        _LLAMA | {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 16},
    ),
    "gpt2": ("GPT2LMHeadModel", _GPT),
    "codegen": ("CodeGenForCausalLM", _GPT | {"rotary_dim": 8}),
    "t5": ("T5ForConditionalGeneration", _T5 | {"decoder_start_token_id": 0}),
    "marian": ("MarianMTModel", _SEQ2SEQ),
}


@pytest.fixture(scope="session")
def tiny():
    """A new float model of a family, the same on every call, with no zero biases."""
    made = {}

    def make(family="llama", **changes):
        key = repr((family, changes))
        if key not in made:
            name, values = FAMILIES[family]
            model_class = getattr(transformers, name)
            torch.manual_seed(0)
            made[key] = model_class(model_class.config_class(**values | changes)).eval()
            for name, parameter in made[key].named_parameters():
                if name.endswith("bias"):
                    parameter.data.normal_(0, 0.1)
        return copy.deepcopy(made[key])

    return make


@pytest.fixture(scope="session")
def logits():
    ids = torch.arange(3, 27).view(2, 12)

    @torch.no_grad()
    def run(model):
        more = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
        return model(input_ids=ids, **more).logits

    return run


class Folder:
    """A saved checkpoint, to damage or to restyle."""

    def __init__(self, path):
        self.path, self.file = path, path / "model.safetensors"

    def tensors(self):
        return {name: tensor.clone() for name, tensor in load_file(self.file).items()}

    def write(self, tensors):
        save_file({k: v.contiguous() for k, v in tensors.items() if v is not None}, self.file)

    def change(self, changes):
        """A value replaces a tensor, a function maps it, and None removes it."""
        old = self.tensors()
        self.write(old | {k: v(old[k]) if callable(v) else v for k, v in changes.items()})

    def config(self):
        return json.loads((self.path / "config.json").read_text())

    def configure(self, settings=None, **changes):
        config = self.config() | changes
        if settings:
            config["quantization_config"] |= settings
        (self.path / "config.json").write_text(json.dumps(config))
        (self.path / "quantize_config.json").unlink(missing_ok=True)


@pytest.fixture(scope="session")
def folder_of():
    return Folder


@pytest.fixture
def saved(tiny, tmp_path):
    """A quantized model, and the folder that it was saved to."""
    import qbackends

    def make(format="gptq", scheme="int4-g32", family="llama", head=None, **changes):
        model = qbackends.apply(tiny(family, **changes), scheme, head=head, backend="reference")
        qbackends.save(model, tmp_path / "saved", format)
        return model, Folder(tmp_path / "saved")

    return make
