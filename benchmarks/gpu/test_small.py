"""The rest of a user's path, on two blocks of the 7B shape."""

import copy
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import qbackends

from . import models
from .machine import BACKEND, DEVICE

pytestmark = [
    pytest.mark.filterwarnings("error::qbackends.QuantWarning"),
    pytest.mark.usefixtures("tidy"),
]


@pytest.mark.parametrize("precision", ["float16", "autocast"])
def test_lora(precision, record_property):
    peft = pytest.importorskip("peft")
    ids, autocast = models.prompt(), precision == "autocast"

    def loss(model):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
            return model(ids, labels=ids, use_cache=False).loss

    def adapted(base):
        torch.manual_seed(0)
        # Both factors are random, so that both have a gradient.
        config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(base, config).train()
        loss(model).backward()
        return model, [p for p in model.parameters() if p.requires_grad]

    base = qbackends.apply(models.llama(), "int4")
    _, expected = adapted(models.twin(base))
    model, trained = adapted(base)
    error = models.error(*(torch.cat([p.grad.flatten() for p in s]) for s in (trained, expected)))
    record_property("gradient error", error)
    assert error < (0.1 if autocast else 0.02)  # bfloat16 has three bits fewer
    before = loss(model).item()
    torch.optim.AdamW(trained, lr=1e-4).step()
    assert loss(model).item() < before
    assert models.backends(model) == {BACKEND}


def test_a_size(record_property):
    """The schemes come from a backward pass through a packed copy, on the card."""
    model = qbackends.apply(models.llama(), size="5 bits")
    assert models.backends(model) == {BACKEND}
    error = models.decoding_error(model, models.twin(model))
    record_property("error", error)
    assert error < 0.05


def test_tied_embedding(record_property):
    model = qbackends.apply(models.llama(tied=True), "int4")
    assert all(row.scheme for row in qbackends.report(model).layers)
    ids = models.prompt()
    rows = model.lm_head.dequantize()[ids].half()
    torch.testing.assert_close(model.get_input_embeddings()(ids), rows)
    error = models.decoding_error(model, models.twin(model))
    record_property("error", error)
    assert error < 0.02
    assert models.backends(model) == {BACKEND}


def test_threads_equal_their_serial_twins():
    model = qbackends.apply(models.llama(), "int4")
    prompts = [models.prompt(length, seed=length) for length in (1, 5, 16, 40, 128, 300)]
    serial = [models.decode(model, ids, 8) for ids in prompts]
    barrier = threading.Barrier(len(prompts))

    def request(ids):
        barrier.wait()
        return models.decode(model, ids, 8)

    with ThreadPoolExecutor(len(prompts)) as pool:
        torch.testing.assert_close(list(pool.map(request, prompts)), serial, rtol=0, atol=0)
    assert models.backends(model) == {BACKEND}


def test_a_bitsandbytes_nf4_folder_loads(tmp_path, record_property):
    pytest.importorskip("bitsandbytes")
    models.llama().save_pretrained(tmp_path / "float")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.float16,
    )
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "float", quantization_config=config, device_map=str(DEVICE)
    )
    stock.save_pretrained(tmp_path / "nf4")
    model = qbackends.load(tmp_path / "nf4", device=DEVICE.type)
    error = models.decoding_error(model, stock)
    record_property("error", error)
    assert error < 0.02
    assert models.backends(model) == {BACKEND}


def test_int8_has_the_cpus_bits():
    model = models.llama()
    host = qbackends.apply(copy.deepcopy(model).cpu(), backend="reference")
    qbackends.apply(model)
    names = [row.name for row in qbackends.report(model).layers if row.scheme]
    assert len(names) == 15
    for name in names:
        ours, theirs = (m.get_submodule(name).unpack().to("cpu").tensors() for m in (model, host))
        torch.testing.assert_close({name: ours}, {name: theirs}, rtol=0, atol=0)


def test_int8_saves_as_bitsandbytes(tmp_path):
    model = qbackends.apply(models.llama(), head=None)
    with pytest.warns(qbackends.QuantWarning, match="vLLM"):
        assert qbackends.save(model, tmp_path, "bitsandbytes") == "bitsandbytes"
    models.assert_same(qbackends.load(tmp_path, dtype="auto", device=DEVICE.type), model)


def test_doctor():
    command = [sys.executable, "-m", "qbackends", "doctor", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = {backend["name"]: backend for backend in json.loads(done.stdout)["backends"]}
    assert not {name: each["reasons"] for name, each in found.items() if each["status"] == "failed"}
    ran = {run["scheme"] for run in found[BACKEND]["runs"] if run["device"] == str(DEVICE)}
    assert ran >= {"int8", "int4", "nf4"}, found[BACKEND]["reasons"]
