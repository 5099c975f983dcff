"""Ctrl-C, other threads, forks and spawned workers."""

import copy
import itertools
import os
import sys
import threading

import pytest
import torch
import transformers

import qbackends
from helpers import (
    at_line,
    install_plugin,
    interrupted,
    logits,
    needs_transformers_5,
    run_python,
    tiny,
)

REFERENCE = {"backend": "reference"}
CHANGING = tuple(f"qbackends/model/{name}" for name in ("apply", "swap", "mark", "quantize"))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_second_apply_finishes_from_every_line(family):
    original = tiny(family, tie_word_embeddings=True, num_hidden_layers=1, num_local_experts=2)
    selector = qbackends.selection.Selector("reference")  # its trials then run only once

    def apply(model):
        return qbackends.apply(model, "int4", skip="o_proj", backend=selector)

    whole = apply(copy.deepcopy(original))
    files = (*CHANGING, "qbackends/nn/embedding", "qbackends/nn/ties")
    for line in itertools.count():
        model = copy.deepcopy(original)
        if not interrupted(line, lambda model=model: apply(model), files):
            break
        assert logits(model).isfinite().all()
        apply(model)
        assert model.lm_head.weight is model.model.embed_tokens.weight, line
        assert qbackends.report(model) == qbackends.report(whole), line
        assert torch.equal(logits(model), logits(whole)), line
        assert model.config.quantization_config == whole.config.quantization_config
    assert line > 100


@pytest.mark.filterwarnings("ignore::qbackends.QuantWarning")
def test_a_second_calibration_finishes_from_every_line():
    original, data = tiny(num_hidden_layers=1), torch.arange(3, 35).view(2, 16)
    selector = qbackends.selection.Selector("reference")

    def apply(model):
        only = lambda name, module: "int8" if name.endswith("v_proj") else None  # noqa: E731
        return qbackends.apply(model, only, head=None, calibration=data, backend=selector)

    whole = apply(copy.deepcopy(original))
    files = tuple(f"qbackends/calibration/{name}" for name in ("passes", "temporary", "run"))
    for line in itertools.count():
        model = copy.deepcopy(original).train()
        if not interrupted(line, lambda model=model: apply(model), files):
            break
        assert all(module.training for module in model.modules()), line
        assert torch.is_grad_enabled(), line
        assert torch.equal(logits(apply(model).eval()), logits(whole)), line
    assert line > 50


def global_state():
    functions = {name: getattr(torch.nn.init, name) for name in ("normal_", "zeros_", "uniform_")}
    return torch.get_rng_state().tolist(), torch.get_default_dtype(), functions


@pytest.mark.parametrize("family", ["llama", "xglm", "reformer"])
def test_saving_and_loading_never_touch_what_other_threads_use(family, tmp_path):
    needs_transformers_5()
    settings = {"is_decoder": True, "axial_pos_embds_dim": (32, 32)} if family == "reformer" else {}
    config = tiny(family, num_hidden_layers=1, **settings).config
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    qbackends.apply(model, "int4-sym", head=None, **REFERENCE)
    draws, default, seen = [], torch.get_default_dtype(), global_state()[2]

    def as_another_thread(frame, event, argument):
        if event == "call" and frame.f_code.co_name in ("__init__", "_init_weights"):
            thread = threading.Thread(target=lambda: draws.append(torch.rand(2)))
            thread.start(), thread.join()
            assert global_state()[1:] == (default, seen)

    torch.manual_seed(1)

    sys.setprofile(as_another_thread)
    try:
        qbackends.save(model, tmp_path)
        loaded = qbackends.load(tmp_path, dtype="auto", **REFERENCE)
    finally:
        sys.setprofile(None)
    draws.append(torch.rand(2))
    torch.manual_seed(1)
    assert len(draws) > 100
    assert all(torch.equal(draw, torch.rand(2)) for draw in draws)
    dtypes = [{name: t.dtype for name, t in m.state_dict().items()} for m in (model, loaded)]
    assert dtypes[0] == dtypes[1]


_FORKS = """
import os, signal, sys, threading, warnings
import torch, qbackends
from helpers import at_line
warnings.simplefilter("ignore")
torch.set_num_threads(1)
load = lambda: qbackends.load(sys.argv[1], scheme="int4")
load()

def fork():
    if not (child := os.fork()):
        signal.alarm(20)
        load()
        os._exit(0)
    statuses.append(os.waitpid(child, 0)[1])

def from_another_thread():
    thread = threading.Thread(target=fork)
    thread.start(), thread.join()

statuses = []
files = ("qbackends/integrations/isolation", "qbackends/registry", "qbackends/progress")
line = 0
while at_line(line, from_another_thread, load, files):
    line += 3
assert len(statuses) > 5 and not any(statuses), statuses
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_during_a_load_loads(tmp_path):
    needs_transformers_5()
    tiny(num_hidden_layers=1).save_pretrained(tmp_path)
    support = os.path.dirname(at_line.__code__.co_filename)
    result = run_python("-c", _FORKS, tmp_path, path=support)
    assert result.returncode == 0, result.stderr[-2000:]


_HANDLE = """
import qbackends

class Handle(qbackends.QuantLinear):
    name, priority = "handle", -1

    def __init__(self, weight, spec):
        super().__init__(weight, spec)
        self.handle = object()

    def matmul(self, x):
        return x @ self.unpack().dequantize().T

class Uninstalled(Handle):
    name = "uninstalled"

class Sublayer(qbackends.Linear):
    pass

@qbackends.hookimpl
def qbackends_quant_linears():
    return [Handle]
"""
_SPAWNS = """
import torch, qbackends
from plugin_handle import Sublayer, Uninstalled

def answer(layers, weight, x, pipe):
    pipe.send([[(layer.backend, layer(x).tolist()) for layer in layers], weight.tolist()])

if __name__ == "__main__":
    dense, x = torch.nn.Linear(64, 8), torch.randn(2, 64)
    layers = [qbackends.Linear.from_float(dense, backend=b) for b in ("handle", Uninstalled)]
    layers.append(Sublayer.from_float(dense, backend="cpu"))
    context = torch.multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    worker = context.Process(target=answer, args=(layers, layers[0].weight, x, writer))
    worker.start()
    writer.close()
    results, weight = reader.recv()
    assert results == [(layer.backend, layer(x).tolist()) for layer in layers], results
    assert weight == layers[0].dequantize().tolist()
"""


def test_a_kernel_that_holds_a_handle_goes_to_a_spawned_worker(tmp_path):
    install_plugin(tmp_path, "handle", _HANDLE)
    (tmp_path / "main.py").write_text(_SPAWNS)
    result = run_python("-W", "error::UserWarning", tmp_path / "main.py", path=tmp_path)
    assert result.returncode == 0, result.stderr[-2000:]
