"""What each of two ranks does in test_tensor_parallel.py. It saves what it saw."""

import sys
from pathlib import Path

import torch
import transformers
from transformers.distributed import DistributedConfig

import qbackends
from helpers import layers, logits, token_ids

folder = Path(sys.argv[1])


def sharded(name, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder / name, distributed_config=DistributedConfig(tp_size=2), **options
    )


def observe(model):
    weights = [layer.unpack() for layer in layers(model).values()]
    embedded = torch.ones(1, 3, 64, requires_grad=True)
    model(inputs_embeds=embedded).logits.square().sum().backward()
    return {
        "logits": logits(model),
        "tokens": model.generate(token_ids(), max_new_tokens=4, do_sample=False),
        "gradient": embedded.grad,
        "codes": sum(weight.in_features * weight.out_features for weight in weights),
        "backends": {layer.backend for layer in layers(model).values()},
    }


def refusal(action):
    try:
        action()
    except qbackends.Error as error:
        return str(error)


seen = {}
for name, scheme, backend in [
    ("tied", "int4-g32", "reference"),
    ("untied", "int4-g32", "cpu"),
    ("untied", "int4-g64", "reference"),
    ("tied", "int8", "cpu"),
]:
    seen[name, scheme, backend] = observe(qbackends.apply(sharded(name), scheme, backend=backend))
config = qbackends.QuantConfig("int4-g32", backend="reference")
seen["config"] = observe(sharded("tied", quantization_config=config))
for name in ("tied", "untied"):
    seen["saved", name] = observe(qbackends.apply(sharded(f"{name}-int4"), backend="reference"))
seen["cut"] = refusal(lambda: qbackends.apply(sharded("odd"), "int4-g32"))
seen["save"] = refusal(lambda: qbackends.save(qbackends.apply(sharded("tied")), folder / "out"))
torch.save(seen, folder / f"rank{torch.distributed.get_rank()}.pt")
torch.distributed.destroy_process_group()
