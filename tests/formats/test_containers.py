"""The container interface, through the folder of safetensors files."""

import json
import sys

import psutil
import pytest
import torch
from safetensors.torch import save_file

import qbackends
from qbackends import CheckpointError
from qbackends.checkpoints.containers import atomic, open_container, writing


def write(path, value):
    with atomic.replacing(path) as new:
        writing.write_tensors(new, [("weight", torch.full((4, 2), value))], {})
        writing.write_settings(new, {"config.json": {"value": value}})
        assert open_container(new).settings() == {"value": value}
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_settings_keep_their_text_in_each_encoding(tmp_path, encoding):
    settings = {"id2label": {"0": "n\xe9gatif", "1": "aa\u2013\xa3\u20aca"}}
    (tmp_path / "config.json").write_text(json.dumps(settings, ensure_ascii=False), encoding)
    assert open_container(tmp_path).settings() == settings


def test_every_tensor_is_read_from_its_own_bytes(tmp_path):
    values = torch.arange(15).view(5, 3)
    dtypes = (torch.uint8, torch.bfloat16, torch.float64, torch.int32, torch.bool)
    tensors = {str(dtype): values.to(dtype) for dtype in dtypes}
    tensors |= {"empty": torch.ones(0, 3), "scalar": torch.tensor(7.0)}
    save_file(tensors, tmp_path / "model.safetensors")
    entries = open_container(tmp_path).entries()
    torch.testing.assert_close({name: entry.read() for name, entry in entries.items()}, tensors)
    assert torch.equal(entries["torch.bfloat16"].read(slice(3, 8)), values[3:].bfloat16())


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_a_file_that_is_larger_than_memory_opens(tmp_path):
    rows = (psutil.virtual_memory().total + psutil.swap_memory().total) // 1024
    record = {"dtype": "BF16", "shape": [rows, 1024], "data_offsets": [0, rows * 2048]}
    header = json.dumps({"weight": record}).encode()
    with (file := tmp_path / "model.safetensors").open("wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        stream.truncate(stream.tell() + rows * 2048)
    last = open_container(file).entries()["weight"].read(slice(rows - 1, rows))
    file.unlink()
    assert torch.equal(last, torch.zeros(1, 1024, dtype=torch.bfloat16))


def test_a_file_that_is_truncated_after_it_was_opened(tmp_path):
    write(tmp_path, 1.0)
    entry = open_container(tmp_path).entries()["weight"]
    entry.file.write_bytes(entry.file.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match=r"model\.safetensors: 'weight'.*truncated"):
        entry.read()


def edit_header(file, edit):
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps(edit(json.loads(data[8:end]))).encode()
    file.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])


@pytest.mark.parametrize("metadata", [{"step": 3, "notes": {"a": [1]}}, None, "text", [1]])
def test_metadata_need_not_be_text(tiny, logits, tmp_path, metadata):
    (model := tiny()).save_pretrained(tmp_path)
    edit_header(tmp_path / "model.safetensors", lambda header: header | {"__metadata__": metadata})
    assert torch.equal(logits(qbackends.load(tmp_path)), logits(model))
    with pytest.raises(qbackends.UsageError, match="would replace the float model"):
        qbackends.save(qbackends.load(tmp_path, scheme="int8"), tmp_path, "float")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"data_offsets": [4, 36]}, "'weight'.*gap"),
        ({"shape": [2, 2]}, "'weight'.*wrong size"),
        ({"shape": [2, 2], "data_offsets": [0, 16]}, "16 bytes after"),
        ({"shape": [-4, -2]}, "'weight'.*impossible size"),
        ({"dtype": "F33"}, "'weight'.*unknown dtype"),
    ],
)
def test_a_header_that_does_not_fit_the_values(tmp_path, record, cause):
    write(tmp_path, 1.0)
    edit_header(tmp_path / "model.safetensors", lambda old: {"weight": old["weight"] | record})
    with pytest.raises(CheckpointError, match=cause):
        open_container(tmp_path).entries()
