"""16 clients send 2,000 mixed requests to ``qbackends serve``, in a process of its own."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import httpx
import openai
import psutil
import pytest

import qbackends
from api import NAME, chat, client_of, command, complete, said, user
from helpers import tiny
from qbackends.decode.chooser import Sampling
from qbackends.serve.app import LARGEST_BODY
from qbackends.serve.responder import Answer, Options, Responder
from serving import PATIENCE

CLIENTS, REQUESTS, ROUND, LONGEST = 16, 2000, 250, 12
KINDS = {"chat": 4, "next turn": 3, "completion": 3, "seeded": 2, "stop": 1, "hang-up": 1}
KINDS |= {"malformed": 2, "overlong": 0.5, "oversized": 0.2}
MALFORMED = [b"{", b"\xff\xfe", b"[1]", b'{"prompt": 5}', b'{"prompt": "a", "frobnicate": 1}']


@pytest.mark.slow
def test_soak(chatty, twin, tmp_path):
    # The MLP is wide so that a step takes megabytes of scratch, as a real model's does.
    tiny(vocab_size=258, intermediate_size=4096).save_pretrained(tmp_path)
    chatty.save_pretrained(tmp_path)
    model, dice = qbackends.load(tmp_path, scheme="int4-g32"), random.Random(0)
    alone = Responder(model, chatty)

    def seeded(prompt, seed, count):
        pieces, options = [], Options(Sampling(top_p=0.9, seed=seed), count)
        Answer(alone, chatty.encode(prompt), options).run(lambda text, _: pieces.append(text))
        return "".join(pieces)

    def plan(number):
        """A request, and the answer that it gets with no server, no cache and no other thread."""
        (kind,) = dice.choices(list(KINDS), list(KINDS.values()))
        given = dice.choice(openings) + "".join(dice.choices("abc é€", k=dice.randint(1, 99)))
        fields = {"max_tokens": (count := dice.randint(1, LONGEST)), "stream": dice.random() < 0.5}
        if kind == "seeded":
            fields |= {"temperature": 1, "top_p": 0.9, "seed": number}
            return kind, given, fields, seeded(given, number, count)
        if kind == "next turn":
            history, answer = dice.choice(conversations[-8:])
            given = [*history[-4:], {"role": "assistant", "content": answer}, *user(given[-20:])]
        elif kind == "chat":
            given = user(given)
        expected = twin(model, given, count)
        if kind in ("chat", "next turn"):
            conversations.append((given, expected))
        if kind == "stop":
            fields["stop"] = expected[-1:] or "a"
            expected = expected.partition(fields["stop"])[0]
        return kind, given, fields, expected

    def send(request):
        kind, given, fields, expected = request
        if kind in ("malformed", "oversized"):
            body = MALFORMED[len(given) % 5] if kind == "malformed" else b" " * (LARGEST_BODY + 1)
            response = http.post("/v1/completions", content=body)
            assert response.status_code == (400 if kind == "malformed" else 413)
            assert response.json()["error"]["message"]
        elif kind == "overlong":
            with pytest.raises(openai.BadRequestError, match="room for 2047"):
                complete(client, given * 2048, **fields)
        elif kind == "hang-up":
            with complete(client, given, max_tokens=1000, stream=True) as stream:
                next(islice(stream, 1), None)
        else:
            ask = complete if isinstance(given, str) else chat
            assert said(ask(client, given, **fields)) == expected, request

    openings = ["".join(dice.choices("defgh ", k=length)) for length in (0, 40, 128, 300)]
    conversations = [(user("a"), "b")]
    requests = list(map(plan, range(REQUESTS)))
    assert len({request[3] for request in requests}) > REQUESTS / 4
    history = []
    with (
        command(tmp_path, "--scheme", "int4-g32", "--name", NAME) as server,
        client_of(server.url) as client,
        httpx.Client(base_url=server.url, timeout=PATIENCE, trust_env=False) as http,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        process = psutil.Process(server.process.pid)
        for first in range(0, REQUESTS, ROUND):
            list(pool.map(send, requests[first : first + ROUND]))
            size = process.memory_info().rss / 2**20
            history.append(
                {"MiB": size, "threads": process.num_threads(), "files": process.num_fds()}
            )
            print(first + ROUND, history[-1], flush=True)
        assert "Traceback" not in server.log.read_text()
    print(Counter(request[0] for request in requests))
    # Two rounds fill the caches and the allocator's pools. The other 1,500 requests may not leak
    # 11 KiB each, which is a sixth of one page of this model's cache.
    for name, most in {"MiB": 16, "threads": CLIENTS, "files": 2 * CLIENTS}.items():
        assert history[-1][name] - history[1][name] <= most, name
