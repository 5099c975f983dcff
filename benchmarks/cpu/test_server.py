"""``qbackends serve`` over HTTP: eight clients against llama-server, and a chat's next turn."""

import http.client
import itertools
import json
import os
import re
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest
import torch

import qbackends
from api import command, user
from serving import PATIENCE, wait_for

from . import models
from .llamacpp_tools import tool

OURS, RIVAL, CLIENTS = "qbackends serve", "llama-server", 8
# new tokens, rounds, and the least ratio to llama-server
RACES = {"135M": (128, 5, 1.1), "1.7B": (48, 3, 1.5)}
TOPICS = "Rivers Bees Volcanoes Trains Comets Glaciers Violins Bridges".split()  # noqa: SIM905
HISTORY_TOKENS = 1500


@pytest.fixture(scope="module", params=models.SIZES)
def size(request):
    return request.param


@pytest.fixture(scope="module")
def files(size, pytestconfig):
    """Our int4 folder and llama.cpp's Q4_0 file, which are kept for the next run."""
    root = Path(os.environ.get("QBACKENDS_PEER_MODELS") or pytestconfig.cache.mkdir("peers"))
    root.mkdir(parents=True, exist_ok=True)
    ours, theirs, name = root / f"{size}-int4", root / f"{size}-Q4_0.gguf", models.SIZES[size]
    tokenizer = qbackends.load_tokenizer(name)
    if not ours.exists():
        qbackends.save(qbackends.load(name, scheme="int4"), ours, "qbackends", tokenizer=tokenizer)
    if not theirs.exists():
        source = root / f"{size}-float.gguf"
        qbackends.save(qbackends.load(name, dtype="auto"), source, tokenizer=tokenizer)
        subprocess.run([tool("llama-quantize"), source, theirs, "Q4_0"], check=True)
        source.unlink()
    return ours, theirs


@pytest.fixture(scope="module")
def url(files):
    with command(files[0], "--slots", CLIENTS) as server:
        yield server.url


@contextmanager
def llama_server(file, flash_attention, log):
    line = [tool("llama-server"), "--model", file, "--host", "127.0.0.1", "--port", 0, "--no-webui"]
    line += ["--parallel", CLIENTS, "--ctx-size", 256 * CLIENTS, "--flash-attn", flash_attention]
    line += ["--threads", torch.get_num_threads()]
    with (
        log.open("w") as out,
        subprocess.Popen(list(map(str, line)), stdout=out, stderr=out) as process,
    ):

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"listening on (http://127\.0\.0\.1:\d+)\s", log.read_text())

        try:
            yield wait_for(address, "llama-server to start")[1]
        finally:
            process.kill()


class Answer(NamedTuple):
    text: str
    first: float
    """The seconds to its first text."""
    usage: dict


def ask(url, messages, count):
    """Stream ``count`` greedy tokens, with a client that takes little from the server's cores."""
    body = {"messages": messages, "max_tokens": count, "temperature": 0, "top_k": 1}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    body["logit_bias"] = dict.fromkeys("012", -100)  # SmolLM2's tokens that start and end a turn
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE)
    start, first, text, headers = (
        time.perf_counter(),
        None,
        "",
        {"Content-Type": "application/json"},
    )
    connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
    with connection.getresponse() as response:
        assert response.status == 200, response.read()
        for line in response:
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                text += "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
                if text and first is None:
                    first = time.perf_counter() - start
    connection.close()
    assert chunk["usage"]["completion_tokens"] == count
    return Answer(text, first, chunk["usage"])


def test_clients(race, size, files, url, tmp_path):
    count, rounds, floor = RACES[size]
    with ExitStack() as stack, ThreadPoolExecutor(CLIENTS) as pool:
        urls = {OURS: url}
        for setting in ("off", "on"):
            urls[setting] = stack.enter_context(llama_server(files[1], setting, tmp_path / setting))
        firsts = {name: [] for name in urls}

        def together(name, count=count):
            """Each round has new questions, so that a cache holds only their system message."""
            number = len(firsts[name])
            questions = [
                user(f"{number}{index}. {topic} interest me. Write a long essay about them for me.")
                for index, topic in enumerate(TOPICS)
            ]
            answers = list(pool.map(partial(ask, urls[name], count=count), questions))
            firsts[name].append(statistics.median(answer.first for answer in answers))
            return CLIENTS * count

        for name in urls:
            together(name, 2)
        race.run("server", {name: partial(together, name) for name in urls}, rounds, warm_up=0)
    best = min(("off", "on"), key=lambda name: statistics.median(race.seconds[name]))
    race.seconds = {OURS: race.seconds[OURS], RIVAL: race.seconds[best]}
    speeds = {name: statistics.median(found) for name, found in race.seconds.items()}
    models.show_speed(race, f"{size}, tokens/s", speeds)
    ours, *theirs = (1000 * statistics.median(found[1:]) for found in firsts.values())
    race.show(f"{size}, first token, ms", {OURS: ours, RIVAL: min(theirs)})
    race.against(f"{size}, {CLIENTS} clients", OURS, RIVAL, floor)


def test_next_turn(race, size, files, url):
    tokenizer, numbers = qbackends.load_tokenizer(files[0]), itertools.count()
    facts = " ".join(f"{topic} were seen on day {day}." for day in range(30) for topic in TOPICS)
    story = tokenizer.decode(tokenizer.encode(facts)[:HISTORY_TOKENS])
    firsts = {"next turn": [], "cold": []}

    def both():
        history = [{"role": "system", "content": f"{next(numbers)}."}, *user(story)]
        history += [{"role": "assistant", "content": ask(url, history, 16).text}]
        history += user("What was seen on the third day?")
        warm, cold = ask(url, history, 16), ask(forgetful.url, history, 16)
        assert warm.text == cold.text
        assert warm.usage["prompt_tokens_details"]["cached_tokens"] > HISTORY_TOKENS
        assert cold.usage["prompt_tokens_details"]["cached_tokens"] == 0
        firsts["next turn"].append(warm.first)
        firsts["cold"].append(cold.first)
        return 1

    with command(files[0], "--cache-size", 0) as forgetful:
        for each in (url, forgetful.url):
            ask(each, user("Hello"), 2)
        race.run("next turn", {"both": both}, 5 if size == "135M" else 2, warm_up=0)
    race.seconds = firsts
    medians = {name: 1000 * statistics.median(found) for name, found in firsts.items()}
    race.show(f"{size}, first token, ms", medians)
    race.against(f"{size}, first token", "next turn", "cold", 5)
