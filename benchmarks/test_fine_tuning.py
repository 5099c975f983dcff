"""LoRA on SmolLM2, on a float32 base and on an int4 one: the loss, and the peak memory.

Run ``pytest benchmarks/test_fine_tuning.py -s``. Each run has a process of its own.
"""

import json
import subprocess
import sys

CHILD = """
import json, resource, sys, time
import peft, torch, transformers, qbackends

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
base = qbackends.load(name, scheme=None if sys.argv[1] == "float32" else sys.argv[1])
torch.manual_seed(0)
config = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
model = peft.get_peft_model(base, config).train()
text = " ".join(f"Ferry {n} leaves pier {n * 7 % 11} at {n * 5 % 12 + 1}." for n in range(20))
ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :128]
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
losses, start = [], time.perf_counter()
for _ in range(12):
    loss = model(ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
figures = {"first loss": losses[0], "last loss": losses[-1]}
figures["seconds a step"] = (time.perf_counter() - start) / len(losses)
unit = 1 if sys.platform == "darwin" else 1024
figures["peak MiB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20
print(json.dumps(figures))
"""


def train(base):
    return json.loads(subprocess.check_output([sys.executable, "-c", CHILD, base]))


def test_lora_on_int4_against_float(benchmark):
    runs = benchmark.pedantic(lambda: {base: train(base) for base in ("float32", "int4")}, rounds=1)
    benchmark.extra_info.update(runs)
    for base, figures in runs.items():
        print(f"\n{base}: " + ", ".join(f"{key} {value:.2f}" for key, value in figures.items()))
        assert figures["last loss"] < figures["first loss"] / 2
