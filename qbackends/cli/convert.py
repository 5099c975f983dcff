"""``qbackends convert``."""

from pathlib import Path
from typing import Annotated

import typer

from ..errors import UsageError
from .printing import escape

FORMAT_HELP = (
    "gptq, compressed-tensors, awq, bitsandbytes or qbackends. "
    "The default is a shared format if one is exact, and qbackends otherwise."
)
IGNORE_HELP = "A name or pattern of stored tensors to drop. Repeatable."


def check_output(out: Path) -> None:
    """Refuse now what the save would refuse after all the work."""
    blocker = next(path for path in (out.absolute(), *out.absolute().parents) if path.exists())
    if not blocker.is_dir():
        raise UsageError(f"Cannot write to {out}: {blocker} is a file. Give a folder.")


def convert(
    source: Annotated[str, typer.Argument(metavar="IN", help="A hub id, folder or weights file.")],
    out: Annotated[Path, typer.Argument(help="The folder to write.")],
    format: Annotated[str | None, typer.Option(help=FORMAT_HELP)] = None,
    config: Annotated[
        str | None, typer.Option(help="The float model's folder or hub id, if IN has no config.")
    ] = None,
    ignore: Annotated[list[str] | None, typer.Option(help=IGNORE_HELP)] = None,
) -> None:
    """Rewrite a checkpoint in another format, exactly; or say what would be lost, and stop."""
    from ..checkpoints import rewriting, saving
    from ..checkpoints.stored import Checkpoint

    layout = saving.parse_format(format)
    check_output(out)
    checkpoint = Checkpoint(source, config=config, ignore=ignore or ())
    if checkpoint.format is None:
        raise UsageError(f"{source} is a float checkpoint. Use `qbackends quantize`.")
    written = rewriting.write_beside(rewriting.convert(checkpoint), checkpoint, out, layout)
    change = f"{checkpoint.format.name} -> {written}"
    print(escape(f"Wrote {out}: {change}, with every weight unchanged."))
