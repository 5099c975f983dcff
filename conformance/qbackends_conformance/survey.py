"""Load the plugins, describe the machine and list the jobs. No plugin's part is run."""

import os
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import entry_points
from typing import Any

import torch

from qbackends import Error, UsageError, registry
from qbackends.cli import diagnosis
from qbackends.errors import describe

from . import settings
from .catalog import checks_of
from .results import LOADING, Job, Options, Survey, split_name


def find(name: str) -> tuple[str, Any]:
    """The kind of a subject such as "cpu" or "format awq", and the subject itself."""
    kind, own = split_name(name)
    if kind == "backend":
        return kind, registry.find(name)
    found = registry.discover()
    if (part := getattr(found, f"{kind}s").get(own.lower())) is None:
        raise UsageError(f"Cannot find the {kind} {own!r}. {found.remedy(f'{kind}s')}")
    return kind, part


def survey(options: Options, heartbeat: Callable[[str, float], None]) -> Survey:
    changes: dict[str, list[str]] = {}
    for point in entry_points(group="qbackends"):
        heartbeat(LOADING + point.module, 2)
        with settings.kept() as changed, suppress(Exception, SystemExit):  # discovery says why
            point.load()
        changes.setdefault(point.module.partition(".")[0], []).extend(changed)
    heartbeat("listing the checks", 4)
    discovery = registry.discover()
    found = Survey(_environment(), problems={} if options.named else dict(discovery.failures))
    devices = _devices(options, found.problems)
    for path in (path for path in options.samples if not os.path.exists(path)):
        found.problems[f"--sample {path}"] = "there is no such file or folder"
    if options.samples and not options.formats:
        found.problems["--sample"] = "a sample is for a format, so name that with --format"
    known: set[str] = set()
    for name in dict.fromkeys(options.named or discovery.backends or ["reference"]):
        try:
            kind, subject = find(name)
            checks = checks_of(subject, kind)
            found.backends[name] = str(subject.describe()) if kind == "backend" else ""
        except Exception as error:
            found.problems[name] = str(error) if isinstance(error, Error) else describe(error)
            continue
        if changed := changes.get(subject.__module__.partition(".")[0], []):
            found.problems[name] = f"importing it changed {' and '.join(changed)}; leave them alone"
        usual = "interpreted" if kind == "backend" and subject.interpreted else "ran"
        for check in checks.values():
            known |= {check.name, check.topic}
            if not options.only or {check.name, check.topic} & {*options.only}:
                places = devices[:1] if check.mode or kind == "format" else devices
                found.jobs += [Job(name, at, check.name, check.mode or usual) for at in places]
    for name in set(options.only) - known if known else ():
        found.problems[f"--only {name}"] = f"no such topic or check: use {', '.join(sorted(known))}"
    return found


def _environment() -> dict[str, str]:
    machine = diagnosis.machine()
    hardware = [machine["system"], machine["cpu"], f"{machine['cores']} cores"]
    hardware += [torch.backends.cpu.get_cpu_capability(), *(machine["accelerators"] or ["no GPU"])]
    versions = {name: version for name, version in diagnosis.versions().items() if version}
    return {"hardware": ", ".join(hardware), **versions}


def _devices(options: Options, problems: dict[str, str]) -> list[str]:
    names = {str(device): {str(device), device.type} for device in diagnosis.devices()}
    for device in set(options.devices).difference(*names.values()):
        problems[f"--device {device}"] = f"the devices here are {', '.join(names)}"
    return [name for name in names if not options.devices or names[name] & {*options.devices}]
