"""Makes the sample checkpoints beside this file with the real tools, on a CPU.

The tools cannot share an environment, so run this once in each, with torch==2.13.0:

    make.py autogptq        auto-gptq 0.7.1, transformers 4.51.3, peft 0.15.2
    make.py autoawq         autoawq 0.2.9, transformers 4.51.3
    make.py autoround       auto-round 0.16.1, transformers 5.21.0
    make.py bnb             bitsandbytes 0.51.0, transformers 5.27.1
    make.py gptqmodel       gptqmodel 7.6.0, transformers 5.27.1
    make.py llmcompressor   llmcompressor 0.15.0, compressed-tensors 0.20.1, transformers 5.21.0

Each tool quantizes a random one-block Llama and saves it. The expected logits come from a float32
Llama whose weights that same tool has dequantized from the saved file. qbackends has no part in it.
"""

import importlib.metadata
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

HERE = Path(__file__).resolve().parent
VOCABULARY = 64
LLAMA = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.08,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LAYERS = [
    *(f"model.layers.0.self_attn.{name}_proj" for name in "qkvo"),
    *(f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")),
]
# The tools also write tokenizers, recipes and logs, which no test reads.
KEPT = ("config.json", "quantize_config.json", "quantization_config.json", "*.safetensors")


def tokens(count, length, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCABULARY, (count, length), generator=generator)


CALIBRATION, PROMPTS = tokens(16, 64, seed=1), tokens(2, 16, seed=2)
EXAMPLES = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in CALIBRATION.tolist()]


def float_model():
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def open_with_transformers(path, dtype, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype, **options)


@torch.no_grad()
def weight_of(layer, name):
    """The weight that a layer multiplies by, as its own float32 answer to the identity."""
    assert hasattr(layer, "qweight")
    return layer.float()(torch.eye(128 if name.endswith("down_proj") else 64)).T


# Each of these quantizes the folder "float" into "out", and returns the weights of LAYERS.


def autogptq(settings):
    """reloaded with from_quantized; the float32 forward pass of its own QuantLinear"""
    import auto_gptq

    peer = auto_gptq.AutoGPTQForCausalLM
    # It asks for a GPU, though its arithmetic needs none.
    with mock.patch("torch.cuda.is_available", return_value=True):
        model = peer.from_pretrained("float", auto_gptq.BaseQuantizeConfig(**settings))
    with (
        mock.patch("auto_gptq.modeling._base.CUDA_0", torch.device("cpu")),
        mock.patch("torch.cuda.synchronize"),
    ):
        model.quantize(EXAMPLES)
    model.save_quantized("out")
    model = peer.from_quantized(
        "out", device="cpu", use_cuda_fp16=False, disable_exllama=True, disable_exllamav2=True
    ).model
    return [weight_of(model.get_submodule(name), name) for name in LAYERS]


def awq_weights(dequantize_gemm, bits, group_size):
    stored = load_file("out/model.safetensors")
    parts = ([stored[f"{n}.{part}"] for part in ("qweight", "qzeros", "scales")] for n in LAYERS)
    return [dequantize_gemm(q, z, s.float(), bits, group_size).T for q, z, s in parts]


def autoawq(settings):
    """its dequantize_gemm on the saved tensors, with the scales in float32"""
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    model = AutoAWQForCausalLM.from_pretrained("float", device_map="cpu")
    data = {"calib_data": CALIBRATION.tolist(), "max_calib_seq_len": 64}
    # Its search for clipping needs a multiple of 64 outputs, and v_proj has 32.
    model.quantize(tokenizer(), settings, apply_clip=False, **data)
    model.save_quantized("out")
    return awq_weights(dequantize_gemm, settings["w_bit"], settings["q_group_size"])


def autoround(settings):
    """the float32 forward pass of its own torch QuantLinear, reloaded through transformers; for
    AWQ packing, its dequantize_gemm on the saved tensors, with the scales in float32"""
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    settings = json.loads(json.dumps(settings))  # it fills in layer_config
    data = {"dataset": list(CALIBRATION.split(1)), "nsamples": 16, "seqlen": 64}
    model = open_with_transformers("float", torch.float16)
    tuner = AutoRound(model, tokenizer(), iters=10, device_map="cpu", **data, **settings)
    tuner.quantize_and_save("tuned")
    (config,) = Path("tuned").rglob("config.json")
    config.parent.rename("out")
    if "awq" in json.loads(Path("out/quantization_config.json").read_text())["packing_format"]:
        return awq_weights(dequantize_gemm, settings["bits"], settings["group_size"])
    reader = transformers.AutoRoundConfig(backend="torch")
    model = open_with_transformers("out", torch.float16, quantization_config=reader)
    return [weight_of(model.get_submodule(name), name) for name in LAYERS]


def bnb(settings):
    """reloaded through transformers; its dequantize_4bit, to float32"""
    from bitsandbytes.functional import dequantize_4bit

    config = transformers.BitsAndBytesConfig(**settings)
    model = open_with_transformers("float", torch.float16, quantization_config=config)
    model.save_pretrained("out")
    model = open_with_transformers("out", torch.float32)
    weights = [model.get_submodule(name).weight for name in LAYERS]
    for weight in weights:
        weight.quant_state.dtype = torch.float32
    return [dequantize_4bit(weight.data, weight.quant_state) for weight in weights]


