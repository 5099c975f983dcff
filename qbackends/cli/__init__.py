"""The ``qbackends`` command. Each command imports torch only when it runs, so help is instant."""

import io
import sys
import warnings
from typing import Annotated, Any

import typer

from .. import __version__
from ..errors import Error, QuantWarning
from .bench import bench
from .chat import chat
from .conformance import conformance
from .convert import convert
from .doctor import doctor
from .eval import evaluate
from .generate import generate
from .inspect import inspect
from .printing import escape
from .quantize import quantize
from .serve import serve

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (generate, chat, serve, doctor, conformance, bench, quantize, inspect, convert):
    app.command()(command)
app.command("eval")(evaluate)

_EXTRAS = {
    "transformers": "transformers",
    "matplotlib": "plot",
    **dict.fromkeys(["pytest", "hypothesis"], "conformance"),
    **dict.fromkeys(["fastapi", "pydantic", "starlette", "uvicorn"], "serve"),
}


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Quantize transformers models, and run them on pluggable backends."""


def main() -> None:
    """Run the command line, showing our own errors and warnings without a traceback."""
    standard = warnings.formatwarning

    def format_warning(message: Any, category: type[Warning], *rest: Any, **more: Any) -> str:
        ours = issubclass(category, QuantWarning)
        text = f"Warning: {message}\n" if ours else standard(message, category, *rest, **more)
        return escape(text, keep="\n")

    warnings.formatwarning = format_warning
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr is
    try:
        app(prog_name="qbackends")
    except Error as error:
        sys.exit(escape(f"Error: {error}", keep="\n"))
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        extra = _EXTRAS[error.name]
        sys.exit(f'Error: this needs {error.name}. In the clone, run: pip install ".[{extra}]"')
