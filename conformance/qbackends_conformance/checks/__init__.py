"""The checks, one file for each subject. Importing this package registers them all."""

from qbackends import QuantLinear

from ..catalog import CHECKS, Check
from ..results import TOPICS
from . import (  # noqa: F401
    bounds,
    copies,
    decoding,
    generation,
    hardware,
    hooks,
    isolation,
    models,
    modes,
    numerics,
    races,
    serving,
    shapes,
    sharding,
    startup,
    training,
)


def for_backend(backend: type[QuantLinear]) -> dict[str, Check]:
    """Every check of ``backend`` by name, in the order to run them."""
    found = {
        **CHECKS,
        **hooks.checks(backend),
        **decoding.checks(backend),
        **hardware.checks(backend),
    }

    def order(name: str) -> tuple[bool, int, bool]:
        # The first needs a process in which the backend has never been called. A fault that
        # both a plain check and a fatal one can find is best told by the plain one.
        topic = TOPICS.index(name.partition("/")[0])
        return name != "concurrency/first-call", topic, name == "shapes/loads-in-bounds"

    return {name: found[name] for name in sorted(found, key=order)}
