"""The feature gate: a backend is never asked about a scheme whose features it has not listed."""

from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qbackends
from features import NEW
from helpers import Minimal
from qbackends import LayerSpec, Scheme, registry, samples
from qbackends_conformance import subject

SPEC = LayerSpec(NEW, 64, 16, torch.device("cpu"), torch.float32)

RELEASED = [
    *(Scheme(*grid) for grid in product((2, 3, 4, 8), (None, 16, 24, 128), (False, True))),
    *(Scheme(4, size, True, book) for size in (None, 64) for book in ("nf4", "fp4")),
]


class Old(Minimal):
    name = "old"

    @classmethod
    def decline(cls, spec):
        assert not spec.scheme.features, "it was asked about a new scheme"


class New(Minimal):
    name = "new"
    features = frozenset({"float-offsets", "another"})


@given(st.sampled_from(RELEASED), st.frozensets(st.text()))
def test_released_schemes_pass_every_gate(scheme, known):
    assert Scheme.parse(str(scheme)).features == frozenset()
    assert scheme.unsupported(known) is None


def test_selection_passes_over_a_backend_that_lacks_the_feature():
    layer = qbackends.Linear(samples.random_weight(SPEC), backend=[Old, New])
    (row,) = qbackends.report(layer).layers
    assert row.backend == "new"
    assert row.reason.startswith("old declined")
    assert "float-offsets" in row.reason


@pytest.mark.parametrize("name", registry.discover().backends)
def test_no_built_in_backend_takes_an_unknown_feature(name):
    with pytest.raises(qbackends.BackendError, match="float-offsets; upgrade its plugin"):
        qbackends.Linear(samples.random_weight(SPEC), backend=name)


@pytest.mark.parametrize("backend", [Old, New])
def test_conformance_offers_a_scheme_only_to_those_that_know_it(backend, monkeypatch):
    monkeypatch.setattr(subject, "SCHEMES", (Scheme(8), NEW))
    tested = subject.Subject(backend, torch.device("cpu"))
    assert tested.accepts(SPEC) == (backend is New)
    assert any(spec.scheme is NEW for spec in tested.formats()) == (backend is New)
