"""The process in which a backend runs. It answers one line of JSON with others."""

import faulthandler
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import entry_points
from typing import Any

import torch

from qbackends import BackendError, registry
from qbackends.cli import diagnosis
from qbackends.errors import describe

from . import settings
from .results import LOADING, Job, Options, Result, Survey
from .subject import Subject

Heartbeat = Callable[[str, float], None]


def survey(options: Options, heartbeat: Heartbeat) -> Survey:
    """Describe the machine and list the jobs. No backend is run."""
    from .checks import for_backend

    meddlers: dict[str, list[str]] = {}
    for point in entry_points(group="qbackends"):
        heartbeat(LOADING + point.module, 2)
        with settings.kept() as changed, suppress(Exception, SystemExit):  # discovery says why
            point.load()
        meddlers.setdefault(point.module.partition(".")[0], []).extend(changed)
    heartbeat("listing the backends", 2)
    discovery, machine = registry.discover(), diagnosis.machine()
    found = Survey(problems={} if options.backends else dict(discovery.failures))
    hardware = [machine["system"], machine["cpu"], f"{machine['cores']} cores"]
    hardware += [torch.backends.cpu.get_cpu_capability(), *(machine["accelerators"] or ["no GPU"])]
    found.environment = {
        "hardware": ", ".join(hardware),
        **{name: version for name, version in diagnosis.versions().items() if version},
    }
    present = [str(device) for device in diagnosis.devices()]
    devices = [
        d for d in present if not options.devices or {d, d.split(":")[0]} & {*options.devices}
    ]
    for device in options.devices:
        if not any(device in (d, d.split(":")[0]) for d in present):
            found.problems[f"--device {device}"] = f"the devices here are {', '.join(present)}"
    known: set[str] = set()
    for name in dict.fromkeys(options.backends or discovery.backends or ["reference"]):
        try:
            backend = registry.find(name)
            checks, found.backends[name] = for_backend(backend), str(backend.describe())
        except Exception as error:
            found.problems[name] = str(error) if type(error) is BackendError else describe(error)
            continue
        if changed := meddlers.get(backend.__module__.partition(".")[0], []):
            found.problems[name] = f"importing it changed {' and '.join(changed)}; leave them alone"
        for check in checks.values():
            names = {check.name, check.name.partition("/")[0]}
            known |= names
            if not options.only or names & {*options.only}:
                mode = check.mode or ("interpreted" if backend.interpreted else "ran")
                places = devices[:1] if check.mode else devices
                found.jobs += [Job(name, device, check.name, mode) for device in places]
    for name in set(options.only) - known if known else ():
        found.problems[f"--only {name}"] = f"no such topic or check: use {', '.join(sorted(known))}"
    return found


def run(job: Job, options: Options, heartbeat: Heartbeat) -> Result:
    from .catalog import execute
    from .checks import for_backend

    heartbeat("loading the backend", 4)
    with settings.kept():
        backend = registry.find(job.backend)
    subject = Subject(backend, torch.device(job.device), options.full, options.seed, heartbeat)
    return execute(for_backend(backend)[job.check], subject, job)


def main() -> None:
    # A backend may print, or read, even from C: the protocol gets descriptors of its own.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    threading.Thread(target=_follow, args=(os.getppid(),), daemon=True).start()

    def send(**message: Any) -> None:
        print(json.dumps(message), file=replies, flush=True)

    def heartbeat(case: str, patience: float) -> None:
        send(case=case, patience=patience)

    for line in requests:
        request = json.loads(line)
        options = Options(**request["options"])
        # Importing these kills a process, so they must fail as a missing module does.
        sys.modules.update(dict.fromkeys(request["banned"]))
        if request["job"] is None:
            send(answer=asdict(survey(options, heartbeat)))
        else:
            send(answer=asdict(run(Job(**request["job"]), options, heartbeat)))


def _follow(parent: int) -> None:
    """End this process if the one that started it is killed while a backend hangs."""
    while os.getppid() == parent:
        time.sleep(2)
    os._exit(1)
