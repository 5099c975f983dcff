"""A user's program, written against version 1. It is never updated.

It runs in an empty folder, with v1_plugin.py installed, and takes the path of a float model.
"""

import copy
import json
import pickle
import sys
import warnings

import peft
import torch
import transformers
from typer.testing import CliRunner

import qbackends
from qbackends import Linear, QuantConfig, QuantWeight, Scheme
from qbackends.cli import app

FLOAT, IDS = sys.argv[1], torch.arange(3, 27).view(2, 12)
Auto = transformers.AutoModelForCausalLM
torch.manual_seed(0)


@torch.no_grad()
def logits(model):
    return model(IDS).logits


def command(*words):
    result = CliRunner().invoke(app, list(words), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


# The plugin outranks the built-in backends, and agrees with the reference.
model = qbackends.apply(Auto.from_pretrained(FLOAT), "int4-g16", skip="o_proj", head="int8")
rows = {row.name: row for row in qbackends.report(model).layers}
up, out = rows["model.layers.0.mlp.up_proj"], rows["model.layers.0.self_attn.o_proj"]
assert (up.scheme, up.backend, out.scheme, out.backend) == ("int4-g16", "released", None, None)
assert "skip" in out.reason
assert 0 < up.nbytes < qbackends.report(model).nbytes < qbackends.report(model).float_nbytes
assert model.config.quantization_config["quant_method"] == "qbackends"
expected = logits(model)
for backend in ("released:gain=1", ["cpu:turns=0", "reference"], "cpu:isa=portable", "reference"):
    torch.testing.assert_close(
        logits(qbackends.apply(model, backend=backend)), expected, rtol=0, atol=0.2
    )
expected = logits(model)
assert model.generate(IDS[:1], min_new_tokens=3, max_new_tokens=3).shape == (1, 15)
assert torch.equal(logits(pickle.loads(pickle.dumps(copy.deepcopy(model)))), expected)

# The three ways in give one model, and each way out gives it back.
options = {"skip": ["o_proj"], "backend": "reference"}
loaded = qbackends.load(FLOAT, scheme="int4-g16", dtype=torch.float32, device="cpu", **options)
assert torch.equal(logits(loaded), expected)
loaded = Auto.from_pretrained(FLOAT, quantization_config=QuantConfig("int4-g16", **options))
assert torch.equal(logits(loaded), expected)
assert qbackends.save(model, "mixed") == "compressed-tensors"
assert qbackends.save(model, "ours", format="qbackends") == "qbackends"
model.save_pretrained("theirs")
for folder in ("mixed", "ours", "theirs"):
    assert torch.equal(logits(qbackends.load(folder, backend="reference")), expected)
assert torch.equal(logits(qbackends.apply(Auto.from_pretrained("ours"), **options)), expected)
for scheme, format in (("int4-g32", "gptq"), ("int8", "gptq"), ("nf4-g32", "bitsandbytes")):
    assert qbackends.save(qbackends.load(FLOAT, scheme=scheme, head=None), format) == format

# Calibration and evaluation.
data = torch.randint(3, 32, (16, 32))
calibrated = qbackends.load(FLOAT, scheme="int3-g16", calibration=data)
rounded = qbackends.load(FLOAT, scheme=lambda name, module: Scheme(3, 16, False))
scores = [qbackends.evaluate(m, data, qbackends.load(FLOAT)) for m in (calibrated, rounded)]
assert 0 < scores[0].kl < scores[1].kl
assert scores[0].tokens == 16 * 31

# One layer, and its weight.
layer = Linear.from_float(torch.nn.Linear(64, 8), "int4-g32", backend="reference")
x, weight = torch.randn(3, 64), layer.unpack()
assert isinstance(layer, torch.nn.Linear)
assert list(layer.state_dict()) == ["weight", "packed", "scales", "zeros", "bias"]
assert layer.state_dict()["weight"].tolist() == [1, 64, 4, 32, 0, 0, 0]
assert layer.spec == qbackends.LayerSpec(Scheme.parse("int4-g32"), 64, 8, x.device, x.dtype)
assert torch.equal(layer.weight, layer.dequantize())
twin = QuantWeight.from_codes(weight.scheme, weight.codes(), weight.scales, weight.zeros)
assert torch.equal(Linear(twin, layer.bias, backend="reference")(x), layer(x))
layer.weight.data = torch.ones(8, 64)
torch.testing.assert_close(layer.dequantize(), torch.ones(8, 64), rtol=0, atol=0.01)

# LoRA, with a head that trains in full, and a merge.
settings = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
adapted = peft.get_peft_model(qbackends.load("ours"), settings)
adapted(IDS, labels=IDS).loss.backward()
assert adapted.lm_head.weight.grad.any()
assert isinstance(adapted.merge_and_unload().model.layers[0].self_attn.q_proj, Linear)

# Errors and warnings.
for error, call in (
    (qbackends.UsageError, lambda: qbackends.apply(model, "integers")),
    (qbackends.BackendError, lambda: qbackends.apply(model, backend="absent")),
    (qbackends.CheckpointError, lambda: qbackends.load("./no/such/folder")),
    (qbackends.CalibrationError, lambda: qbackends.load(FLOAT, calibration=[])),
    (qbackends.InputError, lambda: layer(torch.ones(5))),
    (qbackends.WeightError, lambda: layer.weight.fill_(torch.nan)),
):
    try:
        call()
    except error:
        continue
    sys.exit(f"no {error.__name__} was raised")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    qbackends.apply(Auto.from_pretrained(FLOAT), skip="nothing")
assert qbackends.QuantWarning in {warning.category for warning in caught}

# The command line.
command("quantize", FLOAT, "a", "--scheme", "int4-g32", "--format", "gptq", "--head", "float")
command("convert", "a", "b", "--format", "awq")
found = json.loads(command("inspect", "b", "--json"))
assert (found["format"], found["quantized"]["int4-g32"]["count"], found["damage"]) == ("awq", 7, [])
command("quantize", FLOAT, "c", "--format", "gptq")
assert "int4-g32" in json.loads(command("inspect", "c", "--json"))["quantized"]
print("finished")
