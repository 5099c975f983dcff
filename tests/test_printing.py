"""Text from users, files and plugins is printed as text by every command."""

import json
import os
import shutil
import sys
import warnings
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

import qbackends
from helpers import run_python, tiny
from qbackends import cli, evaluation
from qbackends.cli import diagnosis
from qbackends.cli.printing import escape
from qbackends_conformance import report
from qbackends_conformance.results import Job, Options, Result, Run, Survey

ODD = "a:smile:b[red]\x1b[2J\x9b\r\x07"
SHOWN = r"a:smile:b[red]\x1b[2J\x9b\r\x07"
UNDECODABLE = os.fsdecode(b"caf\xe9")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command beside a model named ODD, whose every word is ODD. Gives stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "300")
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    tiny().save_pretrained(ODD)
    words = Tokenizer(models.WordLevel({f"{ODD}{n}\n\t": n for n in range(96)}, f"{ODD}5\n\t"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(ODD)

    def command(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["qbackends", *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        out, err = capsys.readouterr()
        return out, err + (stop.value.code if isinstance(stop.value.code, str) else "")

    return command


def test_only_what_cannot_be_shown_is_escaped():
    assert escape("é 中 👩‍💻 \\ \n\t\u202e\udce9") == "é 中 👩‍💻 \\ " + r"\n\t\u202e\udce9"
    assert escape("a\r\nb", keep="\n") == "a\\r\nb"


def test_paths_in_quantize_convert_and_inspect(run):
    assert f"Wrote {SHOWN}1 in" in run("quantize", ODD, f"{ODD}1")[0]
    assert f"Wrote {SHOWN}2\\n:" in run("convert", f"{ODD}1", f"{ODD}2\n")[0]
    assert f"{SHOWN}2\\n\n" in run("inspect", f"{ODD}2\n")[0]
    assert json.loads(run("inspect", ODD, "--json")[0])["path"].endswith(ODD)


def test_names_from_a_file(run):
    file = Path(ODD, "model.safetensors")
    save_file(load_file(file) | {ODD: torch.full((2,), torch.nan)}, file)
    out, _ = run("inspect", ODD)
    assert SHOWN in out.partition("Damage: ")[2]
    assert out.replace("\n", "").isprintable()


@pytest.mark.parametrize("is_terminal", [False, True])
def test_the_answer_is_exact_unless_it_goes_to_a_terminal(run, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    out, err = run("generate", ODD, "Hello", "--max-new-tokens", "2")
    assert f"Loading {SHOWN}\n" in err
    assert out.count(SHOWN if is_terminal else ODD) == out.count("\n\t") == 2


def test_layer_names_in_eval(run, monkeypatch):
    result = evaluation.Evaluation(1, 1.0, layers=(evaluation.LayerLoss(ODD, "int8", 0.1),))
    monkeypatch.setattr(evaluation, "evaluate", lambda *_, **__: result)
    assert SHOWN in run("eval", ODD, "--data", "any")[0]
    assert json.loads(run("eval", ODD, "--data", "any", "--json")[0])["layers"][0]["name"] == ODD


def test_a_plugins_words_in_doctor(run, monkeypatch):
    monkeypatch.setattr(diagnosis, "examine", lambda *_: diagnosis.failure(ODD, f"{ODD}\n[/b]"))
    out, _ = run("doctor")
    assert any(line.count(SHOWN) == 2 for line in out.split("\n"))
    assert "[/b]" in out
    assert json.loads(run("doctor", "--json")[0])["backends"][0]["name"] == ODD


def test_errors_and_warnings(run):
    assert f"Error: {SHOWN} is a float checkpoint" in run("convert", ODD, "out")[1]
    for category in (qbackends.QuantWarning, UserWarning):
        assert f"{SHOWN}\nmore" in warnings.formatwarning(f"{ODD}\nmore", category, "file", 1)


def test_undecodable_names_and_prompts(run):
    shutil.copytree(ODD, UNDECODABLE)
    assert r"Wrote caf\udce91 in" in run("quantize", ODD, f"{UNDECODABLE}1")[0]
    assert r"caf\udce9" in "".join(run("convert", UNDECODABLE, "out"))
    assert r"caf\udce9" in "".join(run("inspect", UNDECODABLE))
    assert r"caf\udce9" in run("generate", UNDECODABLE, "Hello")[1]
    assert "Give it in UTF-8" in run("generate", ODD, UNDECODABLE)[1]


def test_a_stdout_that_lacks_a_character(tmp_path):
    tiny().save_pretrained(tmp_path / "中")
    result = run_python("-m", "qbackends", "inspect", tmp_path / "中", PYTHONIOENCODING="ascii")
    assert r"\u4e2d" in result.stdout, result.stderr


def test_conformance_reports(capsys):
    name, message = f"{ODD}|<b>", f"{ODD}{UNDECODABLE}\n```\nmore"
    failed = Result(Job(name, "cpu", "shapes/rows", "ran"), "failed", message)
    skipped = Result(Job(name, "cpu", "models/any", "ran"), "skipped", message)
    run = Run(Options(), Survey({"hardware": ODD}, {name: message}), [failed, skipped])
    report.show(run)
    markdown, junit = report.markdown(run), report.junit(run)
    for text in (capsys.readouterr().out, markdown, junit):
        assert rf"{SHOWN}caf\udce9" in text
        assert text.replace("\n", "").isprintable()
    assert rf"| topic | {SHOWN}\|\<b> |" in markdown
    assert f"\n````\n{SHOWN}" in markdown
    assert ElementTree.fromstring(junit).find(".//failure").text.startswith(SHOWN)
    assert json.loads(report.as_json(run))["results"][0]["message"] == message
