"""``qbackends inspect``."""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer

from .convert import Revision
from .printing import escape, plain_console


def inspect(
    checkpoint: Annotated[str, typer.Argument(help="A hub id, folder or weights file.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    revision: Revision = None,
) -> None:
    """Show a checkpoint's format, schemes, sizes and damage. Exits 1 if it is damaged."""
    from ..checkpoints.checkpoint import Checkpoint
    from ..checkpoints.containers.hub import Hub
    from ..checkpoints.inspect import examine

    found = examine(Checkpoint(checkpoint, hub=Hub(revision)))
    if as_json:
        print(json.dumps(asdict(found), indent=2))
    else:
        _show(found)
    if found.damage:
        raise typer.Exit(1)


def _show(found: Any) -> None:
    from rich.table import Column, Table

    from ..reporting import size_text

    lines = [found.path, f"Format: {found.format}", f"Model: {found.model_type or 'unknown'}"]
    lines += [f"File: {name}, {size_text(nbytes)}" for name, nbytes in found.files.items()]
    print(*map(escape, lines), sep="\n")
    headers = ("count", "weights", "size", "bits each")
    table = Table("stored as", *(Column(header, justify="right") for header in headers))
    for unit, shares in (("layers", found.quantized), ("tensors", found.floats)):
        for kind, share in shares.items():
            size, bits = size_text(share.nbytes), 8 * share.nbytes / max(share.weights, 1)
            table.add_row(kind, f"{share.count} {unit}", f"{share.weights:,}", size, f"{bits:.2f}")
    plain_console().print(table)
    if not found.checked_against_config:
        print("Names and shapes were not checked: transformers cannot read its config.")
    lines = [f"Suspect: {note}" for note in found.suspicions]
    lines += [f"Damage: {problem}" for problem in found.damage]
    print(*map(escape, lines or ["No damage found."]), sep="\n")
