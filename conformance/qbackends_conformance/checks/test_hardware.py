"""Hardware: each code path that this machine can run, and each GPU target that compiles here."""

from dataclasses import replace
from typing import cast

import pytest

from qbackends import QuantLinear, registry

from ..catalog import check, checks_of
from ..subject import Subject, require


def _settings(backend: type[QuantLinear]) -> list[str]:
    return [part for part in registry.label(backend).partition(":")[2].split(",") if part]


def _variants(backend: type[QuantLinear]) -> list[str]:
    """Settings given by the user already pin the code path that they name."""
    pinned = {part.partition("=")[0] for part in _settings(backend)}
    return [variant for variant in backend.variants() if variant.partition("=")[0] not in pinned]


@check("hardware", each=_variants)
def test_variant(subject: Subject, choice: str) -> None:
    """Every check of the kernel itself, again on another code path."""
    default = subject.backend
    variants = {
        setting: registry._configured(cast(type, default), ",".join([*_settings(default), setting]))
        for setting in default.variants()
    }
    checks = {name: each for name, each in checks_of(default).items() if each.kernel}
    # The one variant that describes itself as the default does has had the whole suite already.
    alike = [name for name, cls in variants.items() if cls.describe() == default.describe()]
    if alike == [choice] and len(variants) > 1 and not subject.full:
        subject.notes.append("this is the default code path, which every other topic ran")
        checks = {"shapes/schemes": checks["shapes/schemes"]}
    other = replace(subject, backend=variants[choice], variant=True)
    try:
        for name, each in checks.items():
            try:
                each.test(other)
            except pytest.skip.Exception as reason:
                subject.notes.append(f"it skipped {name}: {reason}")
    finally:
        subject.cases, subject.current = other.cases, other.current


@check("hardware", mode="compiled", each=lambda backend: backend.compile_targets())
def test_compiles(subject: Subject, choice: str) -> None:
    subject.doing(f"compiling for {choice}", 10)
    for line in subject.backend.compile_for(choice, subject.full):
        subject.notes.append(line)
        subject.case(f"compiling for {choice}, after {len(subject.notes)} kernels", 10)
    require(subject.cases, "compile_for compiled nothing")


@check("hardware", when=lambda backend: not (_variants(backend) or backend.compile_targets()))
def test_none(subject: Subject) -> None:
    pytest.skip("it declares no other code path and no compile target")
