"""The names of the checks, and which of them a backend, a format or a method gets."""

import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

from .results import PART_TOPICS, TOPICS

F = TypeVar("F", bound=Callable[..., None])


@dataclass(frozen=True)
class Check:
    """A test function, and what ``check`` was told about it."""

    name: str
    test: Callable[..., None]
    kernel: bool
    mode: str | None
    when: Callable[[Any], bool]
    each: Callable[[Any], Iterable[str]] | None

    @property
    def topic(self) -> str:
        return self.name.partition("/")[0]


def check(
    topic: str,
    *,
    kernel: bool = False,
    mode: str | None = None,
    when: Callable[[Any], bool] = lambda backend: True,
    each: Callable[[Any], Iterable[str]] | None = None,
) -> Callable[[F], F]:
    """Name the function ``test_its_name`` as the check "topic/its-name" in reports.

    Args:
        kernel: repeat it for each of a backend's variants.
        mode: what it does instead of running the kernels, such as "compiled".
        when: whether a backend gets it.
        each: names from which to make one check each. The fixture ``choice`` gives the name.
    """

    def name(test: F) -> F:
        own = test.__name__.removeprefix("test_").replace("_", "-")
        vars(test)["check"] = Check(f"{topic}/{own}", test, kernel, mode, when, each)
        return test

    return name


@cache
def _every_check() -> list[Check]:
    folder = import_module(".checks", __package__)
    names = (module.name for module in pkgutil.iter_modules(folder.__path__))
    values = (
        v for name in names for v in vars(import_module(f"{folder.__name__}.{name}")).values()
    )
    return [value.check for value in values if isinstance(getattr(value, "check", None), Check)]


def checks_of(subject: Any, kind: str = "backend") -> dict[str, Check]:
    """Every check of a backend, or of a "format" or a "method", in the order to run them."""
    found = []
    for each in _every_check():
        if kind == (each.topic if each.topic in PART_TOPICS else "backend") and each.when(subject):
            names = [f"{each.topic}/{n}" for n in each.each(subject)] if each.each else [each.name]
            found += [replace(each, name=name) for name in names]

    def order(each: Check) -> tuple[bool, int, bool]:
        # A fault that both a plain check and a fatal one can find is best told by the plain one.
        return each.name != FIRST, TOPICS.index(each.topic), each.name == "shapes/loads-in-bounds"

    return {each.name: each for each in sorted(found, key=order)}


FIRST = "concurrency/first-call"
"""This check needs a process in which the backend has never been called."""