def gptqmodel(settings):
    """reloaded with GPTQModel.load; its dequantize_weight, with the scales in float32"""
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    torch.compiler.set_stance("force_eager")
    # Its other packer takes minutes to compile.
    config = QuantizeConfig(**settings, offload_to_disk=False, pack_impl="original")
    model = GPTQModel.load("float", config, dtype=torch.float16, device="cpu")
    model.quantize(EXAMPLES)
    model.save("out")
    model = GPTQModel.load("out", device="cpu", dtype=torch.float16, backend=BACKEND.TORCH).model
    return [model.get_submodule(name).float().dequantize_weight().T for name in LAYERS]


def llmcompressor(settings):
    """reloaded through transformers in float32 and decompressed by compressed-tensors; the
    activations and the cache are not rounded"""
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    # Left to itself, it does not pack the weights of layers whose inputs are quantized.
    (group,) = settings["config_groups"].values()
    format = "pack-quantized" if "input_activations" in group else None
    model = open_with_transformers("float", torch.float16)
    oneshot(
        model=model,
        processor=tokenizer(),
        recipe=QuantizationModifier(ignore=["lm_head"], **settings),
        dataset=Dataset.from_list(EXAMPLES),
        num_calibration_samples=len(EXAMPLES),
        max_seq_length=64,
    )
    model.save_pretrained("out", save_compressed=True, quantization_format=format)
    reader = transformers.CompressedTensorsConfig(run_compressed=False)
    model = open_with_transformers("out", torch.float32, quantization_config=reader)
    return [model.get_submodule(name).weight for name in LAYERS]


def w4(**more):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, **more}}}


STATIC = {"num_bits": 8, "strategy": "tensor", "dynamic": False, "symmetric": True}
ASYMMETRIC = {"bits": 4, "group_size": 32, "sym": False}
SAMPLES = {
    "autoawq-gemm": {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"},
    "autogptq-act-order": {"bits": 4, "group_size": 32, "desc_act": True},
    "autoround-sym": {"bits": 4, "group_size": 32},
    # The default export packs asymmetric weights as AWQ if all have 4 bits, and plainly if not.
    "autoround-asym-awq": ASYMMETRIC,
    "autoround-asym-mixed": ASYMMETRIC | {"layer_config": {LAYERS[-1]: {"bits": 2}}},
    "bnb-nf4-double": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
    },
    "gptqmodel-asym": ASYMMETRIC,
    "llmcompressor-w4a16": w4(),
    "llmcompressor-kv-scales": w4() | {"kv_cache_scheme": STATIC | {"type": "float"}},
    "llmcompressor-input-scale": w4(input_activations=STATIC | {"type": "int"}),
}
TOOLS = {
    "autoawq": (autoawq, ["autoawq"]),
    "autogptq": (autogptq, ["auto-gptq"]),
    "autoround": (autoround, ["auto-round"]),
    "bnb": (bnb, ["bitsandbytes"]),
    "gptqmodel": (gptqmodel, ["gptqmodel"]),
    "llmcompressor": (llmcompressor, ["llmcompressor", "compressed-tensors"]),
}


def make(name):
    """Make one sample, with the current folder as scratch space."""
    quantize, packages = TOOLS[name.split("-")[0]]
    model = float_model()
    with torch.no_grad():
        unquantized = model(PROMPTS).logits
    float_model().half().save_pretrained("float")
    tokenizer().save_pretrained("float")
    weights = quantize(SAMPLES[name])

    # AWQ rescales the norms, so the float tensors too come from the saved file.
    (file,) = Path("out").glob("*.safetensors")
    state = load_file(file) | {f"{n}.weight": w for n, w in zip(LAYERS, weights, strict=True)}
    model.load_state_dict({key: state[key] for key in model.state_dict()})
    with torch.no_grad():
        logits = model(PROMPTS).logits
    distance = float((logits - unquantized).norm() / unquantized.norm())
    assert all(weight.dtype == torch.float32 for weight in weights)
    assert 0.01 < distance < 0.5, f"{name} is at {distance} from the model that it came from"

    folder = HERE / name
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "expected").mkdir(parents=True)
    for pattern in KEPT:
        for path in Path("out").glob(pattern):
            shutil.copyfile(path, folder / path.name)
    save_file({"input_ids": PROMPTS, "logits": logits}, folder / "expected/expected.safetensors")
    origin = {
        "made_by": "make.py",
        "versions": {
            package: importlib.metadata.version(package)
            for package in (*packages, "transformers", "torch")
        },
        "model": "a random one-block Llama in float16",
        "settings": SAMPLES[name],
        "weights_dequantized_by": " ".join(quantize.__doc__.split()),
        "rel_l2_to_unquantized": round(distance, 5),
    }
    (folder / "ORIGIN.json").write_text(json.dumps(origin, indent=1) + "\n")


if __name__ == "__main__":
    names = [name for name in SAMPLES if name.startswith(tuple(sys.argv[1:]))]
    if not names:
        sys.exit(__doc__)
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)  # relative paths keep this machine's out of the configs
            make(name)
            os.chdir(HERE)
