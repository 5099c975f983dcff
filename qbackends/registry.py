"""Find the installed plugins through their entry points, and the backends among their parts."""

from __future__ import annotations

import math
import sys
import threading
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from itertools import chain
from typing import Any

import pluggy

from . import hookspecs
from .decode import Decoder
from .errors import BackendError, describe
from .formats import Format
from .interface import LayerSpec, QuantLinear
from .methods import Method
from .process import fork_safe

Backend = type[QuantLinear]

_HOOKS = [f"qbackends_{part}" for part in ("quant_linears", "decoders", "formats", "methods")]
_OWN_FORMATS = {"qbackends", "float", "gguf"}
_lock = fork_safe(threading.RLock())


@dataclass
class Discovery:
    """What the plugins provide, by name, and why each broken one failed. Backends go best first."""

    backends: dict[str, Backend] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    decoders: dict[str, type[Decoder]] = field(default_factory=dict)
    formats: dict[str, Format] = field(default_factory=dict)
    methods: dict[str, Method] = field(default_factory=dict)

    def failures_text(self) -> str:
        """A line for each broken plugin, to end a message about something that is missing."""
        return "".join(f"\n  {name}: {why}" for name, why in self.failures.items())

    def remedy(self, kind: str) -> str:
        """What to tell a caller who has named one of the "backends" or "methods" in vain."""
        if names := ", ".join(getattr(self, kind)):
            return f"The installed {kind} are: {names}.{self.failures_text()}"
        return (
            f"{kind.title()} are found through entry points, which only an installed qbackends "
            f"has. Run `pip install .` in the clone.{self.failures_text()}"
        )


def discover() -> Discovery:
    """Load every plugin. One that raises is recorded, and does not affect the others."""
    with _lock:
        return _scan(tuple(sys.path))


@cache
def _scan(path: tuple[str, ...]) -> Discovery:
    manager = pluggy.PluginManager(hookspecs.PROJECT)
    manager.add_hookspecs(hookspecs)
    found = Discovery()
    points = entry_points(group=hookspecs.PROJECT)
    # Ours load first, so that no other plugin can take a built-in backend's name.
    for point in sorted(points, key=lambda p: (getattr(p.dist, "name", "") != "qbackends", p.name)):
        try:
            plugin = point.load()
            if manager.is_registered(plugin):
                continue
            others = manager.get_plugins()
            manager.register(plugin, point.name)
            results = [manager.subset_hook_caller(hook, others)() for hook in _HOOKS]
            if not any(results):
                raise TypeError(f"it has no @qbackends.hookimpl named {' or '.join(_HOOKS)}")
            backends, decoders, formats, methods = results
            for backend in chain(*backends):
                _check(backend)
                if found.backends.setdefault(backend.name, backend) is not backend:
                    raise ValueError(f"another plugin already has the name {backend.name!r}")
            for decoder in chain(*decoders):
                if not issubclass(decoder, Decoder):
                    raise TypeError(f"{decoder!r} is not a subclass of qbackends.decode.Decoder")
                if found.decoders.setdefault(decoder.name, decoder) is not decoder:
                    raise ValueError(f"the backend {decoder.name!r} already has a decoder")
            for format in chain(*formats):
                _add(found.formats, format, Format)
            for method in chain(*methods):
                _add(found.methods, method, Method)
        except (Exception, SystemExit) as error:
            found.failures[point.name] = (
                f"the plugin {point.value} did not load ({describe(error)}); repair or uninstall it"
            )
    ranked = _ranked({backend: backend.priority for backend in found.backends.values()})
    found.backends = {backend.name: backend for backend in ranked}
    return found


def _add(parts: dict[str, Any], part: Any, base: type) -> None:
    if not (isinstance(part, type) and issubclass(part, base)):
        raise TypeError(f"{part!r} is not a subclass of {base.__name__}")
    if not isinstance(name := getattr(part, "name", None), str) or not name:
        raise TypeError(f"{part.__name__} needs a `name`")
    if base is Format:
        _check_format(part, parts)
    if type(parts.setdefault(name.lower(), part())) is not part:
        raise ValueError(f"another plugin already has the name {name!r}")


