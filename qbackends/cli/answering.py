"""What ``generate``, ``chat`` and ``serve`` share: their options, and opening the model."""

import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import wraps
from math import inf, isfinite
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import UsageError, describe, warn
from .printing import escape, plain_console


def _loading(*names: str, help: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Loading")


def _answers(help: str, **limits: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Answers", **limits)


@dataclass
class Shared:
    """The options that all three commands take."""

    model: Annotated[str, typer.Argument(help="A hub id, a folder or a GGUF file.")]
    scheme: Annotated[
        str | None,
        _loading(help="int8 (a float model's default), int4, nf4..., 'float' or a JSON plan."),
    ] = None
    size: Annotated[
        str | None,
        _loading(help="Choose each layer's scheme to fit this: 90MB, 1.2GiB or '4.5 bits'."),
    ] = None
    head: Annotated[str | None, _loading(help="The output layer's scheme, or 'float'.")] = None
    embedding: Annotated[
        str | None, _loading(help="The scheme of an embedding that no head shares, or 'float'.")
    ] = None
    skip: Annotated[
        list[str] | None, _loading(help="A name or pattern of layers to leave float. Repeatable.")
    ] = None
    calibration: Annotated[
        str | None,
        _loading(help="A text or JSON Lines file for GPTQ, or 'self'. The scheme is then int4."),
    ] = None
    backend: Annotated[
        list[str] | None, _loading(help="Use only this one. Repeat it for an order of preference.")
    ] = None
    device: Annotated[str, _loading(help="cpu, cuda, cuda:1...")] = "cpu"
    dtype: Annotated[str | None, _loading(help="Of the activations. float32 on a CPU.")] = None
    revision: Annotated[str | None, _loading(help="A branch, tag or commit on the hub.")] = None
    subfolder: Annotated[str, _loading(help="Where the checkpoint is within MODEL.")] = ""
    config: Annotated[
        str | None, _loading(help="A config's file, folder or hub id, if MODEL has none.")
    ] = None
    ignore: Annotated[
        list[str] | None, _loading(help="A name or pattern of stored tensors to drop. Repeatable.")
    ] = None
    tokenizer: Annotated[
        str | None, _loading(help="A hub id, folder or GGUF file whose tokenizer to use instead.")
    ] = None
    chat_template: Annotated[
        Path | None, _loading(help="A Jinja file to use in place of the tokenizer's template.")
    ] = None
    show_report: Annotated[bool, _loading("--report", help="Print the whole report.")] = False
    system: Annotated[str | None, _answers("The system message.")] = None
    context: Annotated[
        int | None, _answers("The most tokens in a prompt and its answer together.", min=2)
    ] = None
    max_new_tokens: Annotated[int | None, _answers("The most tokens in an answer.", min=1)] = None
    temperature: Annotated[float | None, _answers("0 is greedy.", min=0)] = None
    top_p: Annotated[
        float | None, _answers("Draw from the likeliest tokens that add up to this.", min=0, max=1)
    ] = None
    top_k: Annotated[
        int | None, _answers("Draw from this many of the likeliest tokens; 0 for all.", min=0)
    ] = None
    min_p: Annotated[
        float | None, _answers("Drop tokens under this share of the likeliest.", min=0, max=1)
    ] = None
    repetition_penalty: Annotated[
        float | None, _answers("Above 1, it discourages tokens seen so far.", min=0.01, max=100)
    ] = None
    seed: Annotated[int | None, _answers("Makes sampling repeat.")] = None

    def check(self) -> None:
        """Refuse what is wrong before anything is loaded."""
        from ..model.size import Size

        self._scheme()
        if self.size is not None:
            Size.parse(self.size)
            if self.scheme is not None:
                raise UsageError("--size chooses each layer's scheme. Drop it, or drop --scheme.")
        if self.scheme == "float" and self.calibration is not None:
            raise UsageError("--calibration is for quantizing. Drop it, or drop --scheme float.")
        for name, value in vars(self).items():
            if isinstance(value, float) and not isfinite(value):
                raise UsageError(f"--{name.replace('_', '-')} is {value}. Give a finite number.")
        check_text(self.system or "", "The system message")

    def load(self, check: Callable[[Any], object] = lambda tokenizer: None) -> tuple[Any, Any]:
        """The model and its tokenizer. ``check`` may refuse the tokenizer before the long wait."""
        self.check()
        idle = [n for n in ("top_p", "top_k", "min_p", "seed") if getattr(self, n) is not None]
        if idle and self.temperature == 0:
            option = idle[0].replace("_", "-")
            warn(f"--{option} has no effect, since the answer is greedy. Add --temperature 0.7.")
        console = plain_console(stderr=True, soft_wrap=True)
        with console.status("Starting torch"):
            import qbackends

            from ..checkpoints.checkpoint import Checkpoint
            from ..checkpoints.containers.hub import Hub

        options = self._load_options()
        note(f"Loading {escape(self.model)}")
        reading: dict[str, Any] = {"config": self.config, "ignore": self.ignore or ()}
        checkpoint = Checkpoint(
            self.model, hub=Hub(self.revision), subfolder=self.subfolder, **reading
        )
        settings = checkpoint.config.get("text_config") or checkpoint.config
        if (self.context or 0) > (longest := settings.get("max_position_embeddings") or inf) > 0:
            raise UsageError(f"This model holds {longest} tokens. Lower --context, or drop it.")
        if self.scheme is None and self.size is None and checkpoint.format is None:
            options["scheme"] = "int8" if self.calibration is None else "int4"
        check(tokenizer := self._tokenizer(checkpoint.container))
        if self.calibration is not None or self.size is not None:
            options["tokenizer"] = tokenizer
        place = self.model if os.path.exists(self.model) else checkpoint.location
        options["subfolder"] = self.subfolder if place is self.model else ""
        loaded = qbackends.load(place, **reading, **options)  # the hub has been asked once
        # The float model's size is as it is stored, though a CPU computes in float32.
        report, itemsize = qbackends.report(loaded), checkpoint.float_dtypes()[0].itemsize
        stored = report.float_nbytes * itemsize // loaded.dtype.itemsize
        report = replace(report, float_nbytes=stored if checkpoint.format else checkpoint.nbytes)
        note(report if self.show_report else report.summary())
        return loaded, tokenizer

    def _scheme(self) -> Any:
        from ..model.request import parse_scheme

        return None if self.scheme is None or self.scheme == "float" else parse_scheme(self.scheme)

    def _load_options(self) -> dict[str, Any]:
        from ..model.request import parse_embedding, parse_head
        from ..selection import Selector

        options: dict[str, Any] = {
            "scheme": self._scheme(),
            "size": self.size,
            "backend": Selector(self.backend or None),
            "dtype": self.dtype,
            "device": self.device,
            "skip": self.skip or (),
        }
        if self.head is not None:
            options["head"] = parse_head(self.head)
        if self.embedding is not None:
            options["embedding"] = parse_embedding(self.embedding)
        if (data := self.calibration) is not None:
            options["calibration"] = data if data == "self" else Path(data)
        return options

    def _tokenizer(self, container: Any) -> Any:
        from ..checkpoints.tokenizer import load_tokenizer as of_checkpoint
        from ..integrations.generation import load_tokenizer

        try:
            if (place := self.tokenizer) is None:
                tokenizer = container.tokenizer()
            else:
                is_gguf = place.lower().endswith(".gguf") or ":" in place
                tokenizer = of_checkpoint(place) if is_gguf else load_tokenizer(place)
        except UsageError as error:
            raise UsageError(
                f"Cannot run {self.model}: {error}. Put its tokenizer files beside it, or name "
                "the model that it was made from with --tokenizer."
            ) from error
        if self.chat_template is not None:
            try:
                tokenizer.chat_template = self.chat_template.read_text(encoding="utf-8")
                turn = [{"role": "user", "content": "Hello"}]
                tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
            except Exception as error:
                raise UsageError(
                    f"Cannot use {self.chat_template} ({describe(error)}). Give --chat-template a "
                    "file that holds a Jinja chat template, in UTF-8."
                ) from error
        if self.system is not None and not tokenizer.chat_template:
            raise UsageError("--system needs a chat template. Give one with --chat-template.")
        return tokenizer

    def options(self, model: Any, **fallbacks: Any) -> Any:
        """Each setting is from these options, the model's generation config or ``fallbacks``."""
        from ..decode.chooser import Sampling
        from ..serve.responder import Options

        for name in (field.name for field in fields(Sampling)):
            for source in (model.generation_config, self):
                if (value := getattr(source, name, None)) is not None:
                    fallbacks[name] = value
        return Options(Sampling(**fallbacks), self.max_new_tokens)

    def opening(self) -> list[dict[str, str]]:
        """The messages with which a conversation starts."""
        return [] if self.system is None else [{"role": "system", "content": self.system}]


TERMINAL_TOP_K = 50
"""``generate`` and ``chat`` sample as transformers does, which has this default."""
CacheSize = Annotated[
    int, typer.Option(min=0, help="MiB for the caches of past turns, which speed up the next ones.")
]


def with_shared(**defaults: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the options of ``Shared``, which it gets as its first argument."""
    shared = inspect.signature(Shared).parameters

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def run(**given: Any) -> None:
            command(Shared(**{name: given.pop(name) for name in shared}), **given)

        model, *options = (p.replace(default=defaults.get(n, p.default)) for n, p in shared.items())
        parameters = [model, *list(inspect.signature(command).parameters.values())[1:], *options]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def check_text(text: str, what: str) -> None:
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise UsageError(f"{what} has bytes that are not valid text. Give it in UTF-8.")


def note(text: object) -> None:
    """Print what is not an answer, to stderr."""
    plain_console(stderr=True, soft_wrap=True).print(escape(text, keep="\n"), style="dim")


def show(text: str, _: object = None) -> None:
    """Print a piece of an answer: exactly, unless it goes to a terminal."""
    print(escape(text, keep="\n\t") if sys.stdout.isatty() else text, end="", flush=True)
