"""Each fault planted in a decoder fails the check that is meant for it."""

from dataclasses import replace

import pytest
import torch

from qbackends import registry
from qbackends_cpu import CpuLinear
from qbackends_cpu.decoder import CpuDecoder
from qbackends_cpu.pages import Pages


def misreads(**fields):
    """A decoder that gets some fields of the spec, or of every block, wrong."""

    class Misreads(CpuDecoder):
        def __init__(self, spec):
            if hasattr(spec, next(iter(fields))):
                super().__init__(replace(spec, **fields))
            else:
                edits = [{k: edit(b) for k, edit in fields.items()} for b in spec.blocks]
                blocks = (replace(b, **edit) for b, edit in zip(spec.blocks, edits, strict=True))
                super().__init__(replace(spec, blocks=tuple(blocks)))

    return Misreads


class RotatesFromZero(CpuDecoder):
    def step(self, runs, logits):
        return super().step([run._replace(position=run.cached) for run in runs], logits)


class ScalesByTheBatch(CpuDecoder):
    def step(self, runs, logits):
        pasts, hidden, scores = super().step(runs, logits)
        return pasts, hidden * (1 + 2**-22 * (len(runs) > 1)), scores


class DependsOnThreads(CpuDecoder):
    def step(self, runs, logits):
        pasts, hidden, scores = super().step(runs, logits)
        return pasts, hidden * (1 + 2**-22 * (torch.get_num_threads() > 2)), scores


class WritesIntoSharedPages(CpuDecoder):
    def step(self, runs, logits):
        for run in runs:
            for pages in run.past.lists if run.past and run.cached % 128 else ():
                pages[run.cached // 128].filled = run.cached % 128
        return super().step(runs, logits)


class CachesPlainHalves(CpuDecoder):
    def step(self, runs, logits):
        def squeezed(past):
            pairs = [past.read(i, 0, past.length) for i in range(len(self.spec.blocks))]
            return self.key_values([(k.half(), v.half()) for k, v in pairs], past.length)

        pasts, hidden, scores = super().step(runs, logits)
        return list(map(squeezed, pasts)), hidden, scores


class HidesNan(CpuDecoder):
    def step(self, runs, logits):
        return super().step([run._replace(x=run.x.nan_to_num(0, 0)) for run in runs], logits)


class SwapsKeysAndValuesWhenBuilding(CpuDecoder):
    def key_values(self, blocks, length):
        return Pages.of(self._empty.geometry, [pair[::-1] for pair in blocks], length)


FAULTS = {
    "a window one too wide": ("features", misreads(window=lambda b: b.window and b.window + 1)),
    "no cap": ("features", misreads(attention_cap=0)),
    "one activation": ("features", misreads(activation="silu")),
    "experts always normalized": ("features", misreads(normalizes_experts=True)),
    "one rotary table": ("features", misreads(rotary=lambda b: 0)),
    "a scale 2% off": ("features", misreads(scaling=lambda b: b.scaling * 1.02)),
    "no position": ("features", RotatesFromZero),
    "no act-order": ("schemes", misreads(out=lambda b: (replace(b.out[0], perm=None),))),
    "batch": ("same-bits", ScalesByTheBatch),
    "threads": ("same-bits", DependsOnThreads),
    "shared pages": ("cache", WritesIntoSharedPages),
    "building": ("cache", SwapsKeysAndValuesWhenBuilding),
    "overflow": ("range", CachesPlainHalves),
    "hidden NaN": ("range", HidesNan),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught(run_check, monkeypatch, fault):
    name, decoder = FAULTS[fault]
    monkeypatch.setitem(registry.discover().decoders, "cpu", decoder)
    result = run_check(CpuLinear, f"generation/decoder-{name}")
    assert result.status == "failed"
    assert "raised" not in result.message


@pytest.mark.parametrize("name", sorted({name for name, _ in FAULTS.values()}))
def test_without_a_fault_the_same_check_passes(run_check, name):
    result = run_check(CpuLinear, f"generation/decoder-{name}")
    assert (result.status, result.message) == ("passed", "")
