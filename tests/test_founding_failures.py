"""The five failures that docs/design.md describes, each with what must hold here."""

import asyncio
import copy
import gc
import itertools
import shutil
import subprocess
from functools import partial

import pytest
import torch
from torch.profiler import profile

import qbackends
from checks import run_check
from helpers import Minimal, dequantized_twin, distance, layers, logits, tiny, token_ids
from qbackends import registry, samples, tolerance
from qbackends.cli import diagnosis
from qbackends.selection import Selector
from qbackends_conformance.interleave import Interleaver

CPU = torch.device("cpu")
INT8_BACKENDS = ["bitsandbytes", "cpu", "reference"]


def random_weight(scheme, inputs, outputs):
    scheme = qbackends.Scheme.parse(scheme)
    return samples.random_weight(qbackends.LayerSpec(scheme, inputs, outputs, CPU, torch.float32))


def assert_right(layer, x):
    assert tolerance.mismatch(layer(x), *tolerance.expected(x, layer.unpack())) is None


@pytest.mark.parametrize("backend", INT8_BACKENDS)
@pytest.mark.parametrize("columns", [29, 13])
@pytest.mark.parametrize("cold", [True, False], ids=["cold", "warm"])
def test_basaran_181_calls_keep_their_own_outlier_columns(backend, columns, cold):
    weight, selector = random_weight("int8", 128, 16), Selector(backend)
    new = partial(qbackends.Linear, weight, backend=selector, dtype=torch.float16)
    a, b = torch.randn(238, 128).half(), torch.randn(238 if columns == 13 else 5, 128).half()
    a[0, :13], b[0, -columns:] = 20, -30
    warm, runner = new(), Interleaver(registry.find(backend))
    serial = warm(a), warm(b)

    points = runner.points(partial(new(), a))
    assert len(points) > 20
    for point in points:
        layer = new() if cold else warm
        results = runner.run(partial(layer, a), partial(layer, b), point.__eq__)
        assert all(map(torch.equal, results, serial)), f"paused at {point}"


@pytest.mark.parametrize("backend", INT8_BACKENDS)
def test_xinference_1850_a_cold_glm_serves_concurrent_requests(backend):
    original = tiny("glm", head_dim=16)
    for block in original.model.layers:  # real models have outlier columns, which raced
        block.input_layernorm.weight.data[::5] = 6
    warm, cold = (qbackends.apply(copy.deepcopy(original), backend=backend) for _ in range(2))
    prompts = [token_ids(1, length) for length in (3, 5, 5, 9, 14, 20)]

    def request(model, ids):
        output = model.generate(
            ids, do_sample=False, max_new_tokens=5, return_dict_in_generate=True, output_logits=True
        )
        return torch.stack(output.logits)

    async def serve():
        return await asyncio.gather(*(asyncio.to_thread(request, cold, ids) for ids in prompts))

    for ids, found in zip(prompts, asyncio.run(serve()), strict=True):
        assert torch.equal(found, request(warm, ids))
    assert {layer.backend for layer in layers(cold).values()} == {backend}


@pytest.mark.skipif(not shutil.which("cc"), reason="it needs a C compiler")
def test_moss_107_a_launcher_that_cannot_link_is_found_during_apply(tmp_path):
    launches = []

    class LinksAtFirstLaunch(Minimal):
        name = "launcher"

        def matmul(self, x):
            launches.append(len(x))
            command = ["cc", "-shared", "-xc", "-", "-lcuda-absent", "-o", tmp_path / "launcher.so"]
            done = subprocess.run(command, input="int x;", text=True, capture_output=True)
            if done.returncode:
                raise RuntimeError(done.stderr)
            return super().matmul(x)

    original = tiny("codegen", rotary_dim=8)
    backends = [LinksAtFirstLaunch, "reference"]
    model = qbackends.apply(copy.deepcopy(original), "int4", backend=backends)
    assert "cuda-absent" in str(qbackends.report(model))
    launches.clear()
    assert distance(logits(model), logits(dequantized_twin(original, model))) < 1e-5
    assert not launches


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a driver")
def test_moss_107_doctor_names_the_cause_and_the_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(tmp_path))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    verdict = diagnosis.examine("triton", timeout=300)
    assert verdict["status"] == "unavailable"
    assert "libcuda.so.1 was not found; install the NVIDIA driver" in verdict["reasons"][0]


