"""Each planted fault fails the check that is meant for it, and right backends do not."""

import threading

import planted_arithmetic  # noqa: F401
import planted_memory  # noqa: F401
import pytest
from planted_base import FAULTS, Right, Rounding
from planted_state import SharedOutlierColumns

from qbackends_conformance.catalog import checks_of

CASES = [(backend, name) for backend, names in FAULTS.items() for name in names]


@pytest.mark.parametrize(("backend", "name"), CASES, ids=lambda item: getattr(item, "name", item))
def test_a_fault_is_caught(run_check, backend, name):
    result = run_check(backend, name)
    assert result.status == "failed"
    assert result.cases > 0 or "construction" in result.message or "trial run" in result.message
    # A slip in the planted class itself would fail too, and prove nothing.
    assert not any(slip in result.message for slip in ("NameError", "TypeError")), result.message


class Plain(Rounding):
    schemes = ("int4-g64",)


CONTROLS = [
    pytest.param(name, marks=[pytest.mark.slow] * (name == "shapes/founding"))
    for name in sorted({name for _, name in CASES} & {*checks_of(Plain)})
]


@pytest.mark.parametrize("name", CONTROLS)
def test_without_the_fault_the_same_check_passes(run_check, name):
    result = run_check(Plain, name)
    assert (result.status, result.message) == ("passed", "")


class Locked(SharedOutlierColumns):
    schemes = ("int8",)
    lock = threading.Lock()

    def matmul(self, x):
        with self.lock:
            return super().matmul(x)


@pytest.mark.parametrize("name", ["interleaved-cold", "layer-untouched"])
def test_a_second_call_may_wait_on_a_lock(run_check, name):
    result = run_check(Locked, f"concurrency/{name}")
    assert (result.status, result.message) == ("passed", "")


class ThreadLocalScratch(Right):
    schemes = ("int8",)

    def __init__(self, weight, spec):
        super().__init__(weight, spec)
        self.local = threading.local()

    def matmul(self, x):
        self.local.input = x.float()
        return self.product(self.local.input).to(x.dtype)


@pytest.mark.parametrize("name", ["interleaved-paths", "layer-untouched"])
def test_scratch_for_each_thread_is_no_race(run_check, name):
    result = run_check(ThreadLocalScratch, f"concurrency/{name}")
    assert (result.status, result.message) == ("passed", "")


class WholeTiles(Right):
    @classmethod
    def decline(cls, spec):
        if spec.in_features % 256 or spec.out_features % 128:
            return f"{spec.in_features}->{spec.out_features} is not whole tiles; pad the layer"
        return super().decline(spec)


def test_declined_sizes_are_counted_apart_with_their_reason(run_check):
    result = run_check(WholeTiles, "shapes/inputs")
    ((reason, count),) = result.declined.items()
    assert "not whole tiles" in reason
    assert count > result.cases > 0


def test_declining_the_usual_sizes_does_not_hide_a_race(run_check):
    class Hidden(WholeTiles, SharedOutlierColumns):
        pass

    assert run_check(Hidden, "concurrency/interleaved-warm").status == "failed"


def test_a_decline_needs_a_reason(run_check):
    class Mute(Right):
        @classmethod
        def decline(cls, spec):
            return True

    assert "neither None nor a reason" in run_check(Mute, "shapes/rows").message
