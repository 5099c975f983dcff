"""Tiny models on the decoder, and ways to see which path a call takes."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import qbackends
from helpers import tiny
from qbackends_cpu.decoder import CpuDecoder

transformers = pytest.importorskip("transformers", minversion="5.1")
CACHE = (
    "cache"
    if "cache" in transformers.modeling_outputs.BaseModelOutputWithPast.__annotations__
    else "past_key_values"
)


def quantized(family="llama", scheme="int8", dtype=torch.float32, options=None, **changes):
    """With int8, inputs keep 16 bits, so the decoder stays close to the model's own code."""
    model = tiny(family, **changes)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            is_offset = "bias" in name or family.startswith("gemma")
            torch.nn.init.normal_(parameter, 0 if is_offset else 1, 0.3)
    return qbackends.apply(model.to(dtype), scheme, **options or {})


@contextmanager
def steps(model):
    """The runs of each step that the decoder takes inside the block, its trial left out."""
    qbackends.report(model)
    seen, real = [], CpuDecoder.step

    def step(self, runs, logits):
        seen.append(runs)
        return real(self, runs, logits)

    with mock.patch.object(CpuDecoder, "step", step):
        yield seen


def generate(model, ids, count=6, **options):
    """Greedy unless the options say otherwise. Zeros in ``ids`` are padding."""
    options = {"do_sample": False, "attention_mask": (ids != 0).long(), **options}
    return model.generate(ids, max_new_tokens=count, **options)


def new_cache(model):
    return transformers.DynamicCache(config=model.config)


@torch.no_grad()
def fed(model, ids, sizes, cache=None, **options):
    """The logits of ``ids``, given to the model in chunks of these sizes."""
    options[CACHE] = new_cache(model) if cache is None else cache
    return torch.cat([model(chunk, **options).logits for chunk in ids.split(sizes, dim=1)], dim=1)
