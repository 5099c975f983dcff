"""Give each check its subjects, and turn what pytest sees of it into a ``Result``."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import asdict
from typing import Any

import pytest
import torch

from . import options, outcome, survey
from .catalog import FIRST, checks_of
from .results import CRASHES, GIVEN_UP, Job, Run, shares_cause
from .subject import Part, Subject, Tally
from .watchdog import Watchdog

_RUN, _WATCHDOG = pytest.StashKey[Run](), pytest.StashKey[Watchdog]()


def _run(config: pytest.Config) -> Run:
    if _RUN not in config.stash:
        given = options.given(config)
        watchdog = config.stash[_WATCHDOG] = Watchdog(config, given.timeout)
        if (journal := config.pluginmanager.getplugin("qbackends-journal")) is not None:
            watchdog.listener = journal.case
        config.stash[_RUN] = Run(given, survey.survey(given, watchdog.beat))
        watchdog.rest()
        if journal is not None:
            journal.send(survey=asdict(config.stash[_RUN].survey))
    return config.stash[_RUN]


@pytest.fixture
def conformance_run(pytestconfig: pytest.Config) -> Run:
    """What there is to test, and the results of this process so far."""
    return _run(pytestconfig)


@pytest.fixture
def subject_for(pytestconfig: pytest.Config) -> Iterator[Callable[[Job], Tally]]:
    """A function that loads a job's subject. From then on, the test has a time limit."""
    run, watchdog = _run(pytestconfig), pytestconfig.stash[_WATCHDOG]

    def load(job: Job) -> Tally:
        own = tuple(f"[{each.label}]" for each in run.survey.jobs if each.backend == job.backend)
        if sum(test.endswith(own) for test in options.crashed(pytestconfig)) >= CRASHES:
            pytest.skip(GIVEN_UP)
        watchdog.beat("loading it", 4)
        (kind, found), given = survey.find(job.backend), run.options
        tally: dict[str, Any] = {"full": given.full, "seed": given.seed, "heartbeat": watchdog.beat}
        if kind == "backend":
            return Subject(found, torch.device(job.device), **tally)
        return Part(found, torch.device(job.device), given.samples, **tally)

    yield load
    watchdog.rest()


@pytest.fixture
def subject(job: Job, subject_for: Callable[[Job], Tally]) -> Tally:
    """The backend, format or method under test, on one device."""
    return subject_for(job)


@pytest.fixture
def choice(job: Job) -> str:
    """For a check that is made once for each of several names, this one's."""
    return job.check.partition("/")[2]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    found = _run(metafunc.config).survey
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", list({**found.backends, **found.problems}))
    if "job" in metafunc.fixturenames:
        own = {
            (name, check.name)
            for name in found.backends
            for check in checks_of(*survey.find(name)[::-1]).values()
            if check.test.__name__ == metafunc.function.__name__
            and check.topic == metafunc.function.check.topic
        }
        jobs = [job for job in found.jobs if (job.backend, job.check) in own]
        metafunc.parametrize("job", jobs, ids=[job.label for job in jobs])


def _job(item: pytest.Item) -> Job | None:
    job = getattr(getattr(item, "callspec", None), "params", {}).get("job")
    return job if isinstance(job, Job) else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Order the checks as the survey did, and drop those that no subject gets."""
    places = {job: place for place, job in enumerate(_run(config).survey.jobs)}
    checks = {item: job for item in items if (job := _job(item))}
    others = [item for item in items if not hasattr(getattr(item, "function", None), "check")]
    items[:] = sorted(checks, key=lambda i: (checks[i].check != FIRST, places[checks[i]])) + others


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    __tracebackhide__ = True
    if not isinstance(subject := pyfuncitem.funcargs.get("subject"), Tally):
        return (yield)
    with outcome.guarded(subject):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Function, call: pytest.CallInfo[None]
) -> Generator[None, Any, Any]:
    report = yield
    if (job := _job(item)) is None or not (call.when == "call" or call.excinfo):
        return report
    run, error = item.config.stash[_RUN], call.excinfo.value if call.excinfo else None
    tally: Any = item.funcargs.get("subject") or Tally()
    result = outcome.result_of(job, tally, error, call.duration)
    if result.status == "failed":
        if first := next((r for r in run.results if shares_cause(r, result)), None):
            report.longrepr = f"the same cause as {first.job.check} of {first.job.backend}"
        elif hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("the case", tally.current)
    run.results.append(result)
    report.conformance = asdict(result)
    return report
