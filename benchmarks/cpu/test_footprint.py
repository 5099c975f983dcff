"""What a chat costs a new process: the time to load, and memory as the prompt grows."""

import json
import subprocess
import sys

import pytest

import qbackends

from . import models

CHILD = """
import json, sys, time, torch
from transformers import LlamaForCausalLM
from qbackends import load

def memory(field):
    return next(int(x.split()[1]) for x in open("/proc/self/status") if x.startswith(field)) / 1024

start = time.perf_counter()
model = load(sys.argv[1])
figures = {"load, s": time.perf_counter() - start}
ids = torch.randint(1000, 40000, (1, int(sys.argv[2])))
start = time.perf_counter()
model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=2, do_sample=False)
figures |= {"prompt, s": time.perf_counter() - start, "peak, MiB": memory("VmHWM")}
print(json.dumps(figures))
"""
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.mark.filterwarnings("ignore::qbackends.QuantWarning")
def test_footprint(race, tmp_path):
    qbackends.save(qbackends.load(models.SIZES["1.7B"], scheme="int4"), tmp_path / "model")

    def measure():
        command = [sys.executable, "-c", CHILD, tmp_path / "model"]
        return {
            f"{length:,} tokens": json.loads(subprocess.check_output([*command, str(length)]))
            for length in (128, 2048, 8190)
        }

    found = race.benchmark.pedantic(measure, rounds=1)
    race.record["title"] = "the 1.7B in a new process"
    for column in ("load, s", "prompt, s", "peak, MiB"):
        race.show(column, {name: figures[column] for name, figures in found.items()})
    _, middle, long = found.values()
    race.target("1.7B, seconds to load", sorted(f["load, s"] for f in found.values())[1], most=2.75)
    race.target("1.7B, peak MiB at 2,048 tokens", middle["peak, MiB"], most=2000)
    # A token's keys and values take 192 KiB. It costs 3.2 billion operations in the linear layers,
    # and 0.2 million for each earlier token, in float32, where they run at about half the rate.
    growth = (long["peak, MiB"] - middle["peak, MiB"]) / ((8190 - 2048) * 192 / 1024)
    race.target("1.7B, growth of memory to 8,190 tokens, over the cache's", growth, most=1.15)
    work = [n * (3.2e9 + 2 * 0.197e6 * n / 2) for n in (2048, 8190)]
    growth = (long["prompt, s"] / middle["prompt, s"]) / (work[1] / work[0])
    race.target("1.7B, growth of time to 8,190 tokens, over the work's", growth, most=1.2)
