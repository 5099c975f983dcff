"""The two files that a run leaves: summary.md, and an archive of its logs and JSON."""

import io
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

LIMIT = 9000
"""The most characters in the summary, so that it fits the tail of a remote job's output."""
ARCHIVE = "logs.tar.gz"


@dataclass
class Outcome:
    """What a stage has come to so far. ``failures`` holds a message for each name."""

    passed: bool
    text: str
    failures: dict[str, str] = field(default_factory=dict)


def render(title: str, outcomes: Mapping[str, Outcome]) -> str:
    text = f"# {title}\n"
    names: dict[str, list[str]] = {}
    for stage, outcome in outcomes.items():
        text += f"\n## {stage}: {'passed' if outcome.passed else 'NOT PASSED'}\n\n{outcome.text}\n"
        for name, message in outcome.failures.items():
            names.setdefault(message, []).append(name)
    if names:
        text += "\n## Failures\n\n"
    for done, (message, (first, *others)) in enumerate(names.items()):
        room = LIMIT - 100 - len(text)
        if room < 200:
            return f"{text}- and {len(names) - done} more, in {ARCHIVE}\n"
        more = f" and {len(others)} more" if others else ""
        entry = f"- {first}{more}: {message}".replace("\n", "\n  ")
        text += entry[: max(200, room // (len(names) - done)) - 1] + "\n"
    return text


def write(out: Path, text: str, logs: Path) -> None:
    """Replace each file in one step, so that a kill leaves the last whole one."""
    partial = out / ".partial"
    partial.write_text(text, encoding="utf-8")
    partial.replace(out / "summary.md")
    with tarfile.open(partial, "w:gz", compresslevel=3) as archive:
        for path in sorted(logs.glob("*.log")) + sorted(logs.glob("*.json*")):
            content = path.read_bytes()  # at once, since its process may be rewriting it
            member = tarfile.TarInfo(path.name)
            member.size, member.mtime = len(content), path.stat().st_mtime
            archive.addfile(member, io.BytesIO(content))
    partial.replace(out / ARCHIVE)
