"""The checks, one file for each subject. Importing this package registers them all."""

from qbackends import QuantLinear

from ..catalog import CHECKS, Check
from ..results import TOPICS
from . import (  # noqa: F401
    copies,
    generation,
    hardware,
    isolation,
    models,
    modes,
    numerics,
    races,
    serving,
    shapes,
    training,
)


def for_backend(backend: type[QuantLinear]) -> dict[str, Check]:
    """Every check of ``backend`` by name, in the order to run them."""
    found = {**CHECKS, **hardware.checks(backend)}

    def order(name: str) -> int:
        # This one needs a process in which the backend has never been called.
        return -1 if name == "concurrency/first-call" else TOPICS.index(name.partition("/")[0])

    return {name: found[name] for name in sorted(found, key=order)}
