"""Start examples/server.py on loopback, and talk to it as its clients do."""

import contextlib
import json
import re
import runpy
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import httpx
import uvicorn

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples/server.py"
PATIENCE = 300


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result


def connect(url):
    # A kept connection can be reused just as the server closes it for being idle.
    fresh = httpx.Limits(max_keepalive_connections=0)
    return httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, limits=fresh)


@contextlib.contextmanager
def in_thread(model, tokenizer, **options):
    """A client of a server in this process, where a test can reach the model."""
    app = runpy.run_path(str(EXAMPLE))["create_app"](model, tokenizer, **options)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with connect(f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(PATIENCE)


@contextlib.contextmanager
def in_subprocess(*arguments):
    """The address of a server started from the command line."""
    command = [sys.executable, EXAMPLE, *arguments, "--port", "0"]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as child:

            def address():
                text = log.read_text(errors="replace")
                assert child.poll() is None, text
                return re.search(r"running on (http://127\.0\.0\.1:\d+) ", text)

            try:
                yield wait_for(address, "the server to start")[1]
            finally:
                child.kill()


def ask(client, prompt, max_new_tokens, hang_up_after=None, **fields):
    """The lines of an answer, or its first few if the client hangs up."""
    body = {"prompt": prompt, "max_new_tokens": max_new_tokens, **fields}
    lines = []
    with client.stream("POST", "/generate", json=body) as response:
        assert response.status_code == 200, response.read()
        for text in response.iter_lines() if hang_up_after != 0 else ():
            lines.append(json.loads(text))
            if len(lines) == hang_up_after:
                break
    return lines


def tokens_of(lines):
    return [line["token"] for line in lines if "token" in line]


def text_of(lines):
    return "".join(line["text"] for line in lines)
