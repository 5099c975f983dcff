"""The command ``qbackends conformance``, which tests plugins against their contract."""

import signal
import sys
from contextlib import ExitStack, closing, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from ..errors import UsageError
from .printing import write_report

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
    format: Annotated[Names, typer.Option(help="A checkpoint format to test. Repeatable.")] = None,
    method: Annotated[Names, typer.Option(help="A method to test. Repeatable.")] = None,
    sample: Annotated[
        Names, typer.Option(help="A small checkpoint that a format's own tool wrote. Repeatable.")
    ] = None,
) -> None:
    """Test plugins against the plugin contract. Exits 0 only if they really ran and passed."""
    if missing := [name for name in ("pytest", "hypothesis", "psutil") if find_spec(name) is None]:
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
        write_report(path, "")  # a bad path is found now, and no stale report outlives a killed run
    lists = (backend, device, only, format, method, sample)
    backends, devices, checks, *parts = (tuple(names or ()) for names in lists)
    options = Options(backends, devices, checks, full, seed, timeout, *parts)
    run = Run(options, Survey(), incomplete=True)
    try:
        with ExitStack() as stack:
            with suppress(ValueError):  # only the main thread may set a handler
                # SIGTERM then raises, as Ctrl-C does, so that workers end and reports are written.
                before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
                stack.callback(signal.signal, signal.SIGTERM, before)
            supervisor = Supervisor(options)
            run.survey = supervisor.survey()
            results = stack.enter_context(closing(supervisor.run(run.survey.jobs, jobs)))
            for _ in track(run.survey.jobs, "Checking", "check"):
                run.results.append(next(results))
        run.incomplete = False
    finally:
        run.results.sort(key=lambda result: run.survey.jobs.index(result.job))
        try:
            for path, writer in files:
                write_report(path, writer(run))
        finally:
            report.show(run)
    if not run.passed:
        raise typer.Exit(1)
