"""The command ``qbackends generate``, which streams a model's answer to one prompt."""

import itertools
import os
import sys
import time
from dataclasses import replace
from typing import Annotated, Any

import typer

from ..errors import UsageError, describe
from ..integrations.generation import compile_config
from .convert import Revision
from .printing import escape, plain_console

Option = typer.Option


def generate(
    model: Annotated[str, typer.Argument(help="A hub id, a folder or a GGUF file.")],
    prompt: Annotated[str, typer.Argument(help="What to ask.")],
    scheme: Annotated[
        str | None, Option(help="int8 (the default for a float model), int4, int4-g64, nf4...")
    ] = None,
    head: Annotated[str | None, Option(help="The output layer's scheme, or 'float'.")] = None,
    backend: Annotated[
        list[str] | None, Option(help="Use only this one. Repeat it for an order of preference.")
    ] = None,
    device: Annotated[str, Option(help="cpu, cuda, cuda:1...")] = "cpu",
    dtype: Annotated[str | None, Option(help="Of the activations. float32 on a CPU.")] = None,
    max_new_tokens: Annotated[int, Option(min=1)] = 128,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0,
    chat: Annotated[bool, Option(help="Use the chat template, where there is one.")] = True,
    compiled: Annotated[
        bool, Option("--compile", help="Decode through torch.compile, which is slow to start.")
    ] = False,
    show_report: Annotated[bool, Option("--report", help="List every layer.")] = False,
    revision: Revision = None,
) -> None:
    """Quantize a model and stream its answer. The answer goes to stdout, the rest to stderr."""
    from ..scheme import Scheme

    if scheme is not None and scheme != "float":
        Scheme.parse(scheme)
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise UsageError("The prompt has bytes that are not valid text. Give it in UTF-8.")
    console = plain_console(stderr=True, soft_wrap=True)
    with console.status("Starting torch"):
        import qbackends

        from ..checkpoints.checkpoint import Checkpoint
        from ..checkpoints.containers.hub import Hub
        from ..model.request import parse_head
        from ..selection import Selector

    selector = Selector(backend or None)
    options: dict[str, Any] = {} if head is None else {"head": parse_head(head)}
    console.print(f"Loading {escape(model)}", style="dim")
    checkpoint = Checkpoint(model, hub=Hub(revision))
    if scheme is None and checkpoint.format is None:
        scheme = "int8"
    inputs, tokenizer = _encode(model, checkpoint.container, prompt, chat)
    loaded = qbackends.load(
        model if os.path.exists(model) else checkpoint.location,  # the hub has been asked once
        scheme=None if scheme == "float" else scheme,
        backend=selector,
        dtype=dtype,
        device=device,
        **options,
    )
    # The float model's size is as it is stored, though a CPU computes in float32.
    report = qbackends.report(loaded)
    stored = report.float_nbytes * checkpoint.float_dtypes()[0].itemsize // loaded.dtype.itemsize
    report = replace(report, float_nbytes=stored if checkpoint.format else checkpoint.nbytes)
    console.print(escape(report if show_report else report.summary(), keep="\n"), style="dim")
    request = _request(loaded, tokenizer, inputs, max_new_tokens, temperature)
    if compiled:
        start = time.perf_counter()
        with console.status("Compiling"):
            request = compiled_request(loaded, request)
        console.print(f"Compiled in {time.perf_counter() - start:.0f} s.", style="dim")
    times = _stream(loaded, tokenizer, request)
    console.print(_speed(inputs["input_ids"].shape[1], times), style="dim")


def _encode(model: str, container: Any, prompt: str, chat: bool) -> tuple[Any, Any]:
    """The model's inputs for ``prompt``, and the tokenizer."""
    remedy = "Put its tokenizer files beside it."
    try:
        tokenizer = container.tokenizer()
    except UsageError as error:
        raise UsageError(f"Cannot run {model}: {error}. {remedy}") from error
    if chat and tokenizer.chat_template:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}],
            add_generation_prompt=True,
            return_dict=True,
            return_tensors="pt",
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    if not prompt.strip():
        raise UsageError("The prompt is empty. Give some text to answer or to continue.")
    if not inputs["input_ids"].numel():
        raise UsageError(f"{model} has no tokenizer that gives any token for the prompt. {remedy}")
    return inputs, tokenizer


def _request(
    model: Any, tokenizer: Any, inputs: Any, most: int, temperature: float
) -> dict[str, Any]:
    """The arguments of ``model.generate``."""
    if not model.can_generate():
        raise UsageError(f"A {type(model).__name__} does not generate text. Use a language model.")
    length = inputs["input_ids"].shape[1]
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit and not model.config.is_encoder_decoder:
        if length >= limit:
            raise UsageError(
                f"The prompt has {length} tokens; this model holds {limit}. Shorten it."
            )
        most = min(most, limit - length)
    pad = model.generation_config.pad_token_id
    return {
        **inputs.to(model.device),
        **({"temperature": temperature} if temperature else {}),
        "max_new_tokens": most,
        "do_sample": temperature > 0,
        "num_beams": 1,
        "pad_token_id": tokenizer.eos_token_id if pad is None else pad,
    }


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


def _stream(model: Any, tokenizer: Any, request: dict[str, Any]) -> list[float]:
    """Print the answer as it comes. Returns the times of the start and of each token."""
    import torch
    from transformers import TextStreamer

    times: list[float] = []

    class Timed(TextStreamer):
        def put(self, value: Any) -> None:
            times.append(time.perf_counter())  # the first call brings the prompt
            super().put(value)

        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            shown = escape(text, keep="\n\t") if sys.stdout.isatty() else text
            super().on_finalized_text(shown, stream_end)

    # Inference mode is quicker, but the step was compiled outside it.
    with torch.inference_mode("compile_config" not in request):
        streamer = Timed(tokenizer, skip_prompt=True, skip_special_tokens=True)
        model.generate(**request, streamer=streamer)
    sys.stdout.flush()
    return times


def _speed(prompt_tokens: int, times: list[float]) -> str:
    start, first, last = times[0], times[1], times[-1]
    text = f"Prompt: {prompt_tokens} tokens; first token after {first - start:.2f} s."
    if len(times) > 2:
        text += (
            f" Answer: {len(times) - 1} tokens at {(len(times) - 2) / (last - first):.1f} tokens/s."
        )
    return text
