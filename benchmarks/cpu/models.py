"""Whole models as contenders. Each has ``chats``, ``logits`` and ``weight_bytes``.

``chats`` has a function for each setting to try. It takes prompts [users, tokens] and a count,
and gives the seconds to every user's first token, and then for that many more.
"""

import copy
import os
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from unittest import mock

import torch
import transformers

import qbackends

from . import llamacpp

SIZES = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B")}
SMALL = SIZES["135M"]


def request(ids, count):
    return {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "do_sample": False,
        "eos_token_id": 10**6,  # never made; min_new_tokens would add work to each step
        "max_new_tokens": count,
        "pad_token_id": 0,
    }


class FirstToken:
    """A streamer that waits at its first new token, to time prompts and decoding apart."""

    def __init__(self, meeting):
        self.meeting, self.calls = meeting, 0

    def put(self, tokens):
        self.calls += 1
        if self.calls == 2:
            self.meeting.wait()

    def end(self):
        pass


class Transformers:
    """A model behind transformers' own ``generate``: greedy, with a thread for each user."""

    def __init__(self, model):
        self.model, self.chats = model.eval(), [self.chat]

    def chat(self, prompts, count):
        marks = [time.perf_counter()]
        meeting = threading.Barrier(len(prompts), lambda: marks.append(time.perf_counter()))

        def answer(ids):
            self.model.generate(**request(ids[None], count + 1), streamer=FirstToken(meeting))

        with ThreadPoolExecutor(len(prompts)) as pool:
            list((pool.map if len(prompts) > 1 else map)(answer, prompts))
        return marks[1] - marks[0], time.perf_counter() - marks[1]

    def logits(self, ids):
        """With a cache, as in ``generate``, so that a decoder computes them if there is one."""
        cache = transformers.DynamicCache(config=self.model.config)
        return self.model(ids, past_key_values=cache).logits[0].float()

    def weight_bytes(self):
        tensors = [*self.model.parameters(), *self.model.buffers()]
        for parameter in list(tensors):  # bitsandbytes hangs its scales on the weight
            state = getattr(parameter, "quant_state", None)
            tensors += [] if state is None else [state.absmax]
        return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def twin(model):
    """A copy that shares the parameters, which replacing its layers leaves untouched."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def ours(model, *schemes):
    return {f"qbackends {s}": Transformers(qbackends.apply(twin(model), s)) for s in schemes}


def without_decoder(model, scheme):
    with mock.patch.dict(os.environ, QBACKENDS_FUSE="0"):
        return {f"{name}, no decoder": found for name, found in ours(model, scheme).items()}


def smollm(size, dtype=torch.float32, **settings):
    return transformers.AutoModelForCausalLM.from_pretrained(SIZES[size], dtype=dtype, **settings)


def small_contenders(folder):
    model = smollm("135M")
    found = {**ours(model, "int4", "int8"), **llamacpp.contenders(model, folder)}
    found["float32"] = Transformers(model)
    if find_spec("bitsandbytes"):
        for name, settings in (
            ("int8", {"load_in_8bit": True}),
            ("NF4", {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
        ):
            config = transformers.BitsAndBytesConfig(**settings)
            loaded = smollm("135M", quantization_config=config, device_map="cpu")
            found[f"bitsandbytes {name}"] = Transformers(loaded)
    return found


def chat(race, title, contenders, users, length, count, rounds):
    """Race chats on random tokens. For the prompt and then for decoding, this shows the speeds,
    readies ``race.against`` with each contender's better setting, and yields the phase's name."""
    prompts = torch.randint(
        1000, 40000, (users, length), generator=torch.Generator().manual_seed(0)
    )
    times = {(name, run): [] for name, contender in contenders.items() for run in contender.chats}

    def turn(key):
        times[key].append(key[1](prompts, count))
        return 1

    for _, run in times:
        run(prompts[:, :8], 1)
    race.run(title or "speed", {key: partial(turn, key) for key in times}, rounds, warm_up=0)
    for index, (phase, tokens) in enumerate([("prompt", length), ("decoding", count)]):
        race.seconds = {}
        for (name, _), pairs in times.items():
            found = [pair[index] / (users * tokens) for pair in pairs]
            race.seconds[name] = min(found, race.seconds.get(name, found), key=statistics.median)
        work = f"{title}, {phase}".removeprefix(", ")
        medians = {name: statistics.median(found) for name, found in race.seconds.items()}
        show_speed(race, f"{work}, tokens/s", medians)
        yield work


def show_speed(race, column, seconds):
    race.show(column, {name: 1 / value for name, value in seconds.items()})
