"""``qbackends quantize``."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import UsageError
from .convert import FORMAT_HELP, IGNORE_HELP, Revision, check_output
from .printing import escape

Option = typer.Option


def quantize(
    model: Annotated[str, typer.Argument(help="A float model's hub id or folder.")],
    out: Annotated[Path, typer.Argument(help="The folder to write, or a .gguf file.")],
    scheme: Annotated[
        str | None,
        Option(help="int4-g64, nf4... The default is int8; int4 with --calibration, gptq or awq."),
    ] = None,
    format: Annotated[str | None, Option(help=FORMAT_HELP)] = None,
    head: Annotated[
        str | None,
        Option(help="The output layer's scheme, or 'float'. int8, but float in a shared --format."),
    ] = None,
    skip: Annotated[
        list[str] | None, Option(help="A name or pattern of layers to leave float. Repeatable.")
    ] = None,
    calibration: Annotated[
        str | None, Option(help="A text or JSON Lines file for GPTQ, or 'self'.")
    ] = None,
    samples: Annotated[int | None, Option(min=1, help="Calibration windows.")] = None,
    length: Annotated[int | None, Option(min=1, help="Tokens in a calibration window.")] = None,
    device: Annotated[str, Option(help="Where --calibration computes.")] = "cpu",
    ignore: Annotated[list[str] | None, Option(help=IGNORE_HELP)] = None,
    revision: Revision = None,
    embedding: Annotated[
        str | None, Option(help="The scheme of an embedding that no head shares, or 'float'.")
    ] = None,
) -> None:
    """Quantize a checkpoint a layer at a time, and save it with the folder's other files."""
    from ..checkpoints import commands
    from ..checkpoints.checkpoint import Checkpoint
    from ..checkpoints.containers.hub import Hub
    from ..checkpoints.save import format_for
    from ..reporting import layers_text, report, saving_text

    named = format_for(out, format)
    check_output(out, named)
    if calibration is None and (samples or length):
        raise UsageError("--samples and --length size the calibration data. Add --calibration.")
    if calibration is None and device != "cpu":
        raise UsageError("--device is where calibration computes. Add --calibration, or drop it.")
    checkpoint = Checkpoint(model, ignore=ignore or (), hub=Hub(revision), whole=True)
    if out.resolve() == checkpoint.location.resolve():
        raise UsageError(f"Writing to {out} would replace the float model. Give another folder.")
    resume = Path(f"{out.resolve()}.partial")
    ranks: Any = nullcontext((0, device))
    data = calibration if calibration is None or calibration == "self" else Path(calibration)
    if calibration is not None:
        from ..calibration import journal
        from ..integrations.distributed import torchrun

        ranks = torchrun(device)
    with ranks as (rank, where):
        options = {"device": where, "resume": resume, "samples": samples, "length": length}
        result = commands.quantize(
            checkpoint, scheme, named, skip or (), head, data, options, embedding
        )
        if rank == 0:
            written = commands.save_beside(result, checkpoint, out, named)
            if calibration is not None:
                journal.discard(resume)
            kinds = layers_text([row.scheme for row in report(result).layers])
            sizes = saving_text(checkpoint.nbytes, Checkpoint(out).nbytes)
            print(f"{kinds} Weights on disk: {sizes}.")
            print(escape(f"Wrote {out} in the format {written}."))
