"""``quantize`` removes what its journal wrote, and nothing else."""

import os

import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from qbackends import CheckpointError, QuantWarning
from qbackends.calibration import journal
from qbackends.cli import app
from qbackends_methods import gptq

LAYERS = 3 * 7 + 1


@pytest.fixture
def partial(tmp_path):
    return tmp_path / "out.partial"


@pytest.fixture
def quantize(folder, tmp_path, monkeypatch):
    """Runs the command, interrupted after ``limit`` layers. Gives the number that it solved."""
    (data := tmp_path / "data.txt").write_text(" ".join(map(str, range(60))))
    words = ["quantize", str(folder), str(tmp_path / "out"), "--calibration", str(data)]
    solve = gptq.quantize

    def run(limit=None):
        solved = []

        def counted(*args):
            if len(solved) == limit:
                raise KeyboardInterrupt
            solved.append(args)
            return solve(*args)

        monkeypatch.setattr(gptq, "quantize", counted)
        result = CliRunner().invoke(app, [*words, "--scheme", "int8"], catch_exceptions=False)
        assert (result.exit_code == 0) == (limit is None)
        return len(solved)

    return run


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_the_users_files_stay_even_with_names_like_ours(quantize, partial):
    (partial / "inner").mkdir(parents=True)
    for name in ("notes.txt", "inner/a.tmp", f"{'a' * 24}.tmp", f"{'b' * 24}.safetensors"):
        (partial / name).write_text(name)
    save_file({"x": torch.ones(1)}, partial / f"{'c' * 24}.safetensors", {"key": "mine"})
    before = contents(partial)
    quantize()
    assert contents(partial) == before


@pytest.mark.parametrize("finished", [0, 3])
@pytest.mark.parametrize("was_there", [False, True])
def test_only_a_folder_that_we_made_goes_after_resuming(quantize, partial, was_there, finished):
    if was_there:
        partial.mkdir()
    quantize(limit=finished)
    for layer in list(partial.glob("*"))[:1]:
        layer.with_suffix(".tmp").write_bytes(b"cut short")
    assert quantize() == LAYERS - finished
    assert partial.exists() == was_there
    assert not contents(partial)


def test_a_link_and_its_folder_stay(quantize, partial, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    partial.symlink_to(elsewhere)
    quantize()
    assert partial.is_symlink()
    assert os.listdir(elsewhere) == []


@pytest.mark.parametrize("kind", ["file", "link", "dangling link"])
def test_a_file_of_that_name_is_refused_and_kept(quantize, partial, tmp_path, kind):
    if kind != "file":
        partial.symlink_to(tmp_path / "target")
    if kind != "dangling link":
        partial.write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match="Move what has that name"):
        quantize()
    assert contents(tmp_path) == before


def test_layers_that_cannot_be_removed_get_a_warning(quantize, partial):
    quantize(limit=1)
    next(partial.iterdir()).with_suffix(".tmp").mkdir()
    with pytest.warns(QuantWarning, match="cannot be removed"):
        journal.discard(partial)


def test_layers_are_found_in_a_folder_whose_name_is_not_utf8(quantize, partial, tmp_path):
    quantize(limit=2)
    journal.discard(odd := partial.rename(tmp_path / os.fsdecode(b"caf\xe9")))
    assert not odd.exists()
