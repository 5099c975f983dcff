"""The command ``qbackends bench``, which times backends beside each other and float."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import UsageError
from .convert import Revision
from .printing import escape, plain_console, write_report

Names = list[str] | None
Option = typer.Option


def bench(
    model: Annotated[
        str | None, typer.Argument(help="A hub id, folder or file whose layer shapes to time.")
    ] = None,
    backend: Annotated[
        Names, Option(help="A backend, with any settings. Repeatable. Default: every one.")
    ] = None,
    scheme: Annotated[Names, Option(help="Repeatable. Default: int4 and int8.")] = None,
    shape: Annotated[
        Names, Option(help="Inputs and outputs, as in 4096x11008. Repeatable. Default: 4096x4096.")
    ] = None,
    rows: Annotated[
        list[int] | None, Option(min=1, help="Rows of input. Repeatable. Default: 1, 8 and 128.")
    ] = None,
    dtype: Annotated[str | None, Option(help="Default: float32 on a CPU, or else float16.")] = None,
    device: Annotated[str, Option(help="Such as cpu or cuda.")] = "cpu",
    rounds: Annotated[int, Option(min=1, max=1000, help="Turns for each backend.")] = 5,
    revision: Revision = None,
    json_path: Annotated[Path | None, Option("--json", help="Write JSON here.")] = None,
    plot: Annotated[Path | None, Option(help="Draw a .png, .svg or .pdf here.")] = None,
) -> None:
    """Time backends on single layers, beside float. Exits 1 if one that you named ran nothing."""
    if plot is not None:
        import matplotlib  # noqa: F401  (if it is missing, say so before the work)

        if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise UsageError(f"Cannot draw {plot}. Give a file that ends in .png, .svg or .pdf.")
    import torch

    from ..checkpoints.load import parse_device, parse_dtype
    from ..progress import track
    from ..timing import cases, measure, show
    from . import diagnosis

    where, names = parse_device(device), cases.backends(backend or ())
    kind = None if dtype is None else parse_dtype(dtype, where)
    if isinstance(kind, str):
        raise UsageError("No weights are read, so --dtype cannot be auto. Name one, or drop it.")
    shapes = [cases.parse_shape(text) for text in shape or ()]
    shapes += [] if model is None else _shapes_of(model, revision)
    wanted = cases.every(scheme or (), shapes, rows or (), device=where, dtype=kind)
    for path in filter(None, (json_path, plot)):
        write_report(path, "")  # a bad path is found now
    memory = measure.Memory(where)
    timings = [
        timing
        for case in track(wanted, "Timing", "case")
        for timing in measure.race(case, names, rounds, memory)
    ]
    result = {
        "format": show.FORMAT,
        "machine": diagnosis.machine(),
        "versions": diagnosis.versions(),
        "device": str(where),
        "dtype": str(wanted[0].spec.dtype).removeprefix("torch."),
        "threads": torch.get_num_threads(),
        "rounds": rounds,
        "bandwidth": memory.bandwidth,
        "results": show.records(timings, memory.bandwidth),
    }
    _show(result)
    if json_path is not None:
        write_report(json_path, json.dumps(result, indent=2) + "\n")
    if plot is not None:
        show.plot(timings, plot)
    if backend and not {*names} <= {timing.contender for timing in timings if timing.seconds}:
        raise typer.Exit(1)


def _shapes_of(path: str, revision: str | None) -> list[tuple[int, int]]:
    from ..checkpoints.commands import skeleton_of
    from ..checkpoints.containers.hub import Hub
    from ..timing.cases import shapes_of

    if not (shapes := shapes_of(skeleton_of(path, Hub(revision)))):
        raise UsageError(f"{path} has no linear layer to time. Give a --shape instead.")
    return shapes


def _show(result: dict[str, Any]) -> None:
    from rich.table import Column, Table

    from ..timing import show

    console = plain_console()
    table = Table(
        *(Column(name, justify="right", overflow="fold") for name in show.COLUMNS), box=None
    )
    refusals: dict[str, None] = {}
    for record in result["results"]:
        if record["refusal"] is None:
            table.add_row(*map(escape, show.cells(record)))
        else:
            refusals[f"{record['backend']} {record['refusal']}"] = None
    about = (
        f"{result['dtype']} on {result['device']}; {result['machine']['cpu']}, {result['threads']} "
        f"threads. torch reads this memory at {result['bandwidth'] / 1e9:.1f} GB/s."
    )
    console.print(escape(about), soft_wrap=True)
    console.print(table)
    for line in refusals:
        console.print(escape(line), style="dim", soft_wrap=True)
