"""Hardware: each code path that this machine can run, and each GPU target that compiles here."""

from dataclasses import replace
from functools import partial
from typing import cast

from qbackends import QuantLinear, registry

from ..catalog import CHECKS, Check
from ..subject import Skip, Subject, require


def checks(backend: type[QuantLinear]) -> dict[str, Check]:
    """The checks that come from what ``backend`` declares."""
    found = []
    # Settings given by the user already pin the code path that they name.
    pinned = {part.partition("=")[0] for part in _settings(backend)}
    for variant in backend.variants():
        if variant.partition("=")[0] not in pinned:
            found.append(Check(f"hardware/{variant}", partial(_variant, variant)))
    for target in backend.compile_targets():
        found.append(Check(f"hardware/{target}", partial(_compile, target), mode="compiled"))
    return {check.name: check for check in found or [Check("hardware/none", _nothing)]}


def _settings(backend: type[QuantLinear]) -> list[str]:
    return [part for part in registry.label(backend).partition(":")[2].split(",") if part]


def _variant(variant: str, subject: Subject) -> None:
    """Every check of the kernel itself, again on another code path."""
    default = subject.backend
    variants = {
        setting: registry._configured(cast(type, default), ",".join([*_settings(default), setting]))
        for setting in default.variants()
    }
    checks = [check for check in CHECKS.values() if check.kernel]
    # The one variant that describes itself as the default does has had the whole suite already.
    alike = [name for name, cls in variants.items() if cls.describe() == default.describe()]
    if alike == [variant] and len(variants) > 1 and not subject.full:
        subject.notes.append("this is the default code path, which every other topic ran")
        checks = [CHECKS["shapes/schemes"]]
    other = replace(subject, backend=variants[variant], variant=True)
    try:
        for check in checks:
            check.body(other)
    finally:
        subject.cases, subject.current = other.cases, other.current


def _compile(target: str, subject: Subject) -> None:
    subject.doing(f"compiling for {target}", 10)
    for line in subject.backend.compile_for(target, subject.full):
        subject.notes.append(line)
        subject.case(f"compiling for {target}, after {len(subject.notes)} kernels", 10)
    require(subject.cases, "compile_for compiled nothing")


def _nothing(subject: Subject) -> None:
    raise Skip("it declares no other code path and no compile target")
