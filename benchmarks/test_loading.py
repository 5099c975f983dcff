"""Time and peak private memory of ``load``, from 135M weights to ten times that.

Run ``pytest benchmarks/test_loading.py -s``. Each load has a process of its own. Its time leaves
out imports; its memory is the whole process's, torch included. The files are in the page cache.
"""

import shutil
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from qbackends import LayerSpec, Scheme
from qbackends.checkpoints.containers.writing import write_tensors
from qbackends.samples import random_weight
from qbackends_formats import gptq

# vocabulary, width, MLP width, blocks, heads, key-value heads
SHAPES = {
    "135M": (49152, 576, 1536, 30, 9, 3),  # SmolLM2-135M
    "360M": (49152, 960, 2560, 32, 15, 5),  # SmolLM2-360M
    "1.2B": (128256, 2048, 8192, 16, 32, 8),  # Llama-3.2-1B
    "1.4B": (49152, 2048, 8192, 21, 32, 8),
}
CHILD = """
import sys, time, torch
from transformers import LlamaForCausalLM
from qbackends import load
path = sys.argv[1]
start = time.perf_counter()
model = {call}
print(time.perf_counter() - start)
assert model(torch.tensor([[1]])).logits.isfinite().all()
"""


def write(folder, size, kind):
    """A random Llama in bfloat16, or in GPTQ's int4-g128 with or without act-order."""
    vocabulary, width, inner, blocks, heads, groups = SHAPES[size]
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=blocks,
        num_attention_heads=heads,
        num_key_value_heads=groups,
        tie_word_embeddings=True,
        dtype="bfloat16",
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in LlamaForCausalLM(config).named_parameters()}
    generator, made = torch.Generator().manual_seed(0), {}
    noise = torch.randn(1_000_003, generator=generator).mul(0.02).bfloat16()

    def make(shape, quantized):
        if not quantized:
            return {
                "weight": noise.repeat(shape.numel() // len(noise) + 1)[: shape.numel()].view(shape)
            }
        spec = LayerSpec(Scheme(4, 128), shape[1], shape[0], torch.device("cpu"), torch.float32)
        perm = torch.randperm(shape[1], generator=generator) if kind == "act-order" else None
        return gptq.encode(replace(random_weight(spec), perm=perm))

    def tensors():
        for name, shape in shapes.items():
            key = shape, kind != "bfloat16" and "_proj" in name
            made[key] = made.get(key) or make(*key)
            yield from ((name.removesuffix("weight") + k, v) for k, v in made[key].items())

    write_tensors(folder, tensors(), {})
    return sum(shape.numel() for shape in shapes.values())


def measure(call, folder):
    """Seconds, and the peak MiB of resident memory that no file backs."""
    command = [sys.executable, "-c", CHILD.format(call=call), str(folder)]
    peak = 0
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        while child.poll() is None:
            memory = child.memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.01)
        assert child.returncode == 0
        return float(child.stdout.read()), peak / 2**20


@pytest.fixture
def scratch(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def record(benchmark, name, figures):
    benchmark.extra_info.update(figures)
    print(f"\n{name}: " + ", ".join(f"{key} {value:.2f}" for key, value in figures.items()))


@pytest.mark.parametrize("size", SHAPES)
def test_quantizing_a_float_checkpoint(benchmark, scratch, size):
    weights = write(scratch, size, "bfloat16")
    seconds, peak = benchmark.pedantic(measure, ('load(path, scheme="int4")', scratch), rounds=1)
    figures = {"seconds": seconds, "MiB": peak, "seconds a billion": seconds / weights * 1e9}
    record(benchmark, f"{size} to int4", figures)


@pytest.mark.parametrize("kind", ["gptq", "act-order"])
@pytest.mark.parametrize("size", SHAPES)
def test_gptq_against_transformers_in_float32(benchmark, scratch, size, kind):
    write(scratch / "float", size, "bfloat16")
    write(scratch / "gptq", size, kind)
    ours, theirs = [], []

    def turn():
        ours.append(measure("load(path)", scratch / "gptq"))
        call = "LlamaForCausalLM.from_pretrained(path, dtype=torch.float32)"
        theirs.append(measure(call, scratch / "float"))

    benchmark.pedantic(turn, rounds=2)
    (seconds, peak), (their_seconds, their_peak) = min(ours), min(theirs)
    figures = {"seconds": seconds, "MiB": peak, "transformers' seconds": their_seconds}
    figures |= {"transformers' MiB": their_peak, "time ratio": seconds / their_seconds}
    record(benchmark, f"{size} {kind}", figures)
