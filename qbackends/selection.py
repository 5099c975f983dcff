"""Choose a backend for a layer: by priority, then ``decline``, then a trial run."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

from . import registry, trial
from .errors import BackendError, describe, warn
from .interface import LayerSpec, QuantLinear, construct
from .registry import Backend
from .weight import QuantWeight


@dataclass(frozen=True)
class Choice:
    """A backend, and why each one ahead of it was passed over."""

    backend: Backend
    refusals: Mapping[str, str]


class Selector:
    """A caller's ``backend=`` argument, with the verdicts of the trials run for it.

    The layers of one model share one, so that each distinct spec is tried once.
    """

    def __init__(self, backend: str | Backend | Sequence[str | Backend] | None = None) -> None:
        self.named: list[Backend] | None = None
        if backend is not None:
            wanted: Any = backend if isinstance(backend, list | tuple) else [backend]
            self.named = [registry.find(item) for item in wanted]
            if not self.named:
                raise BackendError("The list of backends is empty. Name one, or pass None.")
        self._verdicts: dict[tuple[Backend, LayerSpec], str | None] = {}
        self._announced: set[Backend] = set()
        self._declined = ""  # in a head's selector, the named backends that declined it

    @classmethod
    def of(cls, backend: BackendRequest) -> Selector:
        """The selector for a ``backend=`` argument."""
        return backend if isinstance(backend, Selector) else cls(backend)

    def choose(
        self, spec: LayerSpec, name: str = "", failed: Mapping[str, str] | None = None
    ) -> Choice:
        """The first backend that passes for ``spec`` and is not in ``failed``, or BackendError."""
        refusals = dict(failed or {})
        for backend in self.named or registry.automatic(spec):
            label = registry.label(backend)
            if label in refusals:
                continue
            if (backend, spec) not in self._verdicts:
                self._verdicts[backend, spec] = trial.refusal(backend, spec)
            verdict = self._verdicts[backend, spec]
            if verdict is None:
                return Choice(backend, refusals)
            refusals[label] = verdict
        remedy = "Run `qbackends doctor`"
        remedy += ", or pass backend=None to let qbackends choose." if self.named else "."
        reasons = "".join(f"\n  {label} {why}" for label, why in refusals.items())
        raise BackendError(f"No backend can run {layer_name(name)} ({spec}).{reasons}\n{remedy}")

    def for_head(self, spec: LayerSpec) -> Selector:
        """This selector, or an automatic one if every named backend declines the output layer."""
        try:
            self.choose(spec)
        except BackendError:
            verdicts = [self._verdicts[backend, spec] or "" for backend in self.named or ()]
            if verdicts and all(verdict.startswith("declined") for verdict in verdicts):
                automatic = Selector()
                automatic._verdicts = self._verdicts
                automatic._declined = ", ".join(self._labels())
                return automatic
        return self

    def build(
        self,
        weight: QuantWeight,
        spec: LayerSpec,
        name: str = "",
        failed: Mapping[str, str] | None = None,
    ) -> tuple[QuantLinear, Choice]:
        """Pack ``weight``, which has no permutation, on the first backend that takes it."""
        while True:
            choice = self.choose(spec, name, failed)
            try:
                kernel = construct(choice.backend, weight, spec)
            except Exception as error:
                if trial.is_out_of_memory(error):
                    raise
                why = f"failed to pack this weight: {describe(error)}"
                failed = {**choice.refusals, registry.label(choice.backend): why}
            else:
                self._warn_if_slow(choice, spec, name)
                return kernel, choice

    def _warn_if_slow(self, choice: Choice, spec: LayerSpec, name: str) -> None:
        """On an accelerator the reference is tens of times slower than the float layer."""
        last_resort = choice.backend.name == "reference" and (choice.refusals or not self.named)
        if last_resort and spec.device.type != "cpu" and self.first_failure(choice.backend):
            reasons = "".join(f"\n  {label} {why}" for label, why in choice.refusals.items())
            warn(
                f"No fast backend takes {layer_name(name)} ({spec}), so it runs on the reference "
                f"backend, far slower than in float.{reasons}\nMend one of these, or pass "
                "backend='reference' to accept it. qbackends.report(model) lists such layers."
            )

    def explain(self, choice: Choice) -> str:
        """Why ``choice`` was made, for the report."""
        if self._declined:
            return f"placed automatically, since {self._declined} declined this head"
        if choice.refusals:
            return "; ".join(f"{label} {why}" for label, why in choice.refusals.items())
        return "asked for" if self.named else "highest priority"

    def first_failure(self, backend: Backend) -> bool:
        """True once for each backend, so that a model warns once and not once a layer."""
        first = backend not in self._announced
        self._announced.add(backend)
        return first

    def _labels(self) -> list[str]:
        return [registry.label(backend) for backend in self.named or ()]

    def __deepcopy__(self, memo: dict[int, Any]) -> Selector:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), _verdicts=dict(self._verdicts), _announced=set())
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._labels() or None,)


BackendRequest = str | Backend | Sequence[str | Backend] | Selector | None


def layer_name(name: str) -> str:
    """How messages refer to a layer, which has no name outside a model."""
    return f"layer {name!r}" if name else "the layer"


def _restore(labels: list[str | Backend] | None) -> Selector:
    """Unpickle a selector. Saved weights outlive the plugins that were installed with them."""
    try:
        return Selector(labels)
    except BackendError as error:
        warn(f"Choosing backends automatically. {error}")
        return Selector()


def _reduce_for_worker(selector: Selector) -> tuple[Any, ...]:
    """A worker can import a class that is not installed as a plugin, which a saved file cannot."""

    def reference(backend: Backend) -> str | Backend:
        try:
            pickle.dumps(backend)
        except (pickle.PicklingError, AttributeError):  # `_restore` will warn if it is not found
            return registry.label(backend)
        return backend

    return _restore, ([reference(backend) for backend in selector.named or ()] or None,)


ForkingPickler.register(Selector, _reduce_for_worker)
