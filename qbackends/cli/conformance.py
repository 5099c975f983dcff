"""The command ``qbackends conformance``, which tests backends against the plugin contract."""

import signal
import sys
from contextlib import ExitStack, closing, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from ..errors import UsageError

Names = list[str] | None


def conformance(
    backend: Annotated[
        Names, typer.Option(help="A backend, with any settings. Repeatable. Default: every one.")
    ] = None,
    device: Annotated[Names, typer.Option(help="Such as cpu or cuda. Default: every one.")] = None,
    only: Annotated[
        Names, typer.Option(help="A topic or a check, such as shapes or shapes/rows. Repeatable.")
    ] = None,
    full: Annotated[
        bool, typer.Option("--full", help="Whole layer shapes, and more of everything.")
    ] = False,
    seed: Annotated[int, typer.Option(min=0, max=2**32, help="Varies weights and inputs.")] = 0,
    timeout: Annotated[
        float, typer.Option(min=1, help="Seconds without progress after which a case has hung.")
    ] = 60,
    jobs: Annotated[int, typer.Option(min=1, help="How many backends to test at once.")] = 1,
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Write JSON here.")] = None,
    junit: Annotated[Path | None, typer.Option(dir_okay=False, help="Write JUnit here.")] = None,
    markdown: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write Markdown here.")
    ] = None,
) -> None:
    """Test backends against the plugin contract. Exits 0 only if they really ran and passed."""
    if missing := [name for name in ("hypothesis", "psutil") if find_spec(name) is None]:
        raise UsageError(
            f"The conformance suite needs {' and '.join(missing)}. "
            f"Run: pip install {' '.join(missing)}"
        )
    from qbackends_conformance import report
    from qbackends_conformance.results import Options, Run, Survey
    from qbackends_conformance.supervisor import Supervisor

    from ..progress import track

    writers = ((json, report.as_json), (junit, report.junit), (markdown, report.markdown))
    files = [(path, writer) for path, writer in writers if path is not None]
    for path, _ in files:
        _write(path, "")  # a bad path is found now, and no stale report outlives a killed run
    backends, devices, checks = (tuple(names or ()) for names in (backend, device, only))
    options = Options(backends, devices, checks, full, seed, timeout)
    run = Run(options, Survey(), incomplete=True)
    try:
        with ExitStack() as stack:
            with suppress(ValueError):  # only the main thread may set a handler
                # SIGTERM then raises, as Ctrl-C does, so that workers end and reports are written.
                before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
                stack.callback(signal.signal, signal.SIGTERM, before)
            supervisor = stack.enter_context(closing(Supervisor(options)))
            run.survey = supervisor.survey()
            results = stack.enter_context(closing(supervisor.run_all(run.survey.jobs, jobs)))
            for _ in track(run.survey.jobs, "Checking", "check"):
                run.results.append(next(results))
        run.incomplete = False
    finally:
        run.results.sort(key=lambda result: run.survey.jobs.index(result.job))
        try:
            for path, writer in files:
                _write(path, writer(run))
        finally:
            report.show(run)
    if not run.passed:
        raise typer.Exit(1)


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write the report {path}: {error}. Give another path.") from None
