"""``qbackends convert``."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import UsageError
from .printing import escape

FORMAT_HELP = (
    "compressed-tensors, gptq, awq, bitsandbytes, gguf, qbackends or float. "
    "The default is a shared format if one is exact, and qbackends otherwise."
)
IGNORE_HELP = "A name or pattern of stored tensors to drop. Repeatable."
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")]


def check_output(out: Path, format: Any) -> None:
    """Refuse now what the save would refuse after all the work."""
    if getattr(format, "writes", None) == "file" and out.suffix.lower() == ".gguf":
        out = out.parent
    blocker = next(path for path in (out.absolute(), *out.absolute().parents) if path.exists())
    if not blocker.is_dir():
        raise UsageError(f"Cannot write to {out}: {blocker} is a file. Give a folder.")


def convert(
    source: Annotated[str, typer.Argument(metavar="IN", help="A hub id, folder or weights file.")],
    out: Annotated[Path, typer.Argument(help="The folder to write, or a .gguf file.")],
    format: Annotated[str | None, typer.Option(help=FORMAT_HELP)] = None,
    config: Annotated[
        str | None, typer.Option(help="The float model's folder or hub id, if IN has no config.")
    ] = None,
    ignore: Annotated[list[str] | None, typer.Option(help=IGNORE_HELP)] = None,
    revision: Revision = None,
    dtype: Annotated[
        str | None,
        typer.Option(help="With --format float: bfloat16 or float16 rounds to half the size."),
    ] = None,
) -> None:
    """Rewrite a checkpoint in another format, exactly; or say what would be lost, and stop."""
    import torch

    from ..checkpoints import commands
    from ..checkpoints.checkpoint import Checkpoint
    from ..checkpoints.containers.hub import Hub
    from ..checkpoints.load import parse_dtype
    from ..checkpoints.save import format_for
    from ..formats import registry

    named = format_for(out, format)
    if dtype is not None and named is not registry.UNQUANTIZED:
        raise UsageError("--dtype is that of a float checkpoint. Add --format float, or drop it.")
    wanted: Any = parse_dtype(dtype, torch.device("cpu")) if named is registry.UNQUANTIZED else None
    check_output(out, named)
    checkpoint = Checkpoint(
        source, config=config, ignore=ignore or (), hub=Hub(revision), whole=True
    )
    if checkpoint.format is None and named is not registry.ONE_FILE:
        raise UsageError(f"{source} is a float checkpoint. Use `qbackends quantize`.")
    wanted = checkpoint.float_dtypes()[0] if wanted == "auto" else wanted
    written = commands.save_beside(commands.convert(checkpoint, wanted), checkpoint, out, named)
    is_exact = wanted is None or wanted.itemsize > 2
    fate = "unchanged" if is_exact else f"rounded to {str(wanted).removeprefix('torch.')}"
    stored = (checkpoint.format or registry.UNQUANTIZED).name
    print(escape(f"Wrote {out}: {stored} -> {written}, with every weight {fate}."))
