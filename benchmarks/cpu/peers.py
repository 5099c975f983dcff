"""Other CPU engines as contenders, at 4 bits and for one user.

Each brings its own threads, and some their own ggml. So each setting of each runs in a process of
its own, peer_worker.py, which is stopped between turns so that its idle threads cannot spin.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import hf_hub_download

from . import llamacpp, models

# The peers are imported only by child processes, and every child gets these.
NO_TELEMETRY = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NNCF_CI": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}
# optimum-intel needs an older transformers than ours, so both are in a folder of their own.
OPTIMUM = os.environ.get("QBACKENDS_OPTIMUM", "")
GROUPS = {"135M": 64, "1.7B": 128}  # 128 does not divide the 135M's width
FILES = ("generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, env=os.environ | NO_TELEMETRY | variables, check=True)


def checkpoint(size):
    for name in FILES:
        hf_hub_download(models.SIZES[size], name)
    return Path(hf_hub_download(models.SIZES[size], "config.json")).parent


def to_gguf(size, folder):
    source = folder / "float16.gguf"
    llamacpp.write_gguf(models.smollm(size), source)
    python("-m", "ik_llama_cpp.quantize", "quantize", source, folder / "Q4_0.gguf", "Q4_0")
    source.unlink()


def to_mistral(size, folder):
    kind = "Q4_0" if size == "135M" else "Q4K"  # Q4K's blocks of 256 do not divide the 135M's width
    script = (
        "import sys, mistralrs as m; source, target, kind = sys.argv[1:];"
        "which = m.Which.Plain(source, dtype=m.ModelDType.F32, write_uqff=target);"
        "m.Runner(which, in_situ_quant=kind, token_source='none')"
    )
    python("-c", script, checkpoint(size), folder / "model.uqff", kind)


def to_openvino(size, folder):
    command = "-m optimum.commands.optimum_cli export openvino --task text-generation-with-past"
    options = f"--weight-format int4 --sym --ratio 1 --group-size {GROUPS[size]}"
    python(*command.split(), *options.split(), "-m", checkpoint(size), folder, PYTHONPATH=OPTIMUM)


def to_onnx(size, folder):
    command = "-m onnxruntime_genai.models.builder -p int4 -e cpu"
    options = f"accuracy_level=4 block_size={GROUPS[size]} prune_lm_head=true hf_token=false"
    paths = ["-i", checkpoint(size), "-o", folder, "-c", folder / "cache"]
    python(*command.split(), *paths, "--extra_options", *options.split())


class Peer(NamedTuple):
    package: str
    worker: str  # a function in peer_worker.py
    convert: Callable
    settings: list
    description: str


PEERS = {
    "ik_llama.cpp Q4_0": Peer(
        "ik-llama-cpp-python",
        "ik_llama",
        to_gguf,
        [{"flash_attention": False}, {"flash_attention": True}],
        "repacked at run time, with flash attention on or off. It is the published wheel, which on "
        "x86 goes no further than AVX2, because the source package does not build",
    ),
    "mistral.rs 4-bit": Peer(
        "mistralrs",
        "mistral",
        to_mistral,
        [{}],
        "in Q4_0 (135M) or Q4K (1.7B) with float32 activations, and timed by its own clock",
    ),
    "OpenVINO GenAI int4": Peer(
        "openvino-genai",
        "openvino",
        to_openvino,
        [{"ATTENTION_BACKEND": "PA"}, {"ATTENTION_BACKEND": "SDPA"}],
        "symmetric in groups of 64 (135M) or 128 (1.7B), with paged or plain attention",
    ),
    "onnxruntime-genai int4": Peer(
        "onnxruntime-genai",
        "onnxruntime",
        to_onnx,
        [{}],
        "symmetric in groups of 64 (135M) or 128 (1.7B), at accuracy level 4",
    ),
}


def excuse(peer):
    """Why ``peer`` cannot run here, or None."""
    if not any(metadata.distributions(name=peer.package)):
        return f"{peer.package} is not installed"
    if peer.convert is to_openvino and not OPTIMUM:
        return "QBACKENDS_OPTIMUM does not name a folder with optimum-intel"
    return llamacpp.EXCUSE if peer.convert is to_gguf else None


def describe(name, peer):
    if reason := excuse(peer):
        return f"{name} is absent, because {reason}."
    return f"{name} is from {peer.package} {metadata.version(peer.package)}, {peer.description}."


def converted(peer, size, cache):
    """The folder of the peer's model, which is made once for each version of the peer."""
    folder = cache / f"{peer.package}-{metadata.version(peer.package)}-{size}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            (partial := Path(scratch, "model")).mkdir()
            peer.convert(size, partial)
            partial.rename(folder)
    return folder


class Worker:
    """A peer at one setting. Calling it is a chat."""

    def __init__(self, process):
        self.process = process

    def ask(self, ids, count):
        self.process.send_signal(signal.SIGCONT)
        print(json.dumps([ids, count]), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"{self.process.args} ended with status {self.process.wait()}")
        self.process.send_signal(signal.SIGSTOP)
        return json.loads(line)

    def __call__(self, prompts, count):
        (ids,) = prompts.tolist()
        return self.ask(ids, count)[:2]


@contextmanager
def started(peer, folder, settings):
    script, threads = Path(__file__).with_name("peer_worker.py"), str(torch.get_num_threads())
    command = [sys.executable, script, peer.worker, folder, threads, json.dumps(settings)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | NO_TELEMETRY, **pipes) as process:
        try:
            yield Worker(process)
        finally:
            process.kill()
