"""Chats against other CPU engines at 4 bits, each at the better of its settings. No targets."""

import os
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers

from . import models, peers
from .test_chat import NEW_TOKENS, asking

LENGTHS = {"135M": (128, 2048), "1.7B": (128,)}


@pytest.fixture(scope="module")
def contenders(size, pytestconfig):
    present = {name: peer for name, peer in peers.PEERS.items() if not peers.excuse(peer)}
    if not present:
        pytest.skip("no peer is installed: see `tox -e peers`")
    cache = Path(os.environ.get("QBACKENDS_PEER_MODELS") or pytestconfig.cache.mkdir("peers"))
    cache.mkdir(parents=True, exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.SIZES[size])
    question = asking(size, "What is the capital of France?")[0].tolist()
    found = models.ours(models.smollm(size), "int4")
    with ExitStack() as stack:
        for name, peer in present.items():
            folder = peers.converted(peer, size, cache)
            found[name] = SimpleNamespace(chats=[])
            for settings in peer.settings:
                worker = stack.enter_context(peers.started(peer, folder, settings))
                answer = tokenizer.decode(worker.ask(question, 12)[2])
                assert "Paris" in answer, f"{name} with {settings} talks nonsense"
                found[name].chats.append(worker)
        yield found


@pytest.mark.parametrize(
    ("size", "length"), [(s, length) for s in LENGTHS for length in LENGTHS[s]], scope="module"
)
def test_peers(race, size, contenders, length):
    title = f"{size}, 1 × {length:,}"  # noqa: RUF001
    list(models.chat(race, title, contenders, 1, length, NEW_TOKENS[size], rounds=3))
    for name, peer in peers.PEERS.items():
        race.note(peers.describe(name, peer))
