"""SmolLM2-1.7B from llama.cpp's own files, against llama.cpp; and the FP8 and FP4 schemes."""

import subprocess
import sys

import pytest

import qbackends

from . import llamacpp, models

KINDS = ("Q4_K_M", "Q8_0")
LOAD = """
import sys, time
from transformers import LlamaForCausalLM
from qbackends import load
start = time.perf_counter()
load(sys.argv[1])
print(time.perf_counter() - start)
"""
pytestmark = pytest.mark.filterwarnings("ignore::qbackends.QuantWarning")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    if not llamacpp.INSTALLED:
        pytest.skip(llamacpp.EXCUSE)
    model = models.smollm("1.7B")
    return llamacpp.quantized_files(model, tmp_path_factory.mktemp("gguf"), KINDS)


@pytest.mark.parametrize("kind", KINDS)
def test_same_file(race, files, tmp_path, kind):
    model = qbackends.load(files[kind])
    rival = llamacpp.Llama(files[kind], model.config.vocab_size)
    contenders = {"qbackends": models.Transformers(model), "llama.cpp": rival}
    for phase, floor in zip(
        models.chat(race, kind, contenders, 1, 128, 24, 5), (1.5, 1.1), strict=True
    ):
        race.against(phase, "qbackends", "llama.cpp", floor)
    rotary = sum(tensor.nbytes for tensor in model.model.rotary_emb.buffers())  # which is no weight
    sizes = {
        "qbackends": qbackends.report(model).nbytes - rotary,
        "llama.cpp": rival.weight_bytes(),
    }
    race.show(f"{kind}, weights, MB", {name: size / 1e6 for name, size in sizes.items()})
    excess = sizes["qbackends"] / sizes["llama.cpp"]
    race.target(f"{kind}, weights over llama.cpp's", excess, most=1)

    qbackends.save(model, tmp_path, "qbackends")
    commands = [[sys.executable, "-c", LOAD, path] for path in (files[kind], tmp_path)]
    pairs = [[float(subprocess.check_output(each)) for each in commands] for _ in range(3)]
    ratios = sorted(ours / folder for ours, folder in pairs)
    race.target(f"{kind}, time to open over that of the same in our own folder", ratios[1], most=2)


def test_small_floats(race):
    rivals = {"nf4": "int4", "mxfp4": "int4", "nvfp4": "int4", "fp8": "int8"}
    contenders = {
        scheme: models.Transformers(qbackends.load(models.SIZES["1.7B"], scheme=scheme))
        for scheme in ("int4", "int8", *rivals)
    }
    for phase in models.chat(race, "1.7B", contenders, 1, 32, 24, 5):
        for scheme, rival in rivals.items() if phase.endswith("decoding") else ():
            race.against(phase, scheme, rival, 0.8)
