"""The backend's decoder, if it has one: against the reference decoder, and against itself."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qbackends import QuantLinear, registry
from qbackends.decode import Part

from ..bench import identical
from ..catalog import check
from ..decoders import Builder, Stepper, accepted, decoder_of
from ..settings import threads
from ..subject import Subject, require

_EVERY_NORM = ("query_norm", "key_norm", "after_attention", "after_mlp")
FEATURES: dict[str, dict[str, Any]] = {
    "a plain model": {},
    "windows": {"windows": (7, 130), "rotaries": (None, 1), "kv_heads": 1, "activation": "relu"},
    "norms and a cap": {
        "norms": _EVERY_NORM,
        "norm": {"offset": 1},
        "attention_cap": 2.0,
        "activation": "gelu_tanh",
        "residual_scale": 0.5,
    },
    "a parallel block": {
        "norm": {"is_centered": True},
        "is_gated": False,
        "extras": True,
        "is_parallel": True,
        "interleaves_qkv": True,
        "kv_heads": 4,
        "rotary_width": 8,
        "activation": "gelu",
    },
    "odd sizes": {
        **{"hidden": 50, "inner": 75, "heads": 7, "kv_heads": 1, "head_width": 22},
        **{"rotary_width": 10, "rotates_neighbours": True, "norms": _EVERY_NORM},
    },
    "experts": {"experts": 5, "active_experts": 2},
    "normalized experts": {"experts": 4, "active_experts": 3, "normalizes_experts": True},
}
EXACT, ROUNDED = 0.006, 0.1
"""The relative error of a row: with a 16-bit cache alone, and with inputs rounded as well."""


def _has_decoder(backend: type[QuantLinear]) -> bool:
    decoder = registry.discover().decoders.get(backend.name)
    return decoder is not None and decoder.automatic


def _models(subject: Subject, *names: str, **sizes: Any) -> Iterator[tuple[Stepper, Builder]]:
    for name in names:
        for base in subject.families(limit=1):
            if found := accepted(subject, base, True, **FEATURES[name] | sizes):
                subject.case(f"the decoder, on {name}", 4)
                yield found


def _close(found: Tensor, wanted: Tensor, builder: Builder, what: str) -> None:
    is_exact = builder.floats and builder.base.dtype == torch.float32
    errors = (found - wanted).norm(dim=-1) / wanted.norm(dim=-1)
    limit, worst = EXACT if is_exact else ROUNDED, float(errors.max())
    if "experts" in builder.subject.current:  # a near tie may send a token to another expert
        worst = float(errors.quantile(0.9))
    require(worst <= limit, f"{what} are {worst:.2%} from the reference's; {limit:.1%} is allowed")


def _agrees(ours: Stepper, builder: Builder, sizes: tuple[int, ...]) -> None:
    twin = Stepper(registry.discover().decoders["reference"], ours.spec)
    x = builder.normal(sum(sizes), len(ours.spec.norm.weight))
    (past, found), (their_past, wanted) = ours.feed(x, sizes), twin.feed(x, sizes)
    width = x.shape[1]
    _close(found[:, :width], wanted[:, :width], builder, "the hidden states")
    heads = torch.stack([twin.decoder.project(ours.spec.head, row) for row in found[:, :width]])  # type: ignore[attr-defined]
    _close(found[:, width:], heads, builder, "the logits")
    for block in range(len(ours.spec.blocks)):
        held, theirs = (torch.stack(each.read(block, 0, len(x))) for each in (past, their_past))
        _close(held, theirs, builder, f"the keys and values of block {block}")


@check("generation", when=_has_decoder)
def test_decoder_features(subject: Subject) -> None:
    """Every field of a spec has its meaning, in a prompt and in single steps, past 128 tokens."""
    for ours, builder in _models(subject, *FEATURES):
        _agrees(ours, builder, (137, 1, 3))


@check("generation", when=_has_decoder)
def test_decoder_schemes(subject: Subject) -> None:
    """Each kind of scheme and each dtype, with and without biases and act-order."""
    for turn, base in enumerate(subject.families(dtypes=True)):
        if found := accepted(subject, base, False, extras=bool(turn % 2)):
            subject.case(f"the decoder, on {base.scheme} in {base.dtype}", 4)
            _agrees(*found, (9, 1))


@check("generation", when=_has_decoder)
def test_decoder_same_bits(subject: Subject) -> None:
    """A row's result is the same in any chunks, in any batch and on any number of threads."""
    for name in ("a plain model", "windows", "experts"):
        options = FEATURES[name] | {"hidden": 256, "inner": 128 if name == "experts" else 1152}
        for base in subject.families(limit=2)[-1:]:
            if not (found := accepted(subject, base, False, **options)):
                continue
            ours, builder = found
            x, other = builder.normal(270, 256), builder.normal(40, 256)
            subject.case(f"the decoder, on {name}", 4)
            _, wanted = ours.feed(x, [270])
            for count, sizes in ((1, (127, 1, 1, 130, 5, 6)), (3, (2, 260, 1, 1, 2, 4))):
                with threads(count):
                    identical(ours.feed(x, sizes)[1], wanted, f"one run, not {sizes} on {count}")
            (past, _), (their_past, theirs) = ours.feed(x[:265], [265]), ours.feed(other, [40])
            runs = [ours.run(other[:30], kept=2), ours.run(x[265:266], past, 265)]
            runs += [ours.run(other[:3], kept=0), ours.run(other[39:], their_past, 39)]
            with threads(2):
                together = torch.cat([result for _, result in ours.step(*runs)])
            alone = torch.cat([theirs[28:30], wanted[265:266], theirs[39:]])
            identical(together, alone, "each run alone")


