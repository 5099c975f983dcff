"""Formats: what one accepts comes back exactly, and damage never passes for a weight."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import Tensor

import qbackends
from qbackends import LayerSpec, QuantWeight, Scheme, samples
from qbackends.checkpoints.checkpoint import Checkpoint
from qbackends.formats import Contents, LayerInfo, Settings, WritableFormat, registry
from qbackends.methods import rtn
from qbackends.weight import restate

from .. import tiny
from ..bench import copied, identical, same, variations
from ..catalog import check
from ..subject import SCHEMES, Part, require

_NAME = "model.layers.0.mlp.up_proj"
Stored = tuple[dict[str, Tensor], Settings]


def _writes(format: object) -> bool:
    return isinstance(format, WritableFormat)


def _rounded(subject: Part, scheme: Scheme, inputs: int = 512, outputs: int = 64) -> QuantWeight:
    return rtn.quantize(subject.normal(outputs, inputs) / 16, scheme)


def _stored(subject: Part, weight: QuantWeight, what: str = "") -> Stored | None:
    """The tensors and settings that a file would hold, or None if the format refuses."""
    format, sizes = subject.part, (weight.in_features, weight.out_features)
    subject.doing(", ".join(filter(None, [repr(weight), what])))
    layer = LayerInfo(_NAME, _NAME, weight.scheme, *sizes, lambda: weight, weight.perm is not None)
    contents = Contents((layer,))
    if not subject.takes(registry.refusal(format, contents)):
        return None
    subject.case(subject.current)
    given = copied(restated := restate(weight, format.common_scheme(contents) or weight.scheme))
    tensors = format.encode(given)
    for name, tensor in restated.tensors().items():
        require(same(tensor, getattr(given, name)), f"encode wrote to weight.{name}")
    strays = tensors.keys() - {*format.marks, *format.shares}
    require(not strays, f"encode gave {sorted(strays)}, which are not in marks or shares")
    file = safetensors.torch.save({name: t.contiguous().clone() for name, t in tensors.items()})
    values = json.loads(json.dumps(format.describe(contents)))
    return safetensors.torch.load(file), format.translate(Settings(values, layer=_NAME))


def _round_trip(subject: Part, weight: QuantWeight, what: str = "") -> None:
    if (stored := _stored(subject, weight, what)) is None:
        return
    format, (tensors, settings), notes = subject.part, stored, list[str]()
    settings = replace(settings, note=notes.append)
    format.check(settings)
    named = {f"{_NAME}.{name}": tensor for name, tensor in tensors.items()}
    require(registry.labelled(settings) is format, "describe does not give its own quant_method")
    require(registry.detect(named, settings) is format, "its tensors pass for another format's")
    back = format.decode(tensors, settings, weight.in_features)
    identical(back.dequantize(), weight.dequantize(), "the weight that it accepted")
    require(not notes, f"it took its own tensors for damaged: {notes}")
    rows = [len(tensors[name]) for name in format.row_tensors if name in tensors]
    outputs = rows[0] if rows else format.outputs(tensors)
    require(
        outputs in (None, weight.out_features), f"outputs or row_tensors gave {outputs} outputs"
    )


@check("format", when=_writes)
def test_round_trip(subject: Part) -> None:
    """Ordinary weights in every scheme."""
    for scheme in SCHEMES:
        _round_trip(subject, _rounded(subject, scheme))


@check("format", when=_writes)
def test_refusals(subject: Part) -> None:
    """Odd sizes, act-order and unusual scales are each refused, or else held exactly."""
    for scheme in SCHEMES:
        for sizes in ((100, 37), (96, 8), (33, 64), (256, 3), (1, 1)):
            _round_trip(subject, _rounded(subject, scheme, *sizes))
        spec = LayerSpec(scheme, 256, 32, subject.device, torch.float32)
        weight = samples.random_weight(spec, subject.seed)
        shuffled = replace(weight, perm=subject.normal(256).argsort())
        for what, unusual in (variations(weight, spec) | {"shuffled": shuffled}).items():
            _round_trip(subject, unusual, what)


def _damaged(tensors: dict[str, Tensor]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    for name, tensor in tensors.items():
        yield f"without '{name}'", {key: t for key, t in tensors.items() if key != name}
        spoiled = {"cut short": tensor[:-1], "narrower": tensor[..., :-1]} if tensor.ndim else {}
        if tensor.dtype in (torch.float32, torch.float16, torch.bfloat16):
            spoiled["holding NaN"] = torch.full_like(tensor, torch.nan)
        elif tensor.numel() > 64:
            spoiled["cast to floats"] = tensor.float()
        yield from ((f"with '{name}' {how}", tensors | {name: t}) for how, t in spoiled.items())


def _survives_damage(subject: Part, stored: Stored, weight: QuantWeight) -> None:
    """Each kind of damage raises our error, is noted, or leaves the weight as it was."""
    for what, tensors in _damaged(stored[0]):
        subject.case(f"{weight!r}, {what}")
        notes: list[str] = []
        try:
            back = subject.part.decode(
                tensors, replace(stored[1], note=notes.append), weight.in_features
            )
            back.check_values()
        except qbackends.Error:
            continue
        # The core compares a layer's sizes with the model's.
        fits = (back.out_features, back.in_features) == (weight.out_features, weight.in_features)
        is_other = fits and not torch.equal(back.dequantize(), weight.dequantize())
        require(notes or not is_other, "decode gave another weight, and raised no CheckpointError")


@check("format", when=_writes)
def test_damage(subject: Part) -> None:
    """Missing, cut, retyped and NaN tensors."""
    for scheme in SCHEMES:
        if stored := _stored(subject, weight := _rounded(subject, scheme, 1280)):
            _survives_damage(subject, stored, weight)


@check("format", when=_writes)
def test_whole_model(subject: Part) -> None:
    """A tiny Llama is saved and opened again, in the first scheme that the format accepts."""
    format, ids = subject.part, torch.arange(7)[None]
    accepted = (s for s in SCHEMES if _stored(subject, _rounded(subject, s, 256, 128)))
    if (scheme := next(accepted, None)) is None:
        return
    subject.case(f"a Llama in {scheme}", 8)
    model = qbackends.apply(tiny.build("llama", 256, 1), scheme, head=None, backend="reference")
    with tempfile.TemporaryDirectory() as folder:
        qbackends.save(model, folder, format.name)
        require(Checkpoint(folder).format is format, "the folder passes for another format")
        reopened = qbackends.load(folder, backend="reference")
    identical(reopened(ids).logits, model(ids).logits, "the logits before it was saved")


@check("format")
def test_samples(subject: Part) -> None:
    """Checkpoints that the format's own tool wrote: each opens, and its damage is noticed."""
    if not subject.samples:
        pytest.skip("name a checkpoint in this format with --sample, or pytest's --quant-sample")
    others = []
    for path in map(Path, subject.samples):
        subject.doing(str(path), 4)
        others.append(((checkpoint := Checkpoint(path)).format or registry.UNQUANTIZED).name)
        if checkpoint.format is subject.part:
            subject.case(f"loading {path}", 10)
            loaded = qbackends.load(path, backend="reference").named_modules()
            widths = {name: m.in_features for name, m in loaded if isinstance(m, qbackends.Linear)}
            layer = next(iter(checkpoint.layers.values()))
            weight = layer.decode(widths.get(layer.name))
            _survives_damage(subject, (dict(layer), layer.settings), weight)
    require(subject.cases, f"no sample has its marks: they were taken for {', '.join(others)}")
