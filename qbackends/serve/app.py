"""The server's routes."""

from __future__ import annotations

import asyncio
import json
import logging
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..errors import describe
from . import replies, schema
from .refusal import Refusal
from .replies import ChatReply, CompletionReply, Json, Reply
from .slots import Slots
from .work import Choice, Delta, Work

LARGEST_BODY = 4 * 2**20
BODY_SECONDS = 30
"""How long a client may take to send its body, during which it holds a place."""
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_HUNG_UP = 499
_log = logging.getLogger("qbackends.serve")


def create_app(work: Work, slots: Slots, api_key: str | None = None) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        slots.close()

    app = FastAPI(openapi_url=None, lifespan=lifespan)
    model = {"id": work.name, "object": "model", "created": int(time.time())}
    model |= {"owned_by": "qbackends", "max_model_len": work.responder.context}
    for kind in (Refusal, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)

    @app.get("/health")
    async def health() -> Response:
        return _json({"status": "ok"})

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        _authorize(request, api_key)
        return _json({"object": "list", "data": [model]})

    @app.get("/v1/models/{name:path}")
    async def one_model(request: Request, name: str) -> Response:
        _authorize(request, api_key)
        work.check_name(name)
        return _json(model)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await respond(request, schema.ChatBody, ChatReply)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await respond(request, schema.CompletionBody, CompletionReply)

    async def respond(request: Request, kind: type[schema.Body], form: type[Reply]) -> Response:
        def read(data: bytes) -> Reply:
            body = schema.parse(kind, data)
            return form(work.name, body, work.choices(body, slots.capacity))

        _authorize(request, api_key)
        with slots.place():
            reply = await asyncio.to_thread(read, await _body(request))
        exchange = Exchange(request, reply, slots)
        return exchange.stream() if reply.body.stream else await exchange.whole()

    return app


class Exchange:
    """A request's answers on their way to its client. They end when it hangs up."""

    def __init__(self, request: Request, reply: Reply, slots: Slots) -> None:
        self.reply, self.loop = reply, asyncio.get_running_loop()
        self.events = asyncio.Queue[tuple[int, Delta | asyncio.Task[None]]]()
        self.deltas: list[list[Delta]] = [[] for _ in reply.choices]
        self.tasks = slots.start([partial(self._run, *each) for each in enumerate(reply.choices)])
        self.slots, self.places = slots, len(self.tasks)
        for index, task in enumerate(self.tasks):
            task.add_done_callback(partial(self._post, index))
        # With the body read, the next message comes when the client has gone or has its reply.
        self.watcher = asyncio.ensure_future(request.receive())
        self.watcher.add_done_callback(self._cancel)

    def _post(self, index: int, event: Delta | asyncio.Task[None]) -> None:
        self.events.put_nowait((index, event))

    def _cancel(self, _: object) -> None:
        for choice, task in zip(self.reply.choices, self.tasks, strict=True):
            choice.answer.cancelled.set()
            task.cancel()
        self._release(self.places)

    def _release(self, count: int) -> None:
        """An answer keeps its place until it is sent, so that unread ones cannot pile up."""
        count = min(count, self.places)
        self.slots.release(count)
        self.places -= count

    def _run(self, index: int, choice: Choice) -> None:
        """This alone runs in a slot's thread."""

        def deliver(delta: Delta) -> None:
            if self.reply.body.stream:
                self.loop.call_soon_threadsafe(self._post, index, delta)
            else:
                self.deltas[index].append(delta)

        name = self.reply.id + (f" for {user!r}" if (user := self.reply.body.user) else "")
        try:
            choice.run(deliver)
        except Exception as error:
            _log.exception("%s failed.", name)
            raise Refusal(f"The model failed ({describe(error)}).", status=500) from None
        _log.info("%s ended (%s). %s", name, choice.finish, choice.answer.summary())

    async def _events(self) -> AsyncIterator[tuple[int, Delta | None]]:
        """Each streamed delta with the index of its choice, and None when a choice has ended."""
        left = len(self.tasks)
        while left:
            index, event = await self.events.get()
            if isinstance(event, Delta):
                yield index, event
            elif event.cancelled():
                raise Refusal("The client hung up.", status=_HUNG_UP)
            else:
                event.result()
                left -= 1
                self._release(1)
                yield index, None

    async def whole(self) -> Response:
        async for _ in self._events():
            pass
        return _json(self.reply.whole(self.deltas))

    def stream(self) -> Response:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(self._lines(), headers=headers, media_type="text/event-stream")

    async def _lines(self) -> AsyncIterator[str]:
        yield _data(self.reply.opening())
        try:
            async for index, delta in self._events():
                yield _data([self.reply.chunk(index, delta)])
        except Refusal as refusal:
            yield _data([replies.error(refusal)])
        else:
            yield _data(self.reply.closing()) + "data: [DONE]\n\n"


def _data(chunks: Iterable[Json]) -> str:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)


def _json(content: Any, status: int = 200) -> Response:
    return Response(json.dumps(content), status, _HEADERS.get(status), "application/json")


def _authorize(request: Request, api_key: str | None) -> None:
    kind, _, given = request.headers.get("authorization", "").partition(" ")
    if api_key is not None and not (
        kind.lower() == "bearer"
        and secrets.compare_digest(given.strip().encode("latin-1"), api_key.encode())
    ):
        message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
        raise Refusal(message, code="invalid_api_key", status=401)


async def _body(request: Request) -> bytes:
    def check(size: int) -> None:
        if size > LARGEST_BODY:
            message = f"The body is over the limit of {LARGEST_BODY >> 20} MiB. Send less."
            raise Refusal(message, code="request_too_large", status=413)

    async def read() -> bytes:
        data = bytearray()
        async for chunk in request.stream():
            data += chunk
            check(len(data))
        return bytes(data)

    check(int(request.headers.get("content-length", 0)))
    try:
        return await asyncio.wait_for(read(), BODY_SECONDS)
    except asyncio.TimeoutError:
        message = f"The body did not arrive within {BODY_SECONDS} seconds. Send it again."
        raise Refusal(message, code="request_timeout", status=408) from None
    except ClientDisconnect:
        raise Refusal("The client hung up.", status=_HUNG_UP) from None


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(
            f"This server has no {request.method} {request.url.path[:100]}. It has POST "
            "/v1/chat/completions and /v1/completions, and GET /v1/models and /health.",
            code="unknown_url",
            status=error.status_code,
        )
    elif not isinstance(error, Refusal):  # uvicorn goes on to log it
        error = Refusal(f"The server failed ({describe(error)}).", status=500)
    return _json(replies.error(error), error.status)
