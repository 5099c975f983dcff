"""Writes the performance page from page.md, and its plots and figures into a folder beside it."""

import json
from pathlib import Path
from string import Template

from qbackends.cli import diagnosis
from qbackends_cpu import CpuLinear

from . import plots, tables

SECTIONS = {
    "layer": ("test_rows",),
    "large": ("test_large",),
    "small": ("test_small::test_prompt", "test_small::test_decoding", "test_quality"),
    "experts": ("test_experts",),
    "callers": ("test_callers",),
    "compiled": ("test_compiled",),
}
PLACES = {"layer": "one layer", "large": "1.2B", "small": "SmolLM2", "callers": "SmolLM2"}
PAIRS = [
    ("qbackends int4", "llama.cpp Q4_0"),
    ("qbackends int8", "llama.cpp Q8_0"),
    ("qbackends int4", "torch int4, bf16"),
    ("qbackends int8", "torch int8, bf16"),
    ("qbackends int8", "bitsandbytes int8"),
    ("qbackends nf4", "bitsandbytes NF4"),
]


def setup():
    machine, versions = diagnosis.machine(), diagnosis.versions()
    libraries = ("python", "torch", "transformers", "bitsandbytes")
    return (
        f"{machine['cpu']}, {machine['cores']} cores, {machine['system']}. "
        f"Kernels: {CpuLinear.describe()}.\n"
        f"{', '.join(f'{name} {versions[name]}' for name in libraries if versions[name])}."
    )


def merged(path, records):
    """A run of some tests keeps the figures of the rest, if they came from the same set-up."""
    saved = json.loads(path.read_text()) if path.exists() else {}
    kept = saved["records"] if saved.get("setup") == setup() else {}
    path.write_text(json.dumps({"setup": setup(), "records": kept | records}, indent=1) + "\n")
    return kept | records


def losses(sections):
    """Each figure in which a rival beats the scheme of ours that is most like it."""
    rows = [
        [PLACES[section], column, *(f"{n}: {tables.number(values[n])}" for n in (ours, rival))]
        for section in ("layer", "large", "small")
        for column, values in tables.columns(sections[section]).items()
        for ours, rival in PAIRS
        if ours in values and rival in values and column != "perplexity"
        if (values[ours] < values[rival]) == ("tokens/s" in column)
    ]
    return tables.table(["where", "figure", "ours", "theirs"], rows)


def write(path, records):
    folder = path.with_suffix("")
    folder.mkdir(exist_ok=True)
    records = merged(folder / "figures.json", records)
    sections = {
        name: [record for test in tests for key, record in records.items() if test in key]
        for name, tests in SECTIONS.items()
    }
    parts = {"setup": setup(), "folder": folder.name, "losses": losses(sections)}
    for name, found in sections.items():
        notes = dict.fromkeys(note for record in found for note in record["notes"])
        body = tables.figures(found) if found else "Not measured."
        parts[name] = "\n\n".join([body, *notes])
    for name, plot in (("layer", plots.rows), ("large", plots.bars), ("small", plots.bars)):
        if sections[name]:
            plot(tables.columns(sections[name]), folder / f"{name}.svg")
    parts["targets"] = tables.targets(
        {"targets": [t | {"what": f"{PLACES[name]}, {t['what']}"} for t in record["targets"]]}
        for name in PLACES
        for record in sections[name]
    )
    path.write_text(Template(Path(__file__).with_suffix(".md").read_text()).substitute(parts))
