"""Each section of docs/integrations.md runs as it is written, in a process of its own."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.integrations
PAGE = (Path(__file__).parents[2] / "docs/integrations.md").read_text()
SECTIONS = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", PAGE, re.M | re.S))
SERVER = "transformers serve"


def blocks(section, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", SECTIONS[section], re.M | re.S)


def run(folder, *arguments):
    result = subprocess.run(
        [sys.executable, *arguments], cwd=folder, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("section", [section for section in SECTIONS if section != SERVER])
def test_a_section_runs(section, tmp_path):
    code = "\n".join(blocks(section))
    assert "assert " in code
    (tmp_path / "example.py").write_text(code)
    run(tmp_path, "example.py")


def test_the_lm_eval_command(tmp_path):
    """It gets a local task in place of the page's, whose data would be a download."""
    (tmp_path / "data.json").write_text('{"country": "Italy"}')
    task = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "data.json")}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "The capital of France is Paris. The capital of {{country}} is",
        "doc_to_target": " Rome",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 4},
        "metric_list": [{"metric": "exact_match"}],
    }
    (tmp_path / "capitals.yaml").write_text(json.dumps(task))
    commands = (
        blocks("lm-eval-harness", "sh")[0].replace("\\\n", "").replace("hellaswag", "capitals.yaml")
    )
    quantize, evaluate = map(shlex.split, commands.splitlines())
    run(tmp_path, "-m", *quantize)
    run(tmp_path, *evaluate[1:])
    results = json.loads(next(tmp_path.glob("results/*/results_*.json")).read_text())
    assert results["results"]["capitals"]["exact_match,none"] == 1
    assert results["config"]["model_num_parameters"] == 134_515_008


def test_transformers_serve(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher, client, commands = (
        block.replace("8000", str(port)) for block in (*blocks(SERVER), *blocks(SERVER, "sh"))
    )
    _install, quantize, serve = map(shlex.split, commands.splitlines())
    (tmp_path / "launch.py").write_text(launcher)
    run(tmp_path, "-m", *quantize)
    with subprocess.Popen(
        [sys.executable, *serve[1:]], cwd=tmp_path, start_new_session=True
    ) as server:
        try:
            for _ in range(1200):
                assert server.poll() is None
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.5)
            run(tmp_path, "-c", client)
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGKILL)  # with the process that holds its model
