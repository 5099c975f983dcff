"""The examples in docs/serving.md, with real weights and the server's own command line."""

import re

from serving import ROOT, in_subprocess

PAGE = (ROOT / "docs/serving.md").read_text()
_, THREADS, CLIENT, COMPILE, OFFLOAD = re.findall(r"^```python\n(.*?)^```", PAGE, re.M | re.S)


def test_threads_share_a_model():
    assert "assert" in THREADS
    exec(THREADS, {})


def test_the_server_answers_the_client(capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (arguments,) = re.findall(r"^python examples/server\.py (.*)", PAGE, re.M)
    with in_subprocess(*arguments.split()) as url:
        assert "http://127.0.0.1:8000" in CLIENT
        exec(CLIENT.replace("http://127.0.0.1:8000", url), {})
    assert "Paris" in capsys.readouterr().out


def test_a_model_compiles_and_offloads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert" in COMPILE
    assert "assert" in OFFLOAD
    exec(COMPILE + OFFLOAD, {})
