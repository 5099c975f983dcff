import json

import pytest
from typer.testing import CliRunner

import qbackends
from helpers import SMOLLM, install_plugin, run_python, tiny
from qbackends.cli import app

COMMANDS = [
    *("generate", "chat", "serve", "doctor", "conformance"),
    *("quantize", "inspect", "convert", "eval"),
]


def test_importing_and_help_load_no_torch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = f"""
        import sys
        import qbackends.cli
        from typer.testing import CliRunner

        for command in [[], *([name] for name in {COMMANDS})]:
            assert CliRunner().invoke(qbackends.cli.app, [*command, "--help"]).exit_code == 0
        assert not {{"torch", "transformers", "numpy"}} & sys.modules.keys()
    """
    result = run_python("-c", script)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert not list(tmp_path.iterdir())


def test_apply_needs_no_transformers_and_patches_nothing():
    script = """
        import sys
        sys.modules["transformers"] = None
        import torch

        owners = [torch, torch.Tensor, torch.nn.Module, torch.nn.Linear, torch.nn.functional]
        before = [dict(vars(owner)) for owner in owners]
        model = torch.nn.Sequential(torch.nn.Linear(64, 8))
        seed = torch.get_rng_state()

        import qbackends

        assert qbackends.apply(model)(torch.ones(64)).shape == (8,)
        assert model[0].backend == "cpu"
        assert torch.equal(seed, torch.get_rng_state())
        for owner, old in zip(owners, before):
            assert all(vars(owner)[name] is value for name, value in old.items()), owner
    """
    result = run_python("-c", script)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr


def test_the_main_job():
    question = "What is the capital of France?"
    result = run_python("-m", "qbackends", "generate", SMOLLM, question, "--max-new-tokens", 16)
    assert result.returncode == 0, result.stderr
    assert "Paris" in result.stdout
    assert question not in result.stdout
    for fact in ("int8 on cpu", "% saved", "tokens/s"):
        assert fact in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Hello", "--scheme", "int7"], "int7"),
        (["Hello", "--backend", "cuda"], "'cuda'"),
        (["Hello"], "tokenizer"),
    ],
)
def test_generate_names_what_is_wrong(arguments, message, tmp_path):
    tiny().save_pretrained(tmp_path)
    error = CliRunner().invoke(app, ["generate", str(tmp_path), *arguments]).exception
    assert isinstance(error, qbackends.Error)
    assert message in str(error)


def test_an_error_is_one_line_with_no_traceback():
    result = run_python("-m", "qbackends", "generate", "any", "Hello", "--scheme", "int7")
    assert result.returncode == 1
    assert result.stderr.startswith("Error: Unknown scheme 'int7'")
    assert result.stderr.count("\n") == 1


def test_doctor_survives_plugins_that_crash_or_do_not_import(tmp_path):
    crashing = """
        import os
        import qbackends

        class Crashing(qbackends.QuantLinear):
            name = "crashing"

            def matmul(self, x):
                os.abort()

        @qbackends.hookimpl
        def qbackends_quant_linears():
            return [Crashing]
    """
    install_plugin(tmp_path, "crashing", crashing)
    install_plugin(tmp_path, "broken", "print('noise'); raise ImportError('no libfoo')")
    result = run_python("-m", "qbackends", "doctor", "--json", path=tmp_path)
    assert result.returncode == 0, result.stderr
    found = {backend["name"]: backend for backend in json.loads(result.stdout)["backends"]}
    assert found["cpu"]["status"] == found["reference"]["status"] == "ok"
    assert found["crashing"]["status"] == found["broken"]["status"] == "failed"
    assert "SIGABRT" in found["crashing"]["reasons"][0]
    assert "no libfoo" in found["broken"]["reasons"][0]
