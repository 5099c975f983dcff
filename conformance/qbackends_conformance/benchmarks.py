"""The default cases of ``qbackends bench``, for pytest-benchmark::

pytest --pyargs qbackends_conformance.benchmarks -p qbackends_conformance.options --backend NAME
"""

from typing import Any

import pytest

from qbackends import BackendError
from qbackends.checkpoints.load import parse_device
from qbackends.timing import cases, measure

from . import options


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    given = options.given(metafunc.config)
    devices = map(parse_device, given.devices or ["cpu"])
    found = [case for device in devices for case in cases.every(device=device)]
    metafunc.parametrize("contender", [cases.FLOAT, *cases.backends(given.backends)])
    metafunc.parametrize("case", found, ids=str)


def test_layer(benchmark: Any, case: cases.Case, contender: str) -> None:
    """One call a round, with the weight out of the caches."""
    try:
        calls = cases.Calls(case, contender, copies=1)
    except BackendError as error:
        if " declined: " not in str(error):
            raise
        pytest.skip(str(error))
    memory = measure.Memory(case.spec.device)
    benchmark.group = str(case)
    benchmark.extra_info["weight_bytes"] = calls.nbytes
    benchmark.pedantic(calls.time, setup=memory.read, rounds=15, warmup_rounds=1)
