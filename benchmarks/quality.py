"""Quantize one model in several ways, and print a line of JSON for each.

    python benchmarks/quality.py MODEL TEXTS METHOD[:SCHEME[:HEAD]]...

TEXTS is a folder with wikitext2-valid.txt, which calibrates, and wikitext2-test.txt, which is
scored. The scheme is int4-g64 and the head float, unless given. The reference backend runs.
"""

import argparse
import copy
import json
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qbackends
from qbackends import evaluation
from qbackends.model import plan as planning
from qbackends_methods import grid

LENGTH = 512


def ours(model, scheme, head, calibration=None):
    return qbackends.apply(model, scheme, calibration=calibration, head=head, backend="reference")


def overwrite(model, scheme, rounded):
    """Put ``rounded(weight, scheme)`` in place of each float weight."""
    for target in planning.make_plan(model, scheme, head=None).targets:
        target.matrix().copy_(rounded(target.matrix().contiguous(), target.spec.scheme))
    return model


def min_max(weight, scheme):
    groups = grid.grouped(weight, scheme)
    scales, zeros = grid.fit(groups.amin(2, True), groups.amax(2, True), scheme)
    steps = grid.decode(grid.encode(groups, scales, zeros, scheme), zeros, scheme)
    return (steps * scales).flatten(1)[:, : weight.shape[1]]


def bitsandbytes_nf4(weight, scheme):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(weight, blocksize=64, quant_type="nf4"))


def with_gptqmodel(model, scheme, ids, tokenizer, clock):
    from gptqmodel import GPTQModel, QuantizeConfig

    scheme = qbackends.Scheme.parse(scheme)
    with tempfile.TemporaryDirectory() as folder:
        source, result = f"{folder}/float", f"{folder}/quantized"
        model.save_pretrained(source)
        tokenizer.save_pretrained(source)
        settings = QuantizeConfig(
            bits=scheme.bits,
            group_size=scheme.group_size,
            sym=scheme.symmetric,
            offload_to_disk_path=f"{folder}/offload",
        )
        peer = GPTQModel.load(source, settings, dtype=torch.float32, device="cpu")
        rows = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in ids.tolist()]
        clock(lambda: peer.quantize(rows))
        peer.save(result)
        return qbackends.load(result, backend="reference")


def run_float(model, ids):
    """One float pass over the data, without the head: the unit of calibration time."""
    for batch in ids.split(4):
        model.base_model(batch, use_cache=False)


class Remembering(torch.nn.Module):
    """The float model, run once for each window however many methods are scored."""

    def __init__(self, model):
        super().__init__()
        self.model_, self.device, self.results = model, model.device, {}

    def forward(self, input_ids, **options):
        key = input_ids.numpy().tobytes()
        if key not in self.results:
            self.results[key] = self.model_(input_ids, **options)
        return self.results[key]


def scored_texts(folder):
    """Each kind of text, with its number of windows. Chat and code come with Python."""
    chats = [
        [
            {"role": "user", "content": f"Can you explain '{topic}' in Python?"},
            {"role": "assistant", "content": " ".join(topics[topic].split())[:900]},
        ]
        for topic in sorted(topics)[::4]
    ]
    code = Path(json.decoder.__file__).read_text(encoding="utf-8")
    return {"wikitext": (folder / "wikitext2-test.txt", 16), "chat": (chats, 4), "code": (code, 4)}


def measure(method, model, ids, tokenizer):
    """The quantized copy of ``model``, and the time that the quantization itself took."""
    name, scheme, head, *_ = *method.split(":"), None, None
    scheme, model, times = scheme or "int4-g64", copy.deepcopy(model), {}

    def clock(work):
        wall, cpu = time.perf_counter(), time.process_time()
        result = work()
        times.update(seconds=time.perf_counter() - wall, cpu_seconds=time.process_time() - cpu)
        return result

    methods = {
        "float": lambda: clock(lambda: run_float(model, ids)),
        "minmax": lambda: overwrite(model, scheme, min_max),
        "bitsandbytes-nf4": lambda: overwrite(model, "nf4", bitsandbytes_nf4),
        "round": lambda: clock(lambda: ours(model, scheme, head)),
        "gptq": lambda: clock(lambda: ours(model, scheme, head, ids)),
        "self": lambda: clock(lambda: ours(model, scheme, head, "self")),
        "gptqmodel": lambda: with_gptqmodel(model, scheme, ids, tokenizer, clock),
    }
    return methods[name](), times


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", type=Path)
    parser.add_argument("methods", nargs="+")
    parser.add_argument("--windows", type=int, default=64, help="of 512 calibration tokens")
    parser.add_argument("--blocks", type=int, help="keep only the first blocks, to compare times")
    parser.add_argument("--score", nargs="*", default=["wikitext", "chat", "code"])
    parser.add_argument("--output", type=argparse.FileType("a"), default="-")
    options = parser.parse_args()

    cut = {"num_hidden_layers": options.blocks} if options.blocks else {}
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, **cut).eval()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    source = options.texts / "wikitext2-valid.txt"
    windows = evaluation.read_samples(model, source, tokenizer, options.windows, LENGTH)
    ids = torch.cat([window.kwargs["input_ids"] for window in windows])
    reference, texts = Remembering(model), scored_texts(options.texts)
    for method in options.methods:
        quantized, row = measure(method, model, ids, tokenizer)
        for kind in options.score if quantized is not None else ():
            data, samples = texts[kind]
            score = evaluation.evaluate(
                quantized, data, reference, tokenizer=tokenizer, samples=samples, length=LENGTH
            )
            keys = ("kl", "perplexity", "float_perplexity", "agreement")
            row[kind] = {key: round(getattr(score, key), 5) for key in keys}
        print(json.dumps({"method": method, **row}), file=options.output, flush=True)


if __name__ == "__main__":
    main()