def failing(condition):
    """A backend that accepts every layer, and raises where ``condition(x)`` holds."""

    class Failing(Minimal):
        name = "failing"

        def matmul(self, x):
            if condition(x):
                raise RuntimeError("cuBLAS API failed with status 15")
            return super().matmul(x)

    return Failing


def test_llama_int8_2_the_trial_runs_at_the_real_shape():
    selector = Selector([failing(lambda x: x.shape[1] == 5120), "reference"])
    small, real = (
        qbackends.Linear(random_weight("int8", size, size), backend=selector) for size in (64, 5120)
    )
    assert (small.backend, real.backend) == ("failing", "reference")
    assert "status 15" in str(qbackends.report(real))
    x = torch.randn(72, 5120)
    assert distance(real(x), x @ real.dequantize().T) < 1e-5


def test_llama_int8_2_a_failure_that_the_trial_missed_falls_back():
    backends = [failing(lambda x: len(x) == 72), "reference"]
    layer = qbackends.Linear(random_weight("int8", 5120, 64), backend=backends)
    assert layer.backend == "failing"
    with pytest.warns(qbackends.QuantWarning, match="status 15"):
        assert_right(layer, torch.randn(72, 5120))
    assert layer.backend == "reference"


def peak_bytes(call):
    """The result of ``call``, and the most that torch's allocator held for it at once."""
    gc.collect()  # older garbage that was freed meanwhile would count against the peak
    with profile(profile_memory=True) as profiler:
        result = call()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return result, max(itertools.accumulate(event.nbytes() for event in events))


def test_llama_int8_2_loading_holds_little_more_than_the_quantized_model(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 48}
    model, float_peak = peak_bytes(partial(tiny, **sizes))
    model.half().save_pretrained(tmp_path / "float")
    load = partial(qbackends.load, dtype=torch.float32)
    model, peak = peak_bytes(partial(load, tmp_path / "float", scheme="int8"))
    size = qbackends.report(model).nbytes
    assert size <= peak < 1.3 * size < float_peak / 2.5

    qbackends.save(model, tmp_path / "quantized")
    assert size <= peak_bytes(partial(load, tmp_path / "quantized"))[1] < 1.3 * size


def test_moss_325_a_soak_is_right_with_flat_memory():
    class Int4(registry.find("cpu")):
        @classmethod
        def decline(cls, spec):
            return super().decline(spec) if str(spec.scheme) == "int4-g128" else "use int4-g128"

    result = run_check(Int4, "concurrency/soak")
    assert (result.status, result.message) == ("passed", "")
    assert result.cases > 5000


def test_moss_325_no_length_compiles_a_new_kernel_for_a_v100():
    from qbackends_triton import tiles
    from qbackends_triton.layout import Layout

    layer = (tiles.CARDS["sm_70"], Layout(4, 128), torch.float16)
    built = tiles.variants(*layer, 18432)
    assert len(built) <= 6
    # Longer inputs take one dequantizing kernel, which never sees the length.
    for length in range(1, tiles.fused_rows(*layer) + 1):
        assert tiles.launch(*layer, length, 18432, 6144).variant in built


@pytest.mark.parametrize("spare", [["reference"], []], ids=["survived", "named"])
def test_moss_325_a_failure_on_call_n_is_survived_or_named(spare):
    calls = itertools.count()
    backends = [failing(lambda x: next(calls) >= 300), *spare]
    layer = qbackends.Linear(random_weight("int4", 128, 16), backend=backends, name="h.0.mlp")

    def serve():
        for length in range(1, 400):
            assert_right(layer, torch.randn(length, 128))

    if spare:
        with pytest.warns(qbackends.QuantWarning, match="h.0.mlp.*status 15") as caught:
            serve()
        assert (len(caught), layer.backend) == (1, "reference")
    else:
        with pytest.raises(qbackends.BackendError, match=r"(?s)h\.0\.mlp.*status 15"):
            serve()
