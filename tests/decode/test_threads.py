"""Threads that call one model share its steps, and nothing else."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import helpers
import qbackends
from decoding import CACHE, fed, generate, new_cache, quantized, steps
from helpers import run_python, token_ids
from qbackends.decode import Run, engine
from qbackends_cpu import quota
from qbackends_cpu.decoder import CpuDecoder
from qbackends_cpu.extension import native


@pytest.fixture(scope="module")
def model():
    return quantized(scheme="int4", hidden_size=256, intermediate_size=1152)


def together(*calls):
    start = threading.Barrier(len(calls), timeout=60)
    with ThreadPoolExecutor(len(calls)) as pool:
        return [pool.submit(lambda call=call: (start.wait(), call())[1]) for call in calls]


def test_callers_share_steps_and_get_the_bits_that_they_get_alone(model):
    def logits(ids):
        output = generate(model, ids, 30, return_dict_in_generate=True, output_logits=True)
        return torch.stack(output.logits)

    calls = [lambda n=n: generate(model, token_ids(1, n), 40) for n in (3, 40, 300)]
    calls += [lambda n=n: logits(token_ids(2, n)) for n in (5, 150)]
    calls += [lambda: generate(model, token_ids(1), 20, num_beams=2)]
    with steps(model) as seen:
        found = together(*calls)
    assert max(map(len, seen)) > 4
    for future, call in zip(found, calls, strict=True):
        assert torch.equal(future.result(), call())


def test_callers_that_start_together_on_a_new_model():
    model = quantized()
    found = together(*[lambda: generate(model, token_ids())] * 4)
    assert all(torch.equal(future.result(), generate(model, token_ids())) for future in found)


def job(*rows):
    return engine.Job([Run(torch.empty(n, 0), None, 0, 0, None, 1) for n in rows], True)


@given(st.lists(st.lists(st.integers(1, 3000), min_size=1, max_size=3), min_size=1, max_size=6))
def test_a_step_has_every_decoder_and_little_of_any_prompt(sizes):
    jobs = [job(1), *(job(*rows) for rows in sizes)]
    step = engine.schedule(jobs)
    prompts = [(j, i) for j in jobs if not j.is_decoding for i in range(len(j.left))]
    taken = {(j, i): rows for j, i, rows in step}
    assert all(
        taken[j, i] == left for j in jobs for i, left in enumerate(j.left) if (j, i) not in prompts
    )
    assert sum(taken.get(key, 0) for key in prompts) <= engine.SHARED_CHUNK_ROWS + engine.FEW_ROWS
    assert all(taken[j, i] >= min(j.left[i], engine.FEW_ROWS) for j, i in prompts[:1])


@pytest.mark.parametrize("shape", [(1, 300), (40, 12)])
def test_prompts_go_in_small_steps_while_a_caller_is_busy_between_its_tokens(model, shape):
    def criterion(input_ids, scores):
        if input_ids.shape[1] == 9:
            together(lambda: generate(model, token_ids(*shape), 1))[0].result()
        return False

    with steps(model) as seen:
        generate(model, token_ids(1), 3, stopping_criteria=[criterion])
    rows = [sum(len(run.x) for run in runs) for runs in seen]
    assert engine.SHARED_CHUNK_ROWS <= max(rows) <= engine.SHARED_CHUNK_ROWS + engine.FEW_ROWS
    with steps(model) as seen:
        generate(model, token_ids(*shape), 1)
    assert sum(len(run.x) for run in seen[0]) >= engine.CHUNK_ROWS


def test_a_long_prompt_does_not_stall_a_caller_who_is_decoding(model):
    class Until:
        def __call__(self, input_ids, scores, **_):
            if input_ids.shape[1] > 8:  # past its first step of decoding
                started.set()
            return torch.tensor([done.is_set()])

    def prompt():
        started.wait()
        generate(model, token_ids(1, 1900), 1)
        done.set()

    started, done = threading.Event(), threading.Event()
    with steps(model) as seen:
        calls = (prompt, lambda: generate(model, token_ids(1), 10**5, stopping_criteria=[Until()]))
        assert [future.exception() for future in together(*calls)] == [None, None]
    # How often the two share a step is up to the system's scheduler, but not how long one is.
    rows = [sorted(len(run.x) for run in runs) for runs in seen]
    assert [1, engine.SHARED_CHUNK_ROWS] in rows
    assert max(map(max, rows)) == engine.SHARED_CHUNK_ROWS


def test_one_caller_s_error_harms_no_other(model, monkeypatch):
    wanted, real = generate(model, token_ids(1), 60), CpuDecoder.step

    def step(self, runs, logits):
        if any(run.cached == 120 for run in runs):
            raise ValueError("a bad row")
        return real(self, runs, logits)

    monkeypatch.setattr(CpuDecoder, "step", step)
    good = [lambda: generate(model, token_ids(1), 60)] * 3
    bad, *others = together(lambda: generate(model, token_ids(1, 100), 60), *good)
    with pytest.raises(qbackends.BackendError, match=r"a bad row.*QBACKENDS_FUSE=0"):
        bad.result()
    assert all(torch.equal(future.result(), wanted) for future in others)


@pytest.mark.parametrize("failing", [False, True])
def test_a_caller_whose_half_of_a_step_was_done_gets_no_error(failing):
    class Half:
        def step(self, runs, logits):
            if logits is failing or not runs:
                raise ValueError("a bad half")
            return [None] * len(runs), torch.zeros(40, 1), torch.zeros(40, 1)

    run = Run(torch.empty(20, 0), None, 0, 0, None, 20)
    jobs = {logits: engine.Job([run], logits) for logits in (False, True)}
    engine.Engine(Half())._step_for(list(jobs.values()))
    assert str(jobs[failing].answer.get_nowait()) == "a bad half"
    assert jobs[not failing].answer.empty()
    assert len(jobs[not failing].results[0]) == 1


def test_an_interrupted_call_leaves_its_cache_as_it_was(model, monkeypatch):
    ids, cache, real = token_ids(1, 600), new_cache(model), CpuDecoder.step
    fed(model, ids[:, :10], [10], cache)

    def step(self, runs, logits):
        if runs[0].cached > 10:
            raise KeyboardInterrupt
        return real(self, runs, logits)

    with monkeypatch.context() as patch:
        patch.setattr(CpuDecoder, "step", step)
        with pytest.raises(KeyboardInterrupt):
            generate(model, ids, **{CACHE: cache})
    assert cache.get_seq_length() == 10
    assert torch.equal(generate(model, ids, **{CACHE: cache}), generate(model, ids))


def test_ctrl_c_and_a_fork_harm_no_other_caller():
    script = """
        import os, signal, threading, torch
        from decoding import generate, quantized
        from helpers import token_ids
        from qbackends_cpu.extension import native

        model, ids = quantized(hidden_size=256, intermediate_size=1152), token_ids(1)
        wanted, results, stop = generate(model, ids, 30), [], threading.Event()

        def serve():
            while not stop.is_set() or not results:
                results.append(torch.equal(generate(model, ids, 30), wanted))

        others = [threading.Thread(target=serve) for _ in range(2)]
        for thread in others:
            thread.start()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for turn in range(40):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.005 + 0.0013 * turn, 0.5)
                while True:
                    generate(model, ids, 500)
            except KeyboardInterrupt:
                signal.setitimer(signal.ITIMER_REAL, 0)
        if os.fork() == 0:
            steppers, real = set(), native.decode
            native.decode = lambda *args: steppers.add(threading.current_thread()) or real(*args)
            is_right = torch.equal(generate(model, ids, 30), wanted)
            os._exit(not is_right or threading.current_thread() in steppers)  # it has no pool
        stop.set()
        for thread in others:
            thread.join()
        print(os.wait()[1], all(results), torch.equal(generate(model, ids, 30), wanted))
    """
    result = run_python("-c", script, path=Path(helpers.__file__).parent, OMP_NUM_THREADS="2")
    assert result.stdout.split() == ["0", "True", "True"], result.stderr


@pytest.mark.parametrize(
    ("groups", "files", "allowed"),
    [
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        (
            "5:memory:/x\n4:cpu,cpuacct:/docker/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1"}, float("inf")),
    ],
)
def test_the_quota_of_a_control_group_is_read(tmp_path, groups, files, allowed):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert quota.processors(tmp_path) == allowed


def test_a_step_takes_no_more_threads_than_the_quota(model, monkeypatch):
    asked, real = set(), native.decode
    monkeypatch.setattr(native, "decode", lambda *args: asked.add(args[-1]) or real(*args))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(quota, "processors", lambda: 3)
    generate(model, token_ids(1))
    assert asked == {3}
