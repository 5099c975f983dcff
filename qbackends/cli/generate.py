"""The command ``qbackends generate``, which streams a model's answer to one prompt."""

import itertools
import sys
import time
from dataclasses import replace
from typing import Annotated, Any

import typer

from ..errors import UsageError, describe
from ..integrations.generation import compile_config
from .answering import TERMINAL_TOP_K, Shared, check_text, note, show, with_shared
from .printing import plain_console


@with_shared(max_new_tokens=128, temperature=0)
def generate(
    shared: Shared,
    prompt: Annotated[str, typer.Argument(help="What to ask.")],
    chat: Annotated[bool, typer.Option(help="Use the chat template, where there is one.")] = True,
    compiled: Annotated[
        bool,
        typer.Option("--compile", help="Decode through torch.compile, which is slow to start."),
    ] = False,
) -> None:
    """Quantize a model and stream its answer. The answer goes to stdout, the rest to stderr."""
    check_text(prompt, "The prompt")
    if not prompt.strip():
        raise UsageError("The prompt is empty. Give some text to answer or to continue.")
    if shared.system is not None and not chat:
        raise UsageError("--system is a part of a chat. Drop it, or drop --no-chat.")
    model, tokenizer = shared.load()
    from ..serve.responder import Answer, Responder, longest_context

    context = shared.context or longest_context(model) or sys.maxsize
    responder = Responder(model, tokenizer, context)
    options = shared.options(model, top_k=TERMINAL_TOP_K)
    if chat and tokenizer.chat_template:
        turn = {"role": "user", "content": prompt}
        tokens = responder.prompts.of_messages([*shared.opening(), turn])
    else:
        tokens, options = responder.prompts.of_text(prompt), replace(options, continues=True)
    answer = Answer(responder, tokens, options)
    if compiled:
        start = time.perf_counter()
        with plain_console(stderr=True).status("Compiling"):
            answer.request = compiled_request(model, answer.request)
        note(f"Compiled in {time.perf_counter() - start:.0f} s.")
    answer.run(show)
    show("\n")
    note(answer.summary())


def compiled_request(model: Any, request: dict[str, Any]) -> dict[str, Any]:
    """Compile the decode step of ``model.generate(**request)``, and return new arguments."""
    from transformers import StoppingCriteriaList

    request = {**request, "cache_implementation": "static", "compile_config": compile_config()}
    steps = itertools.count(1)
    three = StoppingCriteriaList([lambda ids, *_, **__: next(steps) >= 3])
    least = min(3, request["max_new_tokens"])
    try:
        model.generate(**request | {"min_new_tokens": least}, stopping_criteria=three)
    except Exception as error:
        raise UsageError(
            f"Cannot compile this model ({describe(error)}). On a CPU, torch needs a C++ compiler. "
            "Run without --compile."
        ) from error
    return request
