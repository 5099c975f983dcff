"""A user's path at the whole 7B shape: quantize, generate, save, and open in each way."""

import shutil
import warnings

import pytest
import transformers

import qbackends

from . import models
from .machine import BACKEND, DEVICE, release

pytestmark = [
    pytest.mark.filterwarnings("error::qbackends.QuantWarning"),
    pytest.mark.usefixtures("tidy"),
]
CLOSE = 0.05
"""32 blocks of float16 rounding stay under this. Rounding to int4 moves the logits far more."""


@pytest.fixture(scope="module")
def applied():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return qbackends.apply(models.llama(models.DEPTH), "int4"), caught


@pytest.fixture
def model(applied):
    return applied[0]


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # gigabytes


def test_apply(applied):
    model, caught = applied
    assert not [str(each.message) for each in caught if each.category is qbackends.QuantWarning]
    served = [row.backend for row in qbackends.report(model).layers if row.scheme]
    assert served == [BACKEND] * (7 * models.DEPTH + 1)


def test_logits(model, record_property):
    twin = models.twin(model)
    prompts = [models.prompt(length) for length in (1, 16, 128, 512)]
    errors = [models.error(models.logits(model, x), models.logits(twin, x)) for x in prompts]
    record_property("error", max(errors))
    assert all(error < CLOSE for error in errors), errors


def test_generate(model, record_property):
    error = models.decoding_error(model, models.twin(model))
    record_property("error", error)
    assert error < CLOSE
    assert models.backends(model) == {BACKEND}


def test_save_and_load(model, folder):
    qbackends.save(model, folder)
    models.assert_same(qbackends.load(folder, dtype="auto", device=DEVICE.type), model)


def test_from_pretrained(model, folder):
    qbackends.save(model, folder, "qbackends")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="auto")
    models.assert_same(loaded, model)


def test_from_pretrained_quantizes_a_float_folder(model, folder):
    models.llama(models.DEPTH).save_pretrained(folder, max_shard_size="2GB")
    release()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        folder, device_map="auto", quantization_config=qbackends.QuantConfig("int4")
    )
    models.assert_same(loaded, model)
