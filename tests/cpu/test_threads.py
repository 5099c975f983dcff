"""Threads change how soon an answer comes, and nothing else."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import qbackends
from helpers import run_python
from qbackends_cpu.extension import native


def layer(scheme="int4", inputs=512, outputs=1000, backend="cpu"):
    dense = torch.nn.Linear(inputs, outputs, bias=False)
    return qbackends.Linear.from_float(dense, scheme, backend=backend)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("scheme", ["int4", "int8", "nf4"])
def test_any_number_of_threads_gives_the_same_bits(scheme, set_threads):
    linear, inputs = layer(scheme), [torch.randn(rows, 512) for rows in (1, 2, 5, 150)]
    set_threads(1)
    expected = [linear(x) for x in inputs]
    for threads in (2, 3, 7):
        set_threads(threads)
        assert all(torch.equal(linear(x), y) for x, y in zip(inputs, expected, strict=True))


@pytest.mark.parametrize("backend", ["cpu", "cpu:turns=0"])
def test_concurrent_calls_equal_serial_ones(set_threads, backend):
    set_threads(2)
    linear = layer(backend=backend)
    inputs = [torch.randn(rows, 512) for rows in (1, 2, 3, 13, 29, 40)] * 20
    expected = [linear(x) for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        assert all(map(torch.equal, pool.map(linear, inputs), expected))


def test_python_runs_while_c_multiplies():
    """With no timed switches, this thread runs again only if the C call lets go of the GIL."""
    kernel, x = layer().kernel, torch.randn(256, 512)
    inside, seen = [False], threading.Event()

    def watch(frame, event, function):
        inside[0] = event == "c_call" and function is native.matmul

    def multiply():
        sys.setprofile(watch)
        for _ in range(2000):
            if not seen.is_set():
                kernel.matmul(x)

    interval, thread = sys.getswitchinterval(), threading.Thread(target=multiply)
    sys.setswitchinterval(1000)
    try:
        thread.start()
        while thread.is_alive() and not seen.wait(1e-4):
            if inside[0]:
                seen.set()
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert seen.is_set()


@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="counts threads through /proc")
def test_torch_s_thread_count_is_obeyed_and_a_forked_child_still_answers():
    script = """
        import os, signal, torch, qbackends

        def threads():
            return len(os.listdir("/proc/self/task"))

        torch.set_num_threads(1)
        layer = qbackends.Linear.from_float(torch.nn.Linear(512, 1000, False), backend="cpu")
        x = torch.randn(4, 512)
        before, expected = threads(), layer(x).tolist()
        print(threads() - before)
        torch.set_num_threads(3)
        before = threads()
        layer(x)
        print(threads() - before)
        if os.fork() == 0:  # the pool's threads do not exist here
            signal.alarm(20)
            os._exit(layer(x).tolist() != expected)
        print(os.wait()[1])
    """
    result = run_python("-c", script, OMP_WAIT_POLICY="passive", PYTHONWARNINGS="ignore")
    assert result.stdout.split() == ["0", "2", "0"], result.stderr
