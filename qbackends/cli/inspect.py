"""``qbackends inspect``."""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer

from .convert import Revision
from .printing import escape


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
    print(json.dumps(asdict(found), indent=2) if as_json else "\n".join(map(escape, _lines(found))))
    if found.damage:
        raise typer.Exit(1)


def _lines(found: Any) -> list[str]:
    from ..reporting import size_text

    lines = [found.path, f"Format: {found.format}", f"Model: {found.model_type or 'unknown'}"]
    lines += [f"File: {name}, {size_text(nbytes)}" for name, nbytes in found.files.items()]
    for unit, table in (("layers", found.quantized), ("tensors", found.floats)):
        lines += [
            f"  {kind:<26}{share.count:>6} {unit:<8}{share.weights:>16,} weights"
            f"{size_text(share.nbytes):>13}"
            f"{8 * share.nbytes / max(share.weights, 1):>7.2f} bits each"
            for kind, share in table.items()
        ]
    if not found.checked_against_config:
        lines.append("Names and shapes were not checked: transformers cannot read its config.")
    lines += [f"Suspect: {note}" for note in found.suspicions]
    lines += [f"Damage: {problem}" for problem in found.damage]
    return lines if found.suspicions or found.damage else [*lines, "No damage found."]
