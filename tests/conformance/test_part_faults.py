"""Each fault planted in a format or a method fails the check that is meant for it."""

from dataclasses import replace

import pytest
import torch

from qbackends import QuantWeight, Scheme, registry
from qbackends.checkpoints.checkpoint import Checkpoint
from qbackends.formats import WritableFormat, take, take_scales
from qbackends.methods import Method, rtn
from qbackends_conformance.catalog import checks_of

INT8 = Scheme(8)


class Bytes(WritableFormat):
    name, marks, row_tensors = "bytes", ("codes", "steps"), ("codes",)

    def layer_refusal(self, layer):
        return "use plain int8" if layer.scheme != INT8 or layer.act_order else None

    def encode(self, weight):
        return {"codes": weight.codes(), "steps": weight.scales}

    def decode(self, tensors, settings, in_features):
        codes = take(tensors, "codes", (torch.uint8,), None, in_features)
        return QuantWeight.from_codes(INT8, codes, take_scales(tensors, "steps", len(codes), 1))


class RoundsScales(Bytes):
    def encode(self, weight):
        return super().encode(replace(weight, scales=weight.scales.half()))


class DropsSigns(Bytes):
    def encode(self, weight):
        return super().encode(replace(weight, scales=weight.scales.abs()))


class TakesActOrder(Bytes):
    def layer_refusal(self, layer):
        return super().layer_refusal(replace(layer, act_order=False))


class RefusesTooLate(Bytes):
    def encode(self, weight):
        assert weight.in_features % 4 == 0
        return super().encode(weight)


class EditsItsInput(Bytes):
    def encode(self, weight):
        tensors = super().encode(replace(weight, scales=weight.scales.clone()))
        weight.scales.zero_()
        return tensors


class HidesATensor(Bytes):
    marks = ("codes",)


class Mislabels(Bytes):
    def describe(self, contents):
        return {"quant_method": "awq"}


class FillsWhatIsMissing(Bytes):
    def decode(self, tensors, settings, in_features):
        return super().decode({"steps": torch.ones(64, 1), **tensors}, settings, in_features)


class RaisesKeyError(Bytes):
    def decode(self, tensors, settings, in_features):
        return super().decode({key: tensors[key] for key in self.marks}, settings, in_features)


class HidesNan(Bytes):
    def decode(self, tensors, settings, in_features):
        return super().decode(
            {k: t.nan_to_num() for k, t in tensors.items()}, settings, in_features
        )


class ReadsEveryLayerAsTheFirst(Bytes):
    def decode(self, tensors, settings, in_features):
        weight = super().decode(tensors, settings, in_features)
        return replace(weight, scales=weight.scales * (1 + ("down" in settings.layer)))


class Rounds(Method):
    name = "rounds"

    def decline(self, scheme):
        return None if str(scheme) in ("int8", "int4-g64") else "use int8 or int4-g64"

    def quantize(self, weight, scheme, statistics):
        return rtn.quantize(self.edit(weight, statistics), scheme)

    def edit(self, weight, statistics):
        return weight


class Shrinks(Rounds):
    def edit(self, weight, statistics):
        return 0.9 * weight


class GivesAnotherScheme(Rounds):
    def quantize(self, weight, scheme, statistics):
        return rtn.quantize(weight, INT8)


class WritesToTheWeight(Rounds):
    def edit(self, weight, statistics):
        return weight.neg_().neg()


class DividesByZero(Rounds):
    def edit(self, weight, statistics):
        size = weight.norm(dim=1, keepdim=True)
        return weight / size * size


class NeedsARegularHessian(Rounds):
    needs_data = True

    def edit(self, weight, statistics):
        torch.linalg.cholesky(statistics.gram)
        return weight


class DampsInPlace(Rounds):
    needs_data = True

    def edit(self, weight, statistics):
        statistics.gram.diagonal().add_(1)
        return weight


class ExpectsNoStatistics(Rounds):
    def decline(self, scheme):
        return None

    def edit(self, weight, statistics):
        return weight if statistics is None else weight @ statistics.hessian().matrix


class Dithers(Rounds):
    def edit(self, weight, statistics):
        return weight + 1e-3 * torch.randn_like(weight)


class Remembers(Rounds):
    top = 0

    def edit(self, weight, statistics):
        self.top = max(self.top, weight.max())
        return weight + 1e-3 * self.top


class LooksAtAllRows(Rounds):
    def edit(self, weight, statistics):
        return weight.clamp(max=0.9 * weight.max())


FAULTS = {
    "format/round-trip": [RoundsScales, EditsItsInput, HidesATensor, Mislabels],
    "format/refusals": [DropsSigns, TakesActOrder, RefusesTooLate],
    "format/damage": [FillsWhatIsMissing, RaisesKeyError, HidesNan],
    "format/whole-model": [ReadsEveryLayerAsTheFirst],
    "method/accuracy": [
        Shrinks,
        GivesAnotherScheme,
        WritesToTheWeight,
        DampsInPlace,
        ExpectsNoStatistics,
    ],
    "method/degenerate": [DividesByZero, NeedsARegularHessian],
    "method/repeats": [Dithers, Remembers],
    "method/rows-apart": [LooksAtAllRows],
}


@pytest.fixture
def installed(monkeypatch):
    def install(kind):
        found, part = registry.discover(), kind()
        monkeypatch.setitem(
            found.methods if isinstance(part, Method) else found.formats, part.name, part
        )
        return part

    return install


@pytest.mark.parametrize(("name", "kind"), [(n, kind) for n in FAULTS for kind in FAULTS[n]])
def test_a_fault_is_caught(run_check, installed, name, kind):
    result = run_check(installed(kind), name)
    assert result.status == "failed"
    assert not any(slip in result.message for slip in ("NameError", "TypeError")), result.message


@pytest.mark.parametrize("name", FAULTS)
def test_without_a_fault_the_same_check_passes(run_check, installed, name):
    result = run_check(installed(Bytes if name.startswith("format") else Rounds), name)
    assert (result.status, result.message) == ("passed", "")


@pytest.mark.parametrize("kind", ["format", "method"])
def test_the_built_in_ones_pass(run_check, kind, request):
    folder = request.config.rootpath / "tests/formats/samples"
    samples = {c.parent: Checkpoint(c.parent).format for c in folder.glob("*/config.json")}
    statuses = set()
    for part in getattr(registry.discover(), f"{kind}s").values():
        for name in checks_of(part, kind):
            result = run_check(part, name, samples=[p for p, f in samples.items() if f is part])
            assert result.status in ("passed", "skipped"), f"{part.name} {name}: {result.message}"
            statuses.add((name, result.status))
    assert all((name, "passed") in statuses for name, _ in statuses)


def test_a_sample_that_a_format_does_not_recognize_fails_it(run_check, installed, request):
    sample = request.config.rootpath / "tests/formats/samples/llmcompressor-w4a16"
    result = run_check(installed(Bytes), "format/samples", samples=[sample])
    assert (result.status, result.message.split()[-1]) == ("failed", "compressed-tensors")
