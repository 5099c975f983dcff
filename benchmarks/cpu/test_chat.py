"""Chats on SmolLM2's real weights, against llama.cpp at the better of its settings."""

import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import transformers

import qbackends

from . import llamacpp, models

OURS, RIVAL = "qbackends int4", "llama.cpp Q4_0"
# users, prompt tokens, and the least ratios to llama.cpp for the prompt and for decoding
CHATS = {
    "135M": [(1, 128, 1.8, 1.2), (1, 2048, 2.0, 1.5), (8, 64, 1.5, 1.2)],
    "1.7B": [(1, 128, 2.2, 1.15), (1, 2048, 2.2, 1.25), (8, 32, 2.0, 1.8)],
}
NEW_TOKENS = {"135M": 64, "1.7B": 24}
SAMPLING = {"temperature": 0.8, "top_p": 0.95, "min_p": 0.02, "repetition_penalty": 1.1}
EDIT = """Repeat this function exactly, but rename `total` to `result`.

def mean_and_spread(values):
    total = 0.0
    for value in values:
        total += value
    mean = total / len(values)
    spread = sum((value - mean) ** 2 for value in values) / len(values)
    return mean, spread ** 0.5
"""
QUESTION = "Why is the sky blue?"


@pytest.fixture(scope="module", params=models.SIZES)
def size(request):
    return request.param


@pytest.fixture(scope="module")
def contenders(size, tmp_path_factory):
    model = models.smollm(size)
    found = models.ours(model, "int4", "int8") | {"float32": models.Transformers(model)}
    return found | llamacpp.contenders(model, tmp_path_factory.mktemp(size))


def pick(contenders, *names):
    return {name: contenders[name] for name in names if name in contenders}


@pytest.mark.parametrize("case", range(3))
def test_chat(race, size, contenders, case):
    users, length, *floors = CHATS[size][case]
    work, is_first = f"{users} × {length:,}", case == 0  # noqa: RUF001
    chosen = contenders if is_first else pick(contenders, OURS, RIVAL)
    rounds = 3 if size == "1.7B" and length > 128 else 7
    for phase, floor in zip(
        models.chat(race, f"{size}, {work}", chosen, users, length, NEW_TOKENS[size], rounds),
        floors,
        strict=True,
    ):
        race.against(phase, OURS, RIVAL, floor, llamacpp.EXCUSE)
        if is_first and size == "1.7B":
            over_float, over_q8 = (2.3, 1.3) if phase.endswith("prompt") else (6, 1)
            race.against(phase, OURS, "float32", over_float)
            race.against(phase, "qbackends int8", "llama.cpp Q8_0", over_q8, llamacpp.EXCUSE)
    if is_first:
        race.note(llamacpp.describe() if llamacpp.INSTALLED else "llama.cpp was not installed.")


@contextmanager
def busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def test_beside_a_busy_process(race, size, contenders):
    chosen = pick(contenders, OURS, RIVAL)
    with busy_process():
        for phase in models.chat(race, f"{size}, busy", chosen, 1, 128, NEW_TOKENS[size], 3):
            race.against(phase, OURS, RIVAL, 1, llamacpp.EXCUSE)


def asking(size, text):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.SIZES[size])
    turn = [{"role": "user", "content": text}]
    options = {"add_generation_prompt": True, "return_tensors": "pt", "return_dict": True}
    return tokenizer.apply_chat_template(turn, **options)["input_ids"]


def new_tokens(model, ids, **options):
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options).numel() - ids.numel()


def test_sampling(race, size, contenders):
    count = 2 * NEW_TOKENS[size]
    options = {"max_new_tokens": count, "min_new_tokens": count}
    answer = partial(new_tokens, contenders[OURS].model, asking(size, QUESTION), **options)
    turns = {
        "greedy": partial(answer, do_sample=False),
        "sampling with top-k": partial(answer, do_sample=True, top_k=50, **SAMPLING),
        "sampling without top-k": partial(answer, do_sample=True, top_k=0, **SAMPLING),
    }
    models.show_speed(race, f"{size}, tokens/s", race.run("sampling", turns, rounds=9))
    for name in list(turns)[1:]:
        race.against(size, name, "greedy", 0.9)


@pytest.mark.parametrize("task", ["edit", "question"])
def test_drafts(race, size, contenders, task):
    ids = asking(size, EDIT if task == "edit" else QUESTION)
    answer = partial(new_tokens, contenders[OURS].model, ids, do_sample=False, max_new_tokens=80)
    turns = {"greedy": answer, "prompt lookup": partial(answer, prompt_lookup_num_tokens=3)}
    if size != "135M":
        assistant = qbackends.apply(models.smollm("135M"), "int4")
        turns["assisted by the 135M"] = partial(answer, assistant_model=assistant)
    models.show_speed(race, f"{size}, {task}, tokens/s", race.run("drafts", turns, rounds=3))
