"""Stream text over HTTP from one quantized model that all requests share, with no lock.

python examples/server.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import asyncio
import json
import logging
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI, HTTPException
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field
from transformers import AutoTokenizer, StoppingCriteria, StoppingCriteriaList
from transformers.generation import BaseStreamer

import qbackends


class Request(BaseModel, extra="forbid"):
    prompt: str = Field(min_length=1, max_length=100_000)
    max_new_tokens: int = Field(128, ge=1)
    temperature: float = Field(0, ge=0, le=100)


class Relay(BaseStreamer, StoppingCriteria):
    """Hands one generation's tokens to ``deliver``, and ends it once ``stop`` is set."""

    def __init__(self, deliver: Callable[[int], object]) -> None:
        self.deliver, self.stop, self.started = deliver, threading.Event(), False

    def put(self, value: torch.Tensor) -> None:
        if self.started:  # the first call brings the prompt
            self.deliver(int(value))
        self.started = True

    def end(self) -> None:
        pass

    def __call__(self, input_ids: torch.Tensor, scores: Any, **options: Any) -> torch.Tensor:
        return input_ids.new_full((1,), self.stop.is_set(), dtype=torch.bool)


def create_app(model: Any, tokenizer: Any, workers: int = 8) -> FastAPI:
    """``workers`` threads run the model, and further requests wait their turn.

    Only the event loop's thread touches the tokenizer, which keeps settings between calls.
    """
    app, pool = FastAPI(title="qbackends"), ThreadPoolExecutor(workers)
    limit = context_length(model)

    def generate(prompt: list[int], request: Request, relay: Relay) -> None:
        if relay.stop.is_set():  # the client left while it waited
            return
        ids = torch.tensor([prompt], device=model.device)
        sampling = {"temperature": request.temperature} if request.temperature else {}
        with torch.inference_mode():
            model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=request.max_new_tokens,
                do_sample=bool(sampling),
                num_beams=1,
                cache_implementation=None,  # a static cache keeps its size on the model
                streamer=relay,
                stopping_criteria=StoppingCriteriaList([relay]),
                **sampling,
            )

    async def lines(prompt: list[int], request: Request) -> AsyncIterator[str]:
        loop, queue = asyncio.get_running_loop(), asyncio.Queue[int | None]()
        relay = Relay(lambda token: loop.call_soon_threadsafe(queue.put_nowait, token))
        job = loop.run_in_executor(pool, generate, prompt, request, relay)
        job.add_done_callback(lambda _: queue.put_nowait(None))
        tokens, text, sent = [], "", 0
        try:
            while (token := await queue.get()) is not None:
                tokens.append(token)
                text = tokenizer.decode(
                    tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
                )
                # A character whose bytes span several tokens waits for the last of them.
                piece = text.rstrip("\N{REPLACEMENT CHARACTER}")[sent:]
                sent += len(piece)
                yield line(token=token, text=piece)
            if error := job.exception():
                logging.getLogger("uvicorn.error").error("A generation failed", exc_info=error)
                yield line(error=f"{type(error).__name__}: {error}")
            else:
                yield line(done=True, text=text[sent:])
        finally:
            relay.stop.set()  # a hang-up cancels this generator

    @app.post("/generate")
    async def answer(request: Request) -> StreamingResponse:
        prompt = encode(tokenizer, request.prompt)
        if not prompt:
            raise HTTPException(422, "The prompt has no tokens. Send some text.")
        if len(prompt) + request.max_new_tokens > limit:
            raise HTTPException(
                422,
                f"The prompt's {len(prompt)} tokens and {request.max_new_tokens} new ones exceed "
                f"the model's {limit}. Shorten the prompt, or lower max_new_tokens.",
            )
        return StreamingResponse(lines(prompt, request), media_type="application/x-ndjson")

    return app


def line(**fields: object) -> str:
    return json.dumps(fields) + "\n"


def encode(tokenizer: Any, prompt: str) -> list[int]:
    """The prompt's tokens, as a user's turn if the model has a chat template."""
    if not tokenizer.chat_template:
        return list(tokenizer(prompt)["input_ids"])
    turn = [{"role": "user", "content": prompt}]
    encoded = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=True)
    return list(encoded["input_ids"])


def context_length(model: Any) -> int:
    """The most tokens in a request. Past it, dynamic and long RoPE rewrite a shared buffer."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return getattr(config, "max_position_embeddings", None) or 4096


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve a quantized language model.")
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--scheme", default="int8", help="'stored' for a quantized checkpoint")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one")
    parser.add_argument("--workers", type=int, default=8, help="generations at once")
    options = parser.parse_args()
    scheme = None if options.scheme == "stored" else options.scheme
    model = qbackends.load(options.model, scheme=scheme, device=options.device)
    print(qbackends.report(model).summary(), flush=True)
    app = create_app(model, AutoTokenizer.from_pretrained(options.model), options.workers)
    uvicorn.run(app, host=options.host, port=options.port)


if __name__ == "__main__":
    main()
