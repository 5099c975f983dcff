"""Writes the performance page from the template page.md and the figures of the CPU benchmarks.

The figures are stored, with their plots, in a folder beside the page. After an edit to the
template, ``python -m benchmarks.cpu.page`` writes the page again without running a benchmark.
"""

import json
from pathlib import Path
from string import Template

from . import tables

PAGE = Path(__file__).resolve().parents[2] / "docs/performance.md"
SECTIONS = {
    "layer": ("test_rows",),
    "chat": ("test_chat::test_chat", "test_beside_a_busy_process"),
    "server": ("test_server::test_clients",),
    "turns": ("test_next_turn",),
    "peers": ("test_peers",),
    "gguf": ("test_same_file",),
    "floats": ("test_small_floats",),
    "sampling": ("test_sampling",),
    "drafts": ("test_drafts",),
    "footprint": ("test_footprint",),
    "small": ("test_small::test_speed", "test_quality"),
    "experts": ("test_experts",),
    "compiled": ("test_compiled",),
    "budget_135m": ("test_budget::test_135m",),
    "budget_1_7b": ("test_budget::test_1_7b",),
    "budget_others": ("test_budget::test_other_families",),
    "budget_decoding": ("test_budget::test_decoding",),
}
_BY_COLUMN = ("chat", "server", "turns", "peers", "gguf")
PLACES = {
    "chat": "chat",
    "server": "the server",
    "turns": "the server",
    "peers": "other engines",
    "gguf": "GGUF",
    "floats": "FP8 and FP4",
    "sampling": "sampling",
    "footprint": "a new process",
    "small": "SmolLM2",
    "layer": "one layer",
    **dict.fromkeys(("budget_135m", "budget_1_7b", "budget_others", "budget_decoding"), "size"),
}
PAIRS = [
    ("qbackends int4", "llama.cpp Q4_0"),
    ("qbackends int8", "llama.cpp Q8_0"),
    ("qbackends serve", "llama-server"),
    ("qbackends int4", "ik_llama.cpp Q4_0"),
    ("qbackends int4", "mistral.rs 4-bit"),
    ("qbackends int4", "OpenVINO GenAI int4"),
    ("qbackends int4", "onnxruntime-genai int4"),
    ("qbackends int4", "torch int4, bf16"),
    ("qbackends int8", "torch int8, bf16"),
    ("qbackends int8", "bitsandbytes int8"),
    ("qbackends nf4", "bitsandbytes NF4"),
]


def write(path, records):
    """Store a run's ``records``, then draw the plots and write the page at ``path``."""
    from . import plots  # only a run needs matplotlib

    folder = path.with_suffix("")
    folder.mkdir(exist_ok=True)
    sections = by_section(store(folder / "figures.json", records))
    for name, plot in (("layer", plots.rows), ("chat", plots.ratios), ("small", plots.bars)):
        if sections[name]:
            plot(tables.columns(sections[name]), folder / f"{name}.svg")
    if scored := sections["budget_135m"] + sections["budget_1_7b"]:
        plots.quality(scored, folder / "size.svg")
    path.write_text(render(folder), encoding="utf-8")


def render(folder):
    """The page's text, from the template and the figures that are stored in ``folder``."""
    saved = json.loads((folder / "figures.json").read_text())
    sections = by_section(saved["records"])
    parts = saved["setups"] | {"folder": folder.name, "losses": losses(sections)}
    for name, found in sections.items():
        notes = dict.fromkeys(note for record in found for note in record["notes"])
        draw = tables.by_column if name in _BY_COLUMN else tables.figures
        body = draw(found) if found else "Not measured."
        parts[name] = "\n\n".join([body, *notes])
    parts["targets"] = tables.targets(
        {"targets": [t | {"what": f"{PLACES[name]}, {t['what']}"} for t in record["targets"]]}
        for name in PLACES
        for record in sections[name]
    )
    template = Path(__file__).with_suffix(".md").read_text(encoding="utf-8")
    return Template(template).substitute(parts)


def store(path, records):
    """Add ``records`` to the stored ones, and drop those that their new set-up would misdescribe.

    The size budgets have a set-up of their own, since they take hours and are run apart.
    """

    def part(name):
        return "budget_setup" if name.startswith("test_budget") else "setup"

    saved = json.loads(path.read_text()) if path.exists() else {"setups": {}, "records": {}}
    setups = saved["setups"] | dict.fromkeys(map(part, records), setup())
    same = [name for name in saved["setups"] if saved["setups"][name] == setups[name]]
    records = {k: v for k, v in saved["records"].items() if part(k) in same} | records
    path.write_text(json.dumps({"setups": setups, "records": records}, indent=1) + "\n")
    return records


def setup():
    """This machine and its library versions, as the page states them."""
    from qbackends.cli import diagnosis
    from qbackends_cpu import CpuLinear

    machine, versions = diagnosis.machine(), diagnosis.versions()
    libraries = ("python", "torch", "transformers", "bitsandbytes")
    return (
        f"{machine['cpu']}, {machine['cores']} cores, {machine['system']}. "
        f"Kernels: {CpuLinear.describe()}.\n"
        f"{', '.join(f'{name} {versions[name]}' for name in libraries if versions[name])}."
    )


def by_section(records):
    """The records that belong to each of the template's tables."""
    return {
        name: [record for test in tests for key, record in records.items() if test in key]
        for name, tests in SECTIONS.items()
    }


def losses(sections):
    """A table of the figures in which a rival beats the scheme of ours that is most like it."""
    rows = [
        [PLACES[section], column, ours, rival]
        for section in ("chat", "server", "peers", "small", "layer")
        for column, values in tables.columns(sections[section]).items()
        for ours, rival in PAIRS
        if ours in values and rival in values and column != "perplexity"
        if (values[ours] < values[rival]) == ("tokens/s" in column)
    ]
    return tables.table(["table", "column", "ours", "is beaten by"], rows)


if __name__ == "__main__":
    PAGE.write_text(render(PAGE.with_suffix("")), encoding="utf-8")
