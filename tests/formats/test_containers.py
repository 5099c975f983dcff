"""The container interface, through the folder of safetensors files."""

import pytest
import torch

from qbackends.checkpoints.containers import Folder, open_container


def write(path, value):
    with Folder.replacing(path) as new:
        new.write_tensors([("weight", torch.full((4, 2), value))], {})
        new.write_settings({"config.json": {"value": value}})
        assert new.settings() == {"value": value}
        if value < 0:
            raise KeyboardInterrupt


def test_what_is_written_opens_and_a_failed_write_changes_nothing(tmp_path):
    write(tmp_path / "model", 1.0)
    (tmp_path / "model/LICENSE").write_text("mine")
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "model", -1.0)
    container = open_container(tmp_path / "model")
    entries = container.entries()
    assert container.settings() == {"value": 1.0}
    assert container.settings("generation_config.json") is None
    assert torch.equal(entries["weight"].read(slice(1, 3)), torch.ones(2, 2))
    assert container.companions(entries.values(), None, tmp_path / "out") == {"LICENSE": True}
