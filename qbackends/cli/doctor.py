"""The command ``qbackends doctor``, which shows what each backend can do on this machine."""

import json
import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from .printing import escape, plain_console


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds allowed for a backend.")] = 180,
) -> None:
    """Show the machine, the versions, and what each backend can do here. Exits 1 if none runs."""
    from .. import registry
    from ..progress import track
    from . import diagnosis

    with redirect_stdout(sys.stderr):  # a plugin may print as it loads
        registry.automatic()  # raises, with the remedy, if nothing is installed
        found = registry.discover()
    backends = [
        diagnosis.examine(name, timeout) for name in track(found.backends, "Trying", "backend")
    ]
    backends += [diagnosis.failure(name, reason) for name, reason in found.failures.items()]
    result = {
        "machine": diagnosis.machine(),
        "versions": diagnosis.versions(),
        "backends": backends,
        "formats": list(found.formats),
        "methods": list(found.methods),
    }
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        _show(result)
    if not any(backend["runs"] for backend in backends):
        raise typer.Exit(1)


def _show(result: dict[str, Any]) -> None:
    from rich.table import Column, Table
    from rich.text import Text

    machine = result["machine"]
    console = plain_console()
    hardware = (
        f"{machine['system']}, {machine['cpu']}, {machine['threads']} threads on "
        f"{machine['cores']} cores; accelerators: {', '.join(machine['accelerators']) or 'none'}"
    )
    versions = result["versions"].items()
    packages = ", ".join(f"{name} {version or 'not installed'}" for name, version in versions)
    console.print(escape(hardware), escape(packages), sep="\n")
    table = Table("backend", "verdict", Column("details", overflow="fold"), show_lines=True)
    for backend in result["backends"]:
        schemes: dict[str, list[str]] = {}
        for run in backend["runs"]:
            schemes.setdefault(f"{run['dtype']} on {run['device']}", []).append(run["scheme"])
        ran = [f"ran {', '.join(names)} in {place}" for place, names in schemes.items()]
        colour = {"ok": "green", "unavailable": "yellow", "failed": "red"}[backend["status"]]
        lines = filter(None, [backend["details"], *ran, *backend["reasons"]])
        details = escape("\n".join(lines), keep="\n")
        table.add_row(escape(backend["name"]), Text(backend["status"], colour), details)
    console.print(table)
    for kind in ("formats", "methods"):
        console.print(escape(f"{kind} from plugins: {', '.join(result[kind]) or 'none'}"))
