"""examples/server.py over HTTP: eight clients at once against the same requests one by one."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers import SMOLLM
from serving import ask, connect, in_subprocess, tokens_of

CLIENTS, NEW_TOKENS = 8, 16
PROMPTS = [f"Write a long story about {count + 2} sailors." for count in range(CLIENTS)]


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_clients(race, scheme):
    answers = set()
    with (
        in_subprocess(SMOLLM, "--scheme", scheme) as url,
        connect(url) as client,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):

        def serve(each):
            tokens = tuple(each(lambda p: tuple(tokens_of(ask(client, p, NEW_TOKENS))), PROMPTS))
            answers.add(tokens)
            return sum(map(len, tokens))

        together = f"{CLIENTS} clients together"
        contenders = {together: lambda: serve(pool.map), "one": lambda: serve(map)}
        seconds = race.run(f"serving {scheme}", contenders, rounds=3)
    assert len(answers) == 1
    race.show("tokens/s", {name: 1 / each for name, each in seconds.items()})
    race.against(f"serving {scheme}, tokens a second", together, "one", 0.9)
