"""GPTQ on the card. The seconds are for information: other processes may be sharing it."""

import time

import pytest
import torch

import qbackends
from helpers import statistics_of
from qbackends.methods import rtn
from qbackends_methods import gptq

from . import models
from .machine import BACKEND, DEVICE, wait

pytestmark = pytest.mark.usefixtures("tidy")


def test_gptq_solver_beats_rounding(record_property):
    width, scheme = models.WIDTH, qbackends.Scheme.parse("int4-g128")
    with DEVICE:
        weight = (0.02 * torch.randn(width, width)).half()
        # Correlated inputs, as a model's are. With independent ones there is little to gain.
        mixing = torch.randn(width, width) / torch.arange(1, width + 1).sqrt()[:, None]
        seen, unseen = torch.randn(2, 4 * width, width) @ mixing
    wait()
    began = time.perf_counter()
    solved = gptq.quantize(weight, scheme, statistics_of(seen))
    wait()
    record_property("seconds", time.perf_counter() - began)
    ours, rounded = (
        models.error(unseen @ each.dequantize().T, unseen @ weight.float().T)
        for each in (solved, rtn.quantize(weight, scheme))
    )
    record_property("error over rounding's", ours / rounded)
    assert solved.device == DEVICE
    assert ours < 0.8 * rounded


def test_calibrating_a_model_beats_rounding(record_property):
    pytest.importorskip("greenlet", reason="calibrating a whole model needs greenlet")
    ids = models.prompt(256, rows=8)
    expected = models.logits(models.llama(), ids)
    rounded = models.error(models.logits(qbackends.apply(models.llama(), "int4"), ids), expected)
    began = time.perf_counter()
    model = qbackends.apply(models.llama(), "int4", calibration=ids)
    record_property("seconds", time.perf_counter() - began)
    ours = models.error(models.logits(model, ids), expected)
    record_property("error over rounding's", ours / rounded)
    assert ours < rounded
    assert models.backends(model) == {BACKEND}
