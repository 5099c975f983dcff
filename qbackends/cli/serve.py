"""The command ``qbackends serve``, which puts a model behind OpenAI's API."""

import ipaddress
import logging
import signal
from typing import Annotated

import typer

from ..errors import UsageError, warn
from .answering import CacheSize, Shared, check_text, note, with_shared
from .printing import escape

Option = typer.Option


@with_shared()
def serve(
    shared: Shared,
    host: Annotated[str, Option(help="0.0.0.0 lets other machines connect.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="QBACKENDS_API_KEY", help="The key that clients must send.")
    ] = None,
    name: Annotated[
        str | None, Option(help="The model's name for clients.", show_default="MODEL")
    ] = None,
    slots: Annotated[int, Option(min=1, max=1024, help="How many answers run at once.")] = 8,
    queue: Annotated[int, Option(min=0, help="How many more may wait for a slot.")] = 64,
    cache_size: CacheSize = 2048,
) -> None:
    """Serve a model to OpenAI clients. The options for answers are defaults for requests."""
    from ..serve.server import Server, listen, share_one_heap  # a missing extra shows at once

    share_one_heap()
    shared.check()
    check_text(name := name or shared.model, "The model's name")
    if api_key is not None and not (api_key and all("!" <= letter <= "~" for letter in api_key)):
        raise UsageError("The API key must be ASCII, with no spaces, and not empty. Give another.")

    with listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            warn("Anyone who can reach this machine can use the model. Give an --api-key.")
        model, tokenizer = shared.load()
        from ..decode.attach import served_spec
        from ..serve.app import create_app
        from ..serve.responder import Responder
        from ..serve.slots import Slots
        from ..serve.work import Work

        responder = Responder(model, tokenizer, shared.context, cache_size * 2**20)
        if responder.keeps_state() and slots > 1:
            note("This model keeps a request's state on itself, so it takes one at a time.")
            slots, queue = 1, queue + slots - 1
        if served_spec(model) is None:
            note("No decoder takes this model, so requests share its speed and are not batched.")
        if cache_size and responder.prefixes is None:
            note("This model's caches cannot be reused exactly, so each turn reads its history.")
        work = Work(responder, name, shared.options(model), shared.system)
        app = create_app(work, Slots(slots, queue), api_key)
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        _log_to_stderr()
        server = Server(app)
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn does this only once it runs
            signal.signal(number, server.handle_exit)
        note(
            f"Serving {escape(name)} at {url} with a context of {responder.context} tokens. "
            f"Slots: {slots}. Queue: {queue}."
        )
        server.run([listener])


class _Escaping(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape(super().format(record), keep="\n" if record.exc_info else "")


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Escaping("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    for name in ("uvicorn", "qbackends.serve"):
        logger = logging.getLogger(name)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
