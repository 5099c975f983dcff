"""Write the files that stand for what users saved with a release.

Run it once for each release, with that release installed: ``python tests/released/make.py FOLDER``.
A folder that has been committed is never written again, since users cannot write theirs again.
"""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import qbackends
from qbackends.nn.joined import Joined
from qbackends.nn.scaled import Scaled

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from surface import commands, functions

IDS = torch.arange(3, 15).view(2, 6)
REFERENCE = {"backend": "reference"}


def tiny(family="llama", **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    settings = sizes | tokens | {"initializer_range": 0.2, "max_position_embeddings": 32}
    settings |= {"num_attention_heads": 2} if family in ("gpt2", "gpt_neox") else heads
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def mixed(name, module):
    schemes = {"q_proj": "int2-g16", "k_proj": "int3-g16-sym", "v_proj": "int8-g16"}
    schemes |= {"gate_proj": "nf4-g32", "up_proj": "fp4-g32", "down_proj": "int4-g48"}
    return schemes.get(name.rpartition(".")[2])


def models():
    """Between them, these hold every module class that qbackends puts into a model."""
    yield "tied", qbackends.apply(tiny(tie_word_embeddings=True), "int4", **REFERENCE)
    yield "mixed", qbackends.apply(tiny(attention_bias=True), mixed, **REFERENCE)
    yield "scaled-embedding", qbackends.apply(tiny("gemma3_text"), "int4", **REFERENCE)
    yield "conv1d", qbackends.apply(tiny("gpt2"), "int4", **REFERENCE)
    yield "experts", qbackends.apply(tiny("mixtral", num_local_experts=3), "int4", **REFERENCE)
    batched = tiny("llama4_text", num_local_experts=2, intermediate_size_mlp=32)
    yield "batched-experts", qbackends.apply(batched, "int4", **REFERENCE)

    model = qbackends.apply(tiny(), "int4-g16", head=None, **REFERENCE)
    mlp = model.model.layers[0].mlp
    shuffled = replace(mlp.down_proj.unpack(), perm=torch.randperm(64))
    mlp.down_proj = qbackends.Linear(shuffled, **REFERENCE)
    yield "act-order", model

    model = qbackends.apply(tiny("phi3"), "int4", **REFERENCE)
    halves = [nn.Linear(32, 64, bias=False) for _ in range(2)]
    parts = zip(halves, ("int4", "int8"), strict=True)
    joined = Joined([qbackends.Linear.from_float(*part, **REFERENCE) for part in parts])
    model.model.layers[0].mlp.gate_up_proj = joined.eval()
    yield "joined", model

    model = qbackends.apply(tiny("gpt_neox"), "int4", **REFERENCE)
    mlp = model.gpt_neox.layers[0].mlp
    mlp.act = Scaled(mlp.act, torch.rand(64) + 0.5)
    yield "activation-scales", model


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.hidden = nn.Embedding(32, 32), nn.Linear(32, 32)
        self.lm_head = nn.Linear(32, 32, bias=False)
        self.lm_head.weight = self.table.weight

    def forward(self, ids):
        return self.lm_head(self.hidden(self.table(ids)).tanh())


@torch.no_grad()
def main():
    expected = {"input_ids": IDS}
    for kind in ("pickles", "programs"):
        Path(kind).mkdir()
    for name, model in models():
        expected[name] = model(IDS).logits
        qbackends.save(model, f"folders/{name}", "qbackends")
        torch.save(model, f"pickles/{name}.pt")
        if name == "tied":
            model.save_pretrained("folders/tied-by-transformers")
            torch.save(model.state_dict(), "state_dict.pt")
    expected["tied-by-transformers"] = expected["tied"]

    tiny().save_pretrained("float")
    config = qbackends.QuantConfig("int4", **REFERENCE)
    model = transformers.AutoModelForCausalLM.from_pretrained("float", quantization_config=config)
    expected["from-pretrained"] = model(IDS).logits
    torch.save(model, "pickles/from-pretrained.pt")

    layer = model.model.layers[0].mlp.up_proj
    values = {
        "scheme": layer.scheme,
        "spec": layer.spec,
        "weight": layer.unpack(),
        "report": qbackends.report(model),
        "evaluation": qbackends.evaluate(model, IDS, tiny()),
        "config": config,
    }
    expected["weight"] = layer.dequantize()
    torch.save(values, "values.pt")

    targets = {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["lm_head"]}
    settings = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", **targets)
    adapted = peft.get_peft_model(qbackends.load("folders/mixed", **REFERENCE), settings)
    adapted.lm_head.weight.mul_(1.5)
    expected["adapter"] = adapted(IDS).logits
    adapted.save_pretrained("adapter")
    Path("adapter/README.md").unlink()

    settings = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["lm_head", "v_proj"])
    adapted = peft.get_peft_model(qbackends.load("folders/mixed", **REFERENCE), settings)
    expected["head-adapter"] = adapted(IDS).logits
    adapted.save_pretrained("head-adapter")
    Path("head-adapter/README.md").unlink()

    for backend in ("reference", "cpu"):
        torch.manual_seed(0)
        model = qbackends.apply(Lookup(), "int4", backend=backend)
        expected[f"program-{backend}"] = model(IDS)
        program = torch.export.export(model, (IDS,))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds this machine's paths
        torch.export.save(program, f"programs/{backend}.pt2")

    save_file({name: tensor.clone() for name, tensor in expected.items()}, "expected.safetensors")
    surface = {"functions": functions(), "commands": commands()}
    Path("surface.json").write_text(json.dumps(surface, indent=1) + "\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    main()
