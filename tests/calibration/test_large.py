"""Reading block by block, resuming, and several processes."""

import subprocess
import sys
import textwrap
import weakref

import pytest
import torch

import qbackends
from qbackends import CheckpointError, UsageError
from qbackends.calibration import temporary
from qbackends.calibration.run import calibrate
from qbackends.checkpoints.load import _Stored
from qbackends.model.plan import make_plan
from qbackends_methods import gptq


def solve(model, data, scheme="int4-g32", method=None, **options):
    """Each layer's dequantized result, with the model left float."""
    weights = calibrate(
        model, make_plan(model, scheme).targets, method or gptq.Gptq(), data, **options
    )
    return {name: weight.dequantize() for name, weight in weights.items()}


def equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


@pytest.mark.parametrize("family", ["tied", "gpt2", "mixtral", "t5"])
def test_load_gives_what_apply_gives(tiny, tokens, same_weights, tmp_path, family):
    tiny(family, num_hidden_layers=2).save_pretrained(tmp_path)
    options = {"scheme": "int4-g32", "calibration": tokens(8), "backend": "reference"}
    applied = qbackends.apply(qbackends.load(tmp_path), **options)
    assert same_weights(qbackends.load(tmp_path, **options), applied)


def test_load_holds_one_float_block_at_a_time(folder, tokens, monkeypatch):
    alive, most, read = [], [], _Stored.matrix

    def tracked(target):
        matrix = read(target)
        alive.append(weakref.ref(matrix.untyped_storage()))
        most.append(sum(storage() is not None for storage in alive))
        return matrix

    monkeypatch.setattr(_Stored, "matrix", tracked)
    qbackends.load(folder, scheme="int4", calibration=tokens(4), backend="reference")
    assert len(alive) == 3 * 7 + 1
    assert max(most) == 7


def test_load_calibrates_on_its_own_text(tiny, tmp_path):
    model, fresh = tiny(max_position_embeddings=16), torch.randint(264, (8, 16))
    model.save_pretrained(tmp_path)
    loaded = (qbackends.load(tmp_path, scheme="int3", calibration=c) for c in ("self", None))
    loss, plain = ((m(fresh).logits - model(fresh).logits).square().mean() for m in loaded)
    assert loss < 0.8 * plain


def test_its_own_texts_are_shortened_to_fit_the_model(tiny):
    model = tiny(max_position_embeddings=16, num_hidden_layers=1)
    assert equal(*(solve(model, "self", samples=8, length=length) for length in (16, 99)))


@pytest.fixture
def solved(monkeypatch):
    """The layers that were solved. Setting ``limit`` interrupts the run after that many."""

    class Calls(list):
        limit = None

    calls, quantize = Calls(), gptq.quantize

    def counted(*args):
        if len(calls) == calls.limit:
            raise KeyboardInterrupt
        calls.append(args[0].shape)
        return quantize(*args)

    monkeypatch.setattr(gptq, "quantize", counted)
    return calls


@pytest.mark.parametrize("finished", [1, 9, 11])
def test_an_interrupted_run_goes_on_to_the_same_result(tiny, tokens, tmp_path, solved, finished):
    model = tiny(num_hidden_layers=2)
    solved.limit = finished
    with pytest.raises(KeyboardInterrupt):
        solve(model, tokens(4), resume=tmp_path)
    solved.limit = None
    resumed = solve(model, tokens(4), resume=tmp_path)
    assert len(solved) == len(resumed)
    assert equal(resumed, solve(model, tokens(4)))


@pytest.mark.parametrize("change", ["data", "scheme", "weight", "cut", "flipped"])
def test_stale_or_damaged_work_is_not_reused(tiny, tokens, tmp_path, change):
    model = tiny(num_hidden_layers=1)
    solve(model, tokens(4), resume=tmp_path)
    data, scheme = tokens(4, seed=int(change == "data")), "int4-g32"
    file = min(tmp_path.iterdir())
    if change == "scheme":
        scheme = "int3-g32"
    elif change == "weight":
        model.model.layers[0].self_attn.v_proj.weight.data *= 2
    elif change == "cut":
        file.write_bytes(file.read_bytes()[:-40])
    elif change == "flipped":
        file.write_bytes(file.read_bytes()[:-40] + bytes(40))
    assert equal(solve(model, data, scheme, resume=tmp_path), solve(model, data, scheme))


def test_another_method_does_not_resume_from_the_journal(tiny, tokens, tmp_path, solved):
    class Halved(gptq.Gptq):
        name = "halved"

        def quantize(self, weight, scheme, statistics=None):
            return super().quantize(weight / 2, scheme, statistics)

    model = tiny(num_hidden_layers=1)
    first = solve(model, tokens(4), resume=tmp_path)
    halved = solve(model, tokens(4), method=Halved(), resume=tmp_path)
    assert len(solved) == 2 * len(first)
    assert not any(torch.equal(first[name], halved[name]) for name in first)
    assert equal(solve(model, tokens(4), method=Halved(), resume=tmp_path), halved)
    assert len(solved) == 2 * len(first)


