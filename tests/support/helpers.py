"""Small models and backends that several test files use."""

import copy
import os
import subprocess
import sys
import textwrap
from unittest import mock

import pytest
import torch
import transformers

import qbackends
from qbackends.decode.attach import attach
from qbackends.methods import Statistics

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BACKENDS = ["reference", "cpu"]


def needs_transformers_5():
    """Skip the rest of a test on a transformers that opens no checkpoint and stacks no experts."""
    pytest.importorskip("transformers", minversion="5.1")


def tiny(family="llama", **changes):
    """A seeded two-block causal model with random weights."""
    settings = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 96,
        "initializer_range": 0.08,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": None,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def token_ids(batch=2, length=7):
    return torch.randint(3, 96, (batch, length), generator=torch.Generator().manual_seed(1))


def logits(model, ids=None):
    with torch.no_grad():
        return model(token_ids() if ids is None else ids).logits


def distance(result, expected):
    """The relative error in the Frobenius norm."""
    result, expected = result.detach().double(), expected.detach().double()
    return float((result - expected).norm() / expected.norm())


def layers(model):
    return {n: m for n, m in model.named_modules() if isinstance(m, qbackends.Linear)}


def own_code(model):
    """A copy with no decoder."""
    twin = copy.deepcopy(model)
    with mock.patch.dict(os.environ, QBACKENDS_FUSE="0"):
        attach(twin)
    return twin


def native_calls(run):
    """Every C function that ``run`` calls."""
    calls = []
    sys.setprofile(lambda _, event, function: event == "c_call" and calls.append(function))
    try:
        run()
    finally:
        sys.setprofile(None)
    return calls


def run_python(*arguments, path=None, **environment):
    """Run Python in a new process, with a folder added to its import path."""
    if path is not None:
        inherited = filter(None, [os.environ.get("PYTHONPATH")])
        environment["PYTHONPATH"] = os.pathsep.join([str(path), *inherited])
    command = [sys.executable, *(textwrap.dedent(str(argument)) for argument in arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def run_ranks(*arguments, count=2, **options):
    """Run a script in several processes on loopback, as torchrun does."""
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node"
    return run_python(*launch.split(), count, *arguments, **options)


def install_plugin(folder, name, source):
    """Make ``folder`` hold an installed distribution whose entry point is ``source``."""
    (folder / f"plugin_{name}.py").write_text(textwrap.dedent(source))
    info = folder / f"plugin_{name}-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: plugin-{name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[qbackends]\n{name} = plugin_{name}\n")


class Minimal(qbackends.QuantLinear):
    """The smallest plugin."""

    name = "minimal"

    def matmul(self, x):
        return (x.float() @ self.unpack().dequantize().T).to(x.dtype)


def breakable(base=Minimal):
    """A backend that raises its ``error`` attribute once that is set."""

    class Breakable(base):
        name = "breakable"
        error = None

        def matmul(self, x):
            if self.error is not None:
                raise self.error
            return super().matmul(x)

    return Breakable


def dequantized_twin(original, quantized):
    """A copy of the float model ``original`` that holds the values of ``quantized``'s weights."""
    twin = copy.deepcopy(original)
    for name, layer in layers(quantized).items():
        values = layer.dequantize()
        try:
            module = twin.get_submodule(name)
            module.weight.data.copy_(values.T if type(module).__name__ == "Conv1D" else values)
        except AttributeError:
            path, index, projection = name.rsplit(".", 2)
            experts = twin.get_submodule(path)
            stack = getattr(experts, projection).data
            stack[int(index)] = values.T if getattr(experts, "is_transposed", True) else values
    return twin


def at_line(number, action, run, files=("qbackends",)):
    """Call ``run``, and call ``action`` just before the given line of ours that it executes.

    Gives whether it got that far. Only the first run of each line counts, so that loops stay short.
    """
    seen, home = set(), os.path.dirname(os.path.dirname(qbackends.__file__))
    wanted = tuple(os.path.join(home, file) for file in files)

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(wanted):
            return None
        if event == "line" and len(seen) <= number:
            seen.add((frame.f_code, frame.f_lineno))
            if len(seen) > number:
                action()
        return trace

    sys.settrace(trace)
    try:
        run()
    finally:
        sys.settrace(None)
    return len(seen) > number


def interrupted(number, run, files=("qbackends",)):
    """Press Ctrl-C at the given line of ``run``. False if ``run`` ended before that line."""

    def press():
        raise KeyboardInterrupt

    try:
        return at_line(number, press, run, files)
    except KeyboardInterrupt:
        return True


def statistics_of(x, device=None, cross=None):
    """What a method is told of the inputs ``x``. ``cross`` is EᵀX for each half of them."""
    gram = (x.T @ x).to(device or x.device)
    return Statistics(gram.diagonal(), gram, len(x), cross, _is_shareable=False)
