"""The suite as pytest tests: one for each check, then one for each backend's verdict."""

import pytest

from . import report
from .results import BAD, TIMEOUT, Job, Options, Run
from .supervisor import Supervisor

_STATE = pytest.StashKey[tuple[Supervisor, Run]]()


def _state(config: pytest.Config) -> tuple[Supervisor, Run]:
    if _STATE not in config.stash:
        # Without the options plugin, another plugin's option of the same name must not count.
        loaded = config.pluginmanager.has_plugin(f"{__package__}.options")
        given = vars(config.option) if loaded else {}
        lists = (tuple(given.get(name) or ()) for name in ("backend", "device", "only"))
        backends, devices, only = lists
        full, seed = given.get("full", False), given.get("seed", 0)
        options = Options(backends, devices, only, full, seed, given.get("case_timeout", TIMEOUT))
        supervisor = Supervisor(options)
        config.add_cleanup(supervisor.close)
        config.stash[_STATE] = supervisor, Run(options, supervisor.survey())
    return config.stash[_STATE]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    survey = _state(metafunc.config)[1].survey
    if "job" in metafunc.fixturenames:
        ids = [f"{job.backend}-{job.device}-{job.check}-{job.mode}" for job in survey.jobs]
        metafunc.parametrize("job", survey.jobs, ids=ids)
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", list({**survey.backends, **survey.problems}))


def test_check(job: Job, pytestconfig: pytest.Config) -> None:
    supervisor, run = _state(pytestconfig)
    run.results.append(result := supervisor.run(job))
    if result.status in BAD:
        pytest.fail(f"{result.status}: {report.explanation(result, run)}", pytrace=False)
    if result.status != "passed":
        pytest.skip(f"{result.status}: {result.message}")


def test_verdict(name: str, pytestconfig: pytest.Config) -> None:
    """Skips alone are no pass: a backend that was named must have run."""
    supervisor, run = _state(pytestconfig)
    if name in run.survey.problems:
        pytest.fail(run.survey.problems[name], pytrace=False)
    if not run.of(name):  # its checks ran in other processes, under pytest-xdist, or not at all
        jobs = [job for job in run.survey.jobs if job.backend == name]
        own = Run(run.options, run.survey)
        for job in jobs:
            own.results.append(supervisor.run(job))
            if own.results[-1].status == "passed" and job.mode != "compiled":
                break
        run = own
    word, why = run.verdict(name)
    if word == "failed":
        pytest.fail(f"{name} failed ({why})", pytrace=False)
    if word == "declined":
        pytest.skip(f"{name} declined ({why})")
