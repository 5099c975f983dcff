"""Hub ids, against a small server on loopback that speaks the hub's protocol."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

import gguf_models
import qbackends
from helpers import run_python

COMMITS = {"main": "a" * 40, "older": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    """Serves org/model from the server's ``root``, which has a folder for each revision."""

    def do_GET(self):
        parts = urlsplit(self.path).path.strip("/").split("/")
        is_listing = parts[0] == "api"
        revision, *path = parts[5 if is_listing else 3 :] or ["main"]
        revision = {commit: name for name, commit in COMMITS.items()}.get(revision, revision)
        folder = self.server.root / revision
        file, body = folder.joinpath(*path), None
        if self.headers["authorization"] != "Bearer secret":
            return self.send_error(401)
        if is_listing:
            names = [f.relative_to(folder).as_posix() for f in folder.rglob("*") if f.is_file()]
            body = json.dumps([{"type": "file", "path": n, "size": 1, "oid": n} for n in names])
            body = body.encode()
        elif file.is_file():
            body = file.read_bytes()
        else:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMITS[revision])
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


_CLIENT = """
import json, os, sys
from pathlib import Path
import huggingface_hub, peft, pytest, transformers, qbackends
from typer.testing import CliRunner
from qbackends import QuantConfig
from qbackends.cli import app

home = Path(sys.argv[1])
access = {"token": "secret", "cache_dir": home / "cache"}
blocks = lambda model: model.config.num_hidden_layers

with pytest.raises(qbackends.CheckpointError, match="your login"):
    qbackends.load("org/model")
model = qbackends.load("org/model", scheme="int8", **access)
assert blocks(model) == 1 and not (home / "hub/models--org--model/snapshots").exists()
adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
adapted.save_pretrained(home / "adapter", save_embedding_layers=False)
settings = json.loads((home / "adapter/adapter_config.json").read_text())
assert settings["base_model_name_or_path"] == "org/model"
assert blocks(qbackends.load("org/model", revision="older", **access)) == 3
assert blocks(qbackends.load("org/model/sub", **access)) == 2
assert blocks(qbackends.load("org/model", subfolder="sub", **access)) == 2
with pytest.raises(qbackends.CheckpointError, match="has no folder 'absent'"):
    qbackends.load("org/model/absent", **access)
assert not list(home.glob("cache/*/snapshots/*/1_Pooling"))

os.environ["HF_TOKEN"] = "secret"
run = lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout
run("quantize", "org/model", home / "out")
assert (home / "out/1_Pooling/config.json").exists() and not (home / "out/sub").exists()
run("quantize", "org/model", home / "older", "--revision", "older")
assert blocks(qbackends.load(home / "older")) == 3
assert COMMIT in run("inspect", "org/model", "--revision", "older")

for name in ("org/model/files:q8_0", "org/model/files/m-Q8_0.gguf", "org/model:Q8_0"):
    assert blocks(qbackends.load(name, **access)) == 4
assert [file.name for file in home.glob("cache/*/snapshots/*/files/*")] == ["m-Q8_0.gguf"]
with pytest.raises(qbackends.CheckpointError, match="several GGUF.*m-Q4_0.gguf"):
    qbackends.load("org/model/files", **access)

huggingface_hub.constants.HF_HUB_OFFLINE = True
assert qbackends.load_tokenizer("org/model:Q8_0", **access).chat_template
assert blocks(qbackends.load("org/model/sub", **access)) == 2
next(home.glob("cache/*/snapshots/*/sub/model.safetensors")).unlink()
with pytest.raises(qbackends.CheckpointError, match="hub did not give it.*[Oo]ffline"):
    qbackends.load("org/model/sub", **access)
"""


@pytest.fixture
def hub(tiny, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.root = tmp_path / "served"
    for blocks, folder in enumerate(("main", "main/sub", "older"), 1):
        tiny(num_hidden_layers=blocks).save_pretrained(server.root / folder)
    (server.root / "main/1_Pooling").mkdir()
    (server.root / "main/1_Pooling/config.json").write_text("{}")
    model, files = gguf_models.float_model(num_hidden_layers=4), server.root / "main/files"
    qbackends.save(model, files / "m-Q8_0.gguf", tokenizer=gguf_models.tokenizer())
    (files / "m-Q4_0.gguf").write_text("never fetched")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}"
    server.shutdown()
    server.server_close()


def test_tokens_caches_subfolders_revisions_names_and_being_offline(hub, tmp_path):
    settings = {
        "HF_ENDPOINT": hub,
        "HF_HOME": str(tmp_path),
        "HF_TOKEN": "",
        "NO_PROXY": "127.0.0.1",
    }
    settings |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
    result = run_python(
        "-c", _CLIENT.replace("COMMIT", repr(COMMITS["older"])), tmp_path, **settings
    )
    assert result.returncode == 0, result.stderr[-3000:]
