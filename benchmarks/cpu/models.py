"""Whole models as contenders. Each has ``generate``, ``logits`` and ``weight_bytes``."""

import copy
import os
from functools import cache
from importlib.util import find_spec
from unittest import mock

import torch
import transformers
from torch import nn

import qbackends

from . import llamacpp

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FREE = "transformers without matmuls"


def request(ids, count):
    return {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "do_sample": False,
        "eos_token_id": 10**6,  # never made; min_new_tokens would add work to each step
        "max_new_tokens": count,
        "pad_token_id": 0,
    }


class Transformers:
    """A model behind transformers' own ``generate``, greedy, with default settings."""

    def __init__(self, model):
        self.model = model.eval()

    def generate(self, ids, count):
        self.model.generate(**request(ids, count))

    def logits(self, ids):
        return self.model(ids, use_cache=False).logits[0].float()

    def weight_bytes(self):
        tensors = [*self.model.parameters(), *self.model.buffers()]
        for parameter in list(tensors):  # bitsandbytes hangs its scales on the weight
            state = getattr(parameter, "quant_state", None)
            tensors += [] if state is None else [state.absmax]
        return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


class FreeLinear(nn.Module):
    """Returns a result that it made earlier."""

    def __init__(self, outputs):
        super().__init__()
        self.result = cache(lambda shape: torch.randn(*shape, outputs))

    def forward(self, x):
        return self.result(x.shape[:-1])


def twin(model):
    """A copy that shares the parameters, which replacing its layers leaves untouched."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def free(model):
    model = twin(model)
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear):
            model.set_submodule(name, FreeLinear(module.out_features))
    return Transformers(model)


def ours(model, *schemes):
    return {f"qbackends {s}": Transformers(qbackends.apply(twin(model), s)) for s in schemes}


def unfused(model, scheme):
    with mock.patch.dict(os.environ, QBACKENDS_FUSE="0"):
        return {f"{name}, not fused": found for name, found in ours(model, scheme).items()}


def large_llama(blocks):
    config = transformers.LlamaConfig(
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=1,
        num_attention_heads=32,
        num_key_value_heads=4,
        vocab_size=49152,
        tie_word_embeddings=False,
    )
    model = transformers.LlamaForCausalLM(config)
    for index in range(1, blocks):  # copies are far quicker than random numbers
        model.model.layers.append(copy.deepcopy(model.model.layers[0], {id(config): config}))
        model.model.layers[index].self_attn.layer_idx = index
    config.num_hidden_layers = blocks
    return model


def small_llama(dtype=torch.float32, **settings):
    return transformers.AutoModelForCausalLM.from_pretrained(SMALL, dtype=dtype, **settings)


def small_contenders(folder):
    model = small_llama()
    found = {**ours(model, "int4", "int8"), **llamacpp.contenders(model, folder)}
    found["float32"] = Transformers(model)
    if find_spec("bitsandbytes"):
        for name, settings in (
            ("int8", {"load_in_8bit": True}),
            ("NF4", {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
        ):
            config = transformers.BitsAndBytesConfig(**settings)
            loaded = small_llama(quantization_config=config, device_map="cpu")
            found[f"bitsandbytes {name}"] = Transformers(loaded)
    return found


def turns(contenders, prompt, count, fewer=()):
    """Each contender's turn at ``count`` new tokens after ``prompt`` random ones; those in
    ``fewer`` make a quarter as many. A unit is a token that goes through the model."""
    ids = torch.randint(1000, 40000, (1, prompt))

    def turn(contender, count):
        def run():
            contender.generate(ids, count)
            return prompt + count - 1

        return run

    return {
        name: turn(contender, max(1, count // 4) if name.startswith(tuple(fewer)) else count)
        for name, contender in contenders.items()
    }


def show_speed(race, column, seconds):
    race.show(column, {name: 1 / value for name, value in seconds.items()})


def show_setup(race, contenders):
    sizes = {name: c.weight_bytes() / 1e6 for name, c in contenders.items() if name != FREE}
    race.show("weights, MB", sizes)
    race.note(llamacpp.describe() if llamacpp.INSTALLED else "llama.cpp was not installed.")
