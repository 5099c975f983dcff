"""``generate`` with a static cache, which on a card compiles the step and replays a CUDA graph."""

import pytest
import torch

import qbackends

from . import models
from .machine import BACKEND, REHEARSAL

pytestmark = [
    pytest.mark.filterwarnings("error::qbackends.QuantWarning"),
    pytest.mark.usefixtures("tidy"),
]
TOKENS = 16


@pytest.fixture(autouse=True)
def _forget_other_models():
    torch.compiler.reset()


@pytest.mark.parametrize("scheme", ["int4", "nf4"])
def test_cuda_graphs(scheme, record_property):
    model = qbackends.apply(models.llama(), scheme)
    for _ in range(2):  # the second call has a new cache, and the graph of the first
        with models.replays() as seen:
            error = models.decoding_error(model, model, TOKENS, graphs=True)
        assert error < 0.02
    record_property("error", error)
    record_property("replays a step", len(seen) / (TOKENS - 1))
    assert models.backends(model) == {BACKEND}
    if not REHEARSAL:
        # Many replays a step would mean that the graph is cut at each layer.
        assert TOKENS - 3 <= len(seen) < 4 * TOKENS


def test_static_cache_on_bitsandbytes_int8(record_property):
    """It reads its outliers on the host, so it cannot be captured, and must still be right."""
    pytest.importorskip("bitsandbytes")
    model = qbackends.apply(models.llama(), "int8", backend="bitsandbytes", head=None)
    error = models.decoding_error(model, model, TOKENS, graphs=True)
    record_property("error", error)
    assert error < 0.1  # it rounds activations to 8 bits, by outliers that depend on the batch
    assert models.backends(model) == {"bitsandbytes"}
