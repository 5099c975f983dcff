"""16 clients and 2,000 requests, over a backend that fails partway."""

import copy
import gc
import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import qbackends
from helpers import breakable, layers
from qbackends import registry
from serving import ask, in_thread, tokens_of

CLIENTS, REQUESTS, ROUND, FAILS_AT = 16, 2000, 250, 1100


def usage():
    gc.collect()
    process = psutil.Process()
    return {
        "MiB": process.memory_info().rss / 2**20,
        "Python objects": sys.getallocatedblocks(),
        "threads": process.num_threads(),
        "open files": process.num_fds(),
    }


@pytest.mark.slow
def test_soak(byte_model, tokenizer, serial, recwarn):
    # The same kernels take over, so that each answer has one right value wherever the swap falls.
    failing = breakable(registry.find("cpu"))
    model = qbackends.apply(byte_model(num_hidden_layers=1), "int4-g32", backend=[failing, "cpu"])
    twin, dice = copy.deepcopy(model), random.Random(0)
    prompts = ["".join(dice.choices("abcdefgh é€", k=dice.randint(1, 200))) for _ in range(200)]
    expected = {prompt: serial(twin, prompt, 8) for prompt in prompts}
    assert len(set(map(tuple, expected.values()))) > 100
    started = itertools.count()

    def request(seed):
        if next(started) == FAILS_AT:
            failing.error = RuntimeError("the kernel would not launch")
        own = random.Random(seed)
        prompt, count = own.choice(prompts), own.randint(1, 8)
        hang_up = own.randrange(count) if own.random() < 0.1 else None
        lines = ask(client, prompt, count, hang_up)
        assert tokens_of(lines) == expected[prompt][:count][:hang_up], f"request {seed}"
        assert hang_up is not None or lines[-1]["done"]

    history = []
    with (
        in_thread(model, tokenizer, workers=CLIENTS) as client,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        for first in range(0, REQUESTS, ROUND):
            list(pool.map(request, range(first, first + ROUND)))
            history.append(usage())
            print(first + ROUND, history[-1], flush=True)
    (warning,) = (w for w in recwarn if w.category is qbackends.QuantWarning)
    assert "would not launch" in str(warning.message)
    assert {layer.backend for layer in layers(model).values()} == {"cpu"}
    # Two rounds fill the allocator's pools, and the round of the failure builds new kernels. The
    # other 1,250 requests may not leak one object, or 14 KiB, each.
    steady = [turn for turn in range(2, len(history)) if turn != FAILS_AT // ROUND]
    allowed = {"MiB": 16, "Python objects": 1000, "threads": CLIENTS, "open files": 2 * CLIENTS}
    for name, most in allowed.items():
        assert sum(history[turn][name] - history[turn - 1][name] for turn in steady) <= most, name
