"""What ``report`` prints and suggests, and the count of a quantized model's parameters."""

import copy
import gc
import pickle
import re
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import qbackends
from helpers import tiny
from qbackends.reporting import LayerReport, Report

SCHEMES = ["int3-g32", "int4-g32", "int4-g64", "int5-g32", "int6-g32", "int8"]


def table(report):
    """The cells of each row in the printed table of layers."""
    lines = str(report).split("\n\n")[1].splitlines()[1:]
    return [re.split(r"  +", line) for line in lines if not line.startswith("[")]


def test_the_summary_comes_first_and_blocks_are_folded():
    model = qbackends.apply(tiny(num_hidden_layers=12), "int4-g32", skip="layers.3.mlp.up_proj")
    report = qbackends.report(model)
    lines, rows = str(report).splitlines(), {row[0]: row[1:] for row in table(report)}
    assert lines[:3] == [
        report.summary(),
        f"Parameters: {tiny(num_hidden_layers=12).num_parameters():,}.",
        f"Decoding: {report.decoding}.",
    ]
    assert (len(report.layers), len(rows)) == (12 * 7 + 2, 7 + 3)
    assert rows["model.layers.{0-11}.mlp.down_proj"][:3] == ["12", "int4-g32", "cpu"]
    assert rows["model.layers.{0-2,4-11}.mlp.up_proj"][0] == "11"
    assert rows["model.layers.3.mlp.up_proj"][-1] == "skip='layers.3.mlp.up_proj'"
    assert lines[-1] == f"Next: {report.next_step}"


@given(
    st.dictionaries(
        st.tuples(st.integers(0, 40), st.integers(0, 3), st.sampled_from(["up", "down"])),
        st.tuples(st.sampled_from(SCHEMES), st.sampled_from("ab"), st.integers(0, 9)),
        min_size=1,
        max_size=80,
    )
)
def test_any_mix_of_schemes_stays_short_and_no_layer_is_lost(layers):
    rows = [
        LayerReport("h.{}.experts.{}.{}".format(*place), scheme, backend, f"reason {why}", 1024)
        for place, (scheme, backend, why) in layers.items()
    ]
    printed = table(Report(tuple(rows), 1, 1))
    assert len(printed) == len({(row.name.split(".")[-1], row.backend) for row in rows})
    assert sum(int(row[1]) for row in printed) == len(rows)
    for name, count, schemes, backend, size, _ in printed:
        assert size == f"{count}.0 KiB"
        if ", " in schemes:
            assert sum(int(part.split()[0]) for part in schemes.split(", ")) == int(count)
        if "*" not in name:
            _, blocks, _, experts, kind = name.split(".")
            named = {(b, e, kind) for b in indices(blocks) for e in indices(experts)}
            assert named == {p for p, row in layers.items() if (p[2], row[1]) == (kind, backend)}


def indices(text):
    runs = (part.split("-") for part in text.strip("{}").split(","))
    return [index for run in runs for index in range(int(run[0]), int(run[-1]) + 1)]


def test_a_long_reason_is_printed_once():
    reason = "triton declined: " + "it needs a card. " * 5
    rows = tuple(LayerReport(name, "int8", "cpu", reason, 1) for name in ("q", "k", "v"))
    assert str(Report(rows, 1, 1)).count(reason) == 1


def test_the_largest_float_tensors_are_listed_without_the_scales():
    model = qbackends.apply(tiny(), "int4-g32")
    report = qbackends.report(model)
    assert report.float_tensors[0] == (
        "model.embed_tokens.weight",
        model.model.embed_tokens.weight.nbytes,
    )
    quantized = sum(row.nbytes for row in report.layers if row.scheme)
    assert sum(size for _, size in report.float_tensors) == report.nbytes - quantized
    assert "model.layers.{0-1}.input_layernorm.weight" in str(report)


def test_following_each_suggestion_shrinks_the_model():
    model = tiny(vocab_size=2000)
    assert "apply(model)" in qbackends.report(model).next_step
    qbackends.apply(model, "int4-g32", head=None)
    for option in ("head", "embedding"):
        before = qbackends.report(model)
        call = re.search(rf"qbackends\.apply\(model, {option}=.*\)", before.next_step)[0]
        assert qbackends.report(eval(call)).nbytes < 0.7 * before.nbytes
    assert f"size={qbackends.report(model).nbytes}," in qbackends.report(model).next_step
    assert qbackends.report(nn.Conv2d(3, 3, 3)).next_step is None


def test_a_model_with_chosen_widths_is_to_be_measured():
    schemes = iter(SCHEMES * 3)
    model = qbackends.apply(tiny(tie_word_embeddings=True), lambda *_: next(schemes))
    assert "evaluate" in qbackends.report(model).next_step


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("llama", {"tie_word_embeddings": True}), ("gpt2", {}), ("mixtral", {})],
)
def test_parameters_are_counted_as_in_the_float_model(family, settings, tmp_path):
    def counts(model):
        whole = model.num_parameters(), model.num_parameters(exclude_embeddings=True)
        return *whole, model.base_model.num_parameters(), qbackends.report(model).parameters

    model = tiny(family, **settings)
    expected = counts(model)
    assert expected[0] == expected[-1] == sum(p.numel() for p in model.parameters())
    assert counts(qbackends.apply(model, "int4-g32", embedding="int8")) == expected
    assert model.num_parameters(True) == sum(p.numel() for p in model.parameters())
    qbackends.save(model, tmp_path, "qbackends")
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), qbackends.load(tmp_path)
    assert [counts(twin) for twin in twins] == [expected] * 3
    assert counts(qbackends.dequantize(model)) == expected
    assert "num_parameters" not in vars(model)


def test_the_count_follows_its_own_model_and_does_not_keep_it_alive():
    model = qbackends.apply(tiny())
    twin, before = copy.deepcopy(model), model.num_parameters()
    twin.extra = nn.Parameter(torch.zeros(5))
    assert (model.num_parameters(), twin.num_parameters()) == (before, before + 5)
    gc.disable()
    try:
        layer = weakref.ref(twin.lm_head)
        del twin
        assert layer() is None
    finally:
        gc.enable()