@check("generation", when=_has_decoder)
def test_decoder_cache(subject: Subject) -> None:
    """A cache never changes, and can be cropped, continued twice, read and built again."""
    for ours, builder in _models(subject, "a plain model", "windows"):
        x, other = builder.normal(270, 64), builder.normal(3, 64)
        whole, wanted = ours.feed(x, [270])
        past, _ = ours.feed(x[:260], [260])
        ((longer, _),) = ours.step(ours.run(x[260:265], past, 260))
        for start, cached in ((past, 260), (past, 128), (longer, 262), (whole, 100)):
            ours.step(ours.run(other, start, cached))
        for start, cached in ((longer, 265), (past, 260), (whole, 256), (whole, 101)):
            ((_, found),) = ours.step(ours.run(x[cached:], start, cached))
            identical(found, wanted[cached:], f"it was before other runs went on from {cached}")
        trimmed, found = ours.feed(x[:268], [200, 67, 1], keeps_past=False)
        identical(found, wanted[:268], "it is when the past is kept")
        starts = [268 - min(268, (block.window or 269) - 1) for block in ours.spec.blocks]
        blocks = [trimmed.read(index, start, 268) for index, start in enumerate(starts)]
        ((_, found),) = ours.step(ours.run(x[268:], ours.decoder.key_values(blocks, 268), 268))
        identical(found, wanted[268:], "it is from the cache that these keys were read from")


@check("generation", when=_has_decoder)
def test_decoder_range(subject: Subject) -> None:
    """Keys and values outside float16's range are kept, and NaN stays in its own sequence."""
    for ours, builder in _models(subject, "a plain model"):
        x = builder.normal(20, 64)
        _, wanted = ours.feed(x, [20])
        for gain in (2.0**22, 2.0**-22) if builder.floats else ():
            blocks = [
                replace(
                    block,
                    qkv=_scaled(block.qkv, 1 / gain, gain, gain),
                    out=_scaled(block.out, 1 / gain),
                )
                for block in ours.spec.blocks
            ]
            scaled = Stepper(decoder_of(subject), replace(ours.spec, blocks=tuple(blocks)))
            found = scaled.feed(x, [19, 1])[1]
            _close(found[:, :64], wanted[:, :64], builder, f"with a cache {gain:g} times, the rows")
        spoiled = x.clone()
        spoiled[12, 3] = torch.inf
        (_, bad), (_, good) = ours.step(ours.run(spoiled), ours.run(x))
        identical(good, wanted, "it is without a neighbour that holds inf")
        identical(bad[:12], wanted[:12], "it is without a later token that holds inf")
        require(
            bad[12:].isnan().any(dim=1).all(), "a token that attends to NaN got a finite result"
        )


def _scaled(parts: tuple[Part, ...], *gains: float) -> tuple[Part, ...]:
    matrices: list[Any] = [part.matrix for part in parts]
    return tuple(Part(matrix * gain) for matrix, gain in zip(matrices, gains, strict=True))
