"""Quantized files of real models, ours and llama.cpp's, and how far each lies from float32.

They take hours to make, so each file and figure is kept in a folder, and made only if it is absent.
"""

import json
import random
import subprocess
import sys
from functools import cached_property

import torch
import transformers

import qbackends
from qbackends.checkpoints.checkpoint import Checkpoint
from qbackends.evaluation import read_samples

from ..quality import LENGTH, scored_texts
from .llamacpp_tools import tool

# A child's peak memory counts its parent's, so a small process stands between them.
METER = """
import json, pathlib, resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[2:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
cost = {"seconds": time.perf_counter() - start, "CPU seconds": used.ru_utime + used.ru_stime}
pathlib.Path(sys.argv[1]).write_text(json.dumps(cost | {"peak, MiB": used.ru_maxrss / 1024}))
"""


def weight_bytes(path):
    return Checkpoint(path).tensor_bytes


class Shrinking:
    """Makes and scores the files of one model. Both sides calibrate on the same text."""

    def __init__(self, model, windows, texts, folder):
        self.model, self.windows, self.folder = model, windows, folder / model.split("/")[-1]
        self.texts, self.calibration = scored_texts(texts), texts / "wikitext2-valid.txt"
        self.folder.mkdir(parents=True, exist_ok=True)

    def theirs(self, kind):
        """llama.cpp's file of some type, such as "Q4_K_M", made with an importance matrix."""
        names = ("float", "imatrix", kind)
        source, matrix, path = (self.folder / f"{name}.gguf" for name in names)
        if not source.exists():
            qbackends.save(qbackends.load(self.model, dtype="auto"), source)
        threads = torch.get_num_threads()
        # It reads from the start, so this gives it text from all through the file, as we take.
        paragraphs = self.calibration.read_bytes().splitlines(keepends=True)
        random.Random(0).shuffle(paragraphs)
        (text := self.folder / "shuffled.txt").write_bytes(b"".join(paragraphs))
        data = ("-f", text, "-c", LENGTH, "--chunks", self.windows, "--process-output")
        self._run(matrix, tool("llama-imatrix"), "-m", source, *data, "-t", threads, "-o", matrix)
        self._run(path, tool("llama-quantize"), "--imatrix", matrix, source, path, kind, threads)
        return path

    def ours(self, *options, calibrated=True, gguf=False):
        """The result of ``qbackends quantize`` with these options."""
        words = [str(option).lstrip("-") for option in options] + ["calibrated"] * calibrated
        path = self.folder / ("-".join(words) + ".gguf" * gguf)
        data = ("--calibration", self.calibration, "--samples", self.windows) if calibrated else ()
        self._run(
            path, sys.executable, "-m", "qbackends", "quantize", self.model, path, *options, *data
        )
        return path

    def cost(self, path):
        """The "seconds", "CPU seconds" and "peak, MiB" of the process that made ``path``."""
        return json.loads(self._note(path, "cost").read_text())

    @torch.no_grad()
    def kl(self, path, text="wikitext", dequantized=False):
        """The mean divergence from float32: on the cpu backend, or else with float activations."""
        note = self._note(path, text + "-dequantized" * dequantized)
        if not note.exists():
            exact = self._exact(text)
            model = qbackends.load(path)
            model = qbackends.dequantize(model) if dequantized else model
            losses = [
                torch.kl_div(_scores(model, ids), scores, log_target=True).sum(1)
                for ids, scores in exact
            ]
            note.write_text(json.dumps(torch.cat(losses).mean().item()))
        return json.loads(note.read_text())

    def _exact(self, text):
        """Each window of a text, with the float model's log-probabilities."""
        path = self.folder / f"{text}.pt"
        if not path.exists():
            model = qbackends.load(self.model)
            data, count = self.texts[text]
            samples = read_samples(model, data, self._tokenizer, count, LENGTH)
            windows = [sample.kwargs["input_ids"] for sample in samples]
            torch.save([(ids, _scores(model, ids)) for ids in windows], path.with_suffix(".tmp"))
            path.with_suffix(".tmp").rename(path)
        return torch.load(path, mmap=True)

    @cached_property
    def _tokenizer(self):
        return transformers.AutoTokenizer.from_pretrained(self.model)

    def _note(self, path, what):
        return path.with_name(f"{path.name}.{what}.json")

    def _run(self, path, *command):
        if not (note := self._note(path, "cost")).exists():
            subprocess.run([sys.executable, "-c", METER, *map(str, (note, *command))], check=True)


def _scores(model, ids):
    return model(ids, use_cache=False).logits[0, :-1].log_softmax(1)