def test_bad_options_are_refused_at_the_start(tiny, tokens, tmp_path, solved):
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="cannot be kept"):
        solve(tiny(), tokens(4), resume=tmp_path / "file")
    with pytest.raises(UsageError, match="abacus"):
        solve(tiny(), tokens(4), device="abacus")
    assert not solved


def test_tensors_lent_to_a_device_come_back(tiny):
    model = tiny("tied")
    before = dict(model.named_parameters())
    with temporary.moved(model.modules(), torch.device("meta")):
        assert model.lm_head.weight.is_meta
        assert model.lm_head.weight is model.model.embed_tokens.weight
    assert all(tensor is before[name] for name, tensor in model.named_parameters())


WORKER = """
    import sys, torch, qbackends
    from torch import distributed, nn
    from qbackends.calibration import statistics

    rank, folder = int(sys.argv[1]), sys.argv[2]
    torch.manual_seed(0)
    x = torch.randn(6, 50, 32) @ torch.randn(32, 32)
    sums, collect = {}, statistics.collect
    statistics.collect = lambda *a: sums.setdefault(a[0].name, collect(*a))

    def run(data):
        torch.manual_seed(1)
        model, rows = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)), []
        handle = model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
        sums.clear()
        try:
            qbackends.apply(model, "int4", calibration=data, backend="reference")
        except qbackends.CalibrationError as error:
            return str(error)
        handle.remove()
        return {"rows": sum(rows), "hessian": sums["0"].gram, "output": model(x)}

    results = {"alone": run(list(x))}
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    results["same"] = run(list(x))
    results["own"] = run(list(x[:2] if rank else x[2:]))
    results["idle"] = run([x.flatten(0, 1)])
    results["inf"] = run([x[0], x[1] * torch.inf])
    results["empty"] = run([] if rank else [x[0]])
    torch.save(results, f"{folder}/{rank}.pt")
    distributed.destroy_process_group()
"""


def test_two_processes_split_the_data_and_sum_their_statistics(tmp_path):
    command = [sys.executable, "-c", textwrap.dedent(WORKER)]
    workers = [subprocess.Popen([*command, str(rank), tmp_path]) for rank in (0, 1)]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    alone = first["alone"]
    assert first["same"]["rows"] == second["same"]["rows"] == alone["rows"] / 2
    assert second["idle"]["rows"] == 0
    for case in ("same", "own", "idle"):
        assert torch.equal(first[case]["output"], second[case]["output"])
        assert (first[case]["hessian"] - alone["hessian"]).norm() < 1e-5 * alone["hessian"].norm()
    for results in (first, second):
        assert "NaN or inf" in results["inf"]
        assert "empty" in results["empty"]


@pytest.fixture
def command(tiny, tokenizer, tmp_path):
    """``qbackends quantize`` for a mixture of experts, less the folder to write."""
    tiny("mixtral").save_pretrained(tmp_path / "float")
    tokenizer.save_pretrained(tmp_path / "float")
    (tmp_path / "data.txt").write_text(" ".join(str(n**3) for n in range(2000)))
    options = ["--scheme", "int4-g32", "--calibration", tmp_path / "data.txt", "--length", "128"]
    return ["-m", "qbackends", "quantize", tmp_path / "float", *options]


@pytest.mark.slow
def test_the_command_resumes_after_being_killed(command, tmp_path, same_weights):
    partial = tmp_path / "killed.partial"
    with subprocess.Popen([sys.executable, *command, tmp_path / "killed"]) as process:
        while len(list(partial.glob("*.safetensors"))) < 6:
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.02)
        process.kill()
    assert not (tmp_path / "killed").exists()
    for name in ("killed", "whole"):
        subprocess.run([sys.executable, *command, tmp_path / name], check=True)
    assert same_weights(qbackends.load(tmp_path / "killed"), qbackends.load(tmp_path / "whole"))
    assert not partial.exists()


@pytest.mark.slow
def test_the_command_under_torchrun(command, tmp_path, tokenizer):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--standalone"]
    launch += ["--local-addr", "127.0.0.1"]
    subprocess.run([sys.executable, *launch, *command, tmp_path / "two"], check=True, timeout=900)
    subprocess.run([sys.executable, *command, tmp_path / "one"], check=True)
    fresh = tokenizer(" ".join(str(n**2) for n in range(300)), return_tensors="pt").input_ids
    exact, one, two = (qbackends.load(tmp_path / n)(fresh).logits for n in ("float", "one", "two"))
    assert (two - exact).abs().mean() < 1.25 * (one - exact).abs().mean()
