"""``qbackends bench``. These check what it reports, and never how fast anything is."""

import json

import pytest
from typer.testing import CliRunner

import qbackends
from helpers import Minimal, needs_transformers_5, run_python, tiny
from qbackends import registry
from qbackends.cli import app

SMALL = ("--shape", "128x64", "--rows", "1", "--rows", "3", "--rounds", "2", "--scheme", "int4")


class Wrong(Minimal):
    name = "wrong"

    def matmul(self, x):
        return 2 * super().matmul(x)


def bench(tmp_path, *arguments):
    path = tmp_path / "new" / "times.json"
    done = CliRunner().invoke(
        app, ["bench", "--json", str(path), *map(str, arguments)], catch_exceptions=False
    )
    return done, json.loads(path.read_text())


def test_each_backend_is_timed_beside_float(tmp_path):
    pytest.importorskip("matplotlib")
    backends = ("--backend", "reference", "--backend", "cpu:isa=portable")
    done, report = bench(tmp_path, *SMALL, *backends, "--plot", tmp_path / "times.svg")
    assert done.exit_code == 0
    names = ["float", "reference", "cpu:isa=portable"]
    assert [(r["rows"], r["backend"]) for r in report["results"]] == [
        (n, b) for n in (1, 3) for b in names
    ]
    plain, ours = report["results"][:2]
    assert (plain["speedup"], plain["weight_bytes"]) == (1, 128 * 64 * 4)
    assert ours["weight_bytes"] == 64 * (64 + 2 + 1)  # codes, a scale and a zero point
    share = ours["weight_bytes"] / ours["seconds"] / report["bandwidth"]
    assert ours["bandwidth_share"] == pytest.approx(share)
    assert f"{ours['speedup']:.2f}" in done.stdout
    assert "cpu:isa=portable" in (tmp_path / "times.svg").read_text()


def test_a_backend_that_declines_or_is_wrong_gets_a_reason_and_no_time(tmp_path, monkeypatch):
    monkeypatch.setitem(registry.discover().backends, "wrong", Wrong)
    done, report = bench(tmp_path, *SMALL, "--backend", "wrong", "--backend", "aten")
    assert done.exit_code == 1
    assert {r["backend"] for r in report["results"] if r["seconds"]} == {"float"}
    assert "wrong failed its trial run: for 1 rows" in done.stdout
    assert done.stdout.count("aten declined: ") == 1


@pytest.mark.parametrize("scheme", [None, "int4"])
def test_a_model_gives_its_distinct_shapes(tmp_path, scheme):
    needs_transformers_5()
    qbackends.save(
        qbackends.apply(tiny(), scheme) if scheme else tiny(), tmp_path / "model", "qbackends"
    )
    _, report = bench(tmp_path, tmp_path / "model", *SMALL[2:], "--backend", "reference")
    layers = (m for m in tiny().model.modules() if hasattr(m, "in_features"))
    wanted = {(layer.in_features, layer.out_features) for layer in layers}
    assert {(r["inputs"], r["outputs"]) for r in report["results"]} == wanted


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "4096"], "as in 4096x11008"),
        (["--shape", "99999x99999"], "pass the limit"),
        (["--backend", "nope"], "Cannot find the backend"),
        (["--scheme", "int7"], "Unknown scheme"),
        (["--dtype", "auto"], "cannot be auto"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(tmp_path, arguments, message):
    with pytest.raises(qbackends.Error, match=message):
        bench(tmp_path, *arguments)
    assert not list(tmp_path.iterdir())


def test_the_same_cases_run_under_pytest_benchmark(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # with it, nothing is timed
    suite = ("--pyargs", "qbackends_conformance.benchmarks", "-p", "qbackends_conformance.options")
    chosen = ("--backend", "cpu", "-k", "int4 and not rows")
    done = run_python("-m", "pytest", *suite, *chosen, f"--benchmark-json={tmp_path}/b.json")
    assert done.returncode == 0, done.stdout
    entries = json.loads((tmp_path / "b.json").read_text())["benchmarks"]
    assert {entry["params"]["contender"] for entry in entries} == {"float", "cpu"}
    assert {entry["group"] for entry in entries} == {"int4-g128, 4096->4096, float32 on cpu, 1 row"}
