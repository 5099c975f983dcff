"""``qbackends quantize``."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import UsageError, describe
from .convert import FORMAT_HELP, IGNORE_HELP, Revision, check_output
from .printing import escape

Option = typer.Option


def quantize(
    model: Annotated[str, typer.Argument(help="A float model's hub id or folder.")],
    out: Annotated[
        Path | None,
        typer.Argument(help="The folder to write, or a .gguf file.", show_default=False),
    ] = None,
    scheme: Annotated[
        str | None,
        Option(
            help="int4-g64, nf4... or a plan, as JSON or a .json file. The default is int8; int4 "
            "with --calibration, gptq or awq."
        ),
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
    device: Annotated[str, Option(help="Where --calibration and --size compute.")] = "cpu",
    ignore: Annotated[list[str] | None, Option(help=IGNORE_HELP)] = None,
    revision: Revision = None,
    embedding: Annotated[
        str | None, Option(help="The scheme of an embedding that no head shares, or 'float'.")
    ] = None,
    size: Annotated[
        str | None,
        Option(help="Choose each layer's scheme to fit this: 90MB, 1.2GiB or '4.5 bits'."),
    ] = None,
    save_plan: Annotated[
        Path | None, Option(help="Write each layer's scheme to this .json file, for --scheme.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the size of the result, and read no weights.")
    ] = False,
    method: Annotated[
        str | None, Option(help="The default is gptq with --calibration, and otherwise rounding.")
    ] = None,
) -> None:
    """Quantize a checkpoint a layer at a time, and save it with the folder's other files."""
    from ..checkpoints import commands
    from ..checkpoints.checkpoint import Checkpoint
    from ..checkpoints.containers.hub import Hub
    from ..checkpoints.save import format_for
    from ..model.size import bytes_text
    from ..reporting import report
    from ..reporting.text import layers_text, saving_text, short_schemes

    if out is None and not dry_run:
        raise UsageError("Give the folder or .gguf file to write after the model, or --dry-run.")
    out = out or Path()
    named = format_for(out, format)
    check_output(out, named)
    needs_data = calibration is not None or size is not None
    if not needs_data and (samples or length):
        raise UsageError("--samples and --length size the calibration data. Add --calibration.")
    if not needs_data and device != "cpu":
        raise UsageError("--device is where calibration computes. Add --calibration, or drop it.")
    if save_plan is not None:
        _check_plan_file(save_plan, dry_run)
    data = calibration if calibration is None or calibration == "self" else Path(calibration)
    wanted = {"scheme": scheme, "size": size, "head": head, "embedding": embedding}
    job = commands.Job(named, skip=skip or (), calibration=data, method=method, **wanted)
    if dry_run:
        nbytes, weights = job.estimate(*commands.outline(model, Hub(revision), ignore or ()))
        print(
            f"{'At most ' * (size is not None)}{bytes_text(nbytes)} ({nbytes:,} bytes) in the "
            f"format {job.format.name}: "
            f"{8 * nbytes / weights:.2f} bits for each of {weights:,} weights."
        )
        return
    checkpoint = Checkpoint(model, ignore=ignore or (), hub=Hub(revision), whole=True)
    if out.resolve() == checkpoint.location.resolve():
        raise UsageError(f"Writing to {out} would replace the float model. Give another folder.")
    resume = Path(f"{out.resolve()}.partial")
    ranks: Any = nullcontext((0, device))
    if needs_data:
        from ..calibration import journal
        from ..integrations.distributed import torchrun

        ranks = torchrun(device)
    with ranks as (rank, where):
        options = {"device": where, "resume": resume, "samples": samples, "length": length}
        result = job.run(checkpoint, options)
        if rank == 0:
            written = commands.save_beside(result, checkpoint, out, named)
            if needs_data:
                journal.discard(resume)
            kinds = layers_text(short_schemes(report(result).layers))
            saved = Checkpoint(out)
            print(f"{kinds} Weights on disk: {saving_text(checkpoint.nbytes, saved.nbytes)}.")
            if size is not None:
                nbytes = saved.tensor_bytes
                print(escape(f"The tensors take {nbytes:,} bytes, for a budget of {size}."))
            print(escape(f"Wrote {out} in the format {written}."))
            if save_plan is not None:
                _write_plan(save_plan, report(result).plan)


def _check_plan_file(path: Path, dry_run: bool) -> None:
    if dry_run:
        raise UsageError("--dry-run reads no weights, so it has no plan to save. Drop one of them.")
    if path.suffix.lower() != ".json" or path.is_dir():
        raise UsageError(f"--scheme would not take {path} for a plan. Give a .json file.")
    check_output(path.parent, None)


def _write_plan(path: Path, plan: dict[str, str | None]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(plan, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise UsageError(
            f"The plan cannot be written ({describe(error)}). The model is saved, and "
            "qbackends.report(qbackends.load(path)).plan gives its plan."
        ) from None
