"""Start ``qbackends serve`` on loopback, and talk to it with OpenAI's client."""

import contextlib
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai

from qbackends.serve.app import create_app
from qbackends.serve.responder import Options, Responder
from qbackends.serve.server import Server, listen
from qbackends.serve.slots import Slots
from qbackends.serve.work import Work
from serving import PATIENCE, wait_for

NAME = "tiny"


def client_of(url, key="none"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=PATIENCE, http_client=direct
    )


@contextlib.contextmanager
def served(model, tokenizer, slots=8, queue=64, key=None, cache_bytes=2**24, context=None):
    """A server in this process, with a ``client``, a plain ``http`` client, and its own parts."""
    responder, places = Responder(model, tokenizer, context, cache_bytes), Slots(slots, queue)
    app = create_app(Work(responder, NAME, Options()), places, key)
    server = Server(app)
    with listen("127.0.0.1", 0) as listener:
        address = listener.getsockname()
        url = "http://{}:{}".format(*address)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with (
                client_of(url, key or "none") as client,
                httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as http,
            ):
                parts = {"responder": responder, "slots": places, "uvicorn": server}
                yield SimpleNamespace(
                    client=client, http=http, address=address, listener=listener, **parts
                )
        finally:
            server.should_exit = True
            thread.join(PATIENCE)


@contextlib.contextmanager
def command(*arguments, environment=None):
    """A server started from the command line: its ``url``, ``process`` and ``log`` file."""
    line = [sys.executable, "-m", "qbackends", "serve", *map(str, arguments), "--port", "0"]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with (
            log.open("w") as file,
            subprocess.Popen(line, stdout=file, stderr=file, env=environment) as process,
        ):

            def address():
                text = log.read_text(errors="replace")
                assert process.poll() is None, text
                return re.search(r" at (http://\S+)/v1 ", text)

            try:
                url = wait_for(address, "the server to start")[1]
                yield SimpleNamespace(url=url, process=process, log=log)
            finally:
                process.kill()


def user(text):
    return [{"role": "user", "content": text}]


def chat(client, messages, model=NAME, **fields):
    """A greedy answer of eight tokens, unless ``fields`` say otherwise."""
    messages = user(messages) if isinstance(messages, str) else messages
    fields = {"temperature": 0, "max_tokens": 8} | fields
    return client.chat.completions.create(model=model, messages=messages, **fields)


def complete(client, prompt, model=NAME, **fields):
    fields = {"temperature": 0, "max_tokens": 8} | fields
    return client.completions.create(model=model, prompt=prompt, **fields)


def said(reply):
    """The text of the first choice of any kind of reply."""
    if isinstance(reply, openai.Stream):
        return "".join(said(chunk) for chunk in reply if chunk.choices)
    choice = reply.choices[0]
    message = getattr(choice, "message", None) or getattr(choice, "delta", None)
    return choice.text if message is None else message.content or ""