def _check_format(format: Any, others: dict[str, Format]) -> None:
    own, lists = format.__name__, (format.aliases, format.marks, format.shares)
    if format.name != format.name.lower():
        raise TypeError(f"the `name` of {own} must be in lower case")
    if not all(isinstance(names, tuple) for names in lists):
        raise TypeError(f"the `aliases`, `marks` and `shares` of {own} must be tuples")
    if {"weight", "bias"} & {*format.marks} or not (format.marks or "translate" in vars(format)):
        raise TypeError(f"the `marks` of {own} must name tensors that only quantized layers have")
    if not callable(getattr(format, "priority", format)):
        raise TypeError(f"the `priority` of {own} must be a method")
    taken = {n for f in others.values() if type(f) is not format for n in (f.name, *f.aliases)}
    for name in {format.name, *format.aliases} & (taken | _OWN_FORMATS):
        raise ValueError(f"another format already has the name {name!r}")


def _check(backend: object) -> None:
    if not (isinstance(backend, type) and issubclass(backend, QuantLinear)):
        raise TypeError(f"{backend!r} is not a subclass of qbackends.QuantLinear")
    name = getattr(backend, "name", None)
    if not isinstance(name, str) or not name or ":" in name:
        raise TypeError(f"{backend.__name__} needs a `name`: a string without a colon")
    if not isinstance(backend.priority, int | float):
        raise TypeError(f"the `priority` of {backend.__name__} is not a number")


def automatic(spec: LayerSpec | None = None) -> list[Backend]:
    """The backends that are tried when none is named, for ``spec`` if it is given; best first."""
    found = discover()
    if not found.backends:
        raise _unknown("any backend", found)
    priorities = {b: _priority(b, spec) for b in found.backends.values() if not b.interpreted}
    return [backend for backend in _ranked(priorities) if priorities[backend] >= 0]


def _priority(backend: Backend, spec: LayerSpec | None) -> float:
    try:
        return backend.priority if spec is None else float(backend.priority_for(spec))
    except Exception:  # first in line, so that its trial meets the same error and reports it
        return math.inf


def _ranked(priorities: dict[Backend, float]) -> list[Backend]:
    return sorted(priorities, key=lambda b: (-priorities[b], b.name != "reference"))


def find(backend: str | Backend) -> Backend:
    """The class for "name" or "name:key=value,key=value". A class passes through."""
    if not isinstance(backend, str):
        try:
            _check(backend)
        except TypeError as error:
            raise BackendError(f"Cannot use this backend: {error}. Pass a name.") from None
        return backend
    name, _, settings = backend.partition(":")
    with _lock:
        if name not in discover().backends:
            _scan.cache_clear()  # it may have been installed since the last scan
        found = discover()
        if name not in found.backends:
            raise _unknown(f"the backend {name!r}", found)
        plain: Any = found.backends[name]  # mypy takes a Module's class for unhashable
        return _configured(plain, settings) if settings else found.backends[name]


def is_installed(backend: Backend) -> bool:
    """Whether ``find(label(backend))`` gives this class, in this process and in others."""
    return "_label" in vars(backend) or discover().backends.get(backend.name) is backend


def label(backend: Backend) -> str:
    """The text that ``find`` turns into this class: its name, with any settings."""
    return str(vars(backend).get("_label", backend.name))


@cache
def _configured(backend: Backend, settings: str) -> Backend:
    values: dict[str, object] = {"_label": f"{backend.name}:{settings}"}
    for setting in settings.split(","):
        key, _, text = (part.strip() for part in setting.partition("="))
        if key not in backend.settings:
            raise BackendError(
                f"The backend {backend.name!r} has no setting {key!r}. "
                f"Its settings: {', '.join(backend.settings) or 'none'}."
            )
        default = getattr(backend, key)
        kind = type(default) if isinstance(default, int | float) else str
        try:
            values[key] = kind(text)
        except ValueError:
            raise BackendError(
                f"The setting {key!r} of the backend {backend.name!r} cannot be {text!r}. "
                f"Give a value such as {key}={default}."
            ) from None
    return type(backend.__name__, (backend,), {"__module__": backend.__module__, **values})


def _unknown(what: str, found: Discovery) -> BackendError:
    return BackendError(f"Cannot find {what}. {found.remedy('backends')}")
