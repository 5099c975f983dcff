"""Shapes: every scheme, the edges of every likely tile, and what ``Linear`` lets through."""

from dataclasses import replace

import hypothesis
import torch
from hypothesis import strategies

from qbackends import LayerSpec

from ..bench import Bench, identical, rescaled, within
from ..catalog import check
from ..settings import poisoned, threads
from ..subject import DTYPES, SCHEMES, Subject, require, resized

_EDGES = [size + step for size in (8, 16, 32, 64, 128, 256, 512, 1024) for step in (-1, 0, 1)]
_SIZES = sorted({*range(1, 7), *_EDGES, 12, 24, 40, 48, 80, 96, 100, 104, 160, 192, 320, 384, 576})
_LONG = [768, 1000, 1536, 2048, 2049, 4096, 4304, 8192 + 64, 11008]
_WIDEST = 53248  # the MLP of Llama 3.1 405B, past a 16-bit index
_ROWS = [*range(1, 131), 191, 192, 193, 238, 255, 256, 257, 300, 383, 384, 511, 512, 513, 777]
_MANY_ROWS = [1000, 1023, 1024, 1025, 1537, 2047, 2048, 2049, 3000, 4096, 4097, 5003, 8193]

FOUNDING = {
    "GPT-NeoX": (238, [(5120, 15360), (5120, 20480), (20480, 5120)]),
    "GLM-4": (29, [(4096, 4608), (4096, 27392), (13696, 4096)]),
    "MOSS": (33, [(6144, 18432), (6144, 24576), (24576, 6144)]),
    "LLaMA-13B": (72, [(5120, 5120), (5120, 13824), (13824, 5120)]),
}
"""The models of the founding reports: rows, and (inputs, outputs) of their layers."""


def _try(subject: Subject, spec: LayerSpec, *counts: int) -> None:
    """Multiply batches of these sizes, if the backend accepts ``spec``."""
    if subject.accepts(spec):
        bench = Bench(subject, spec)
        x = bench.input(sum(counts))
        exact, bound = bench.expected(x)
        for part, *wanted in zip(*(t.split(list(counts)) for t in (x, exact, bound)), strict=True):
            within(bench.call(part), *wanted)


@check("shapes", kernel=True)
@poisoned()
def test_schemes(subject: Subject) -> None:
    """Each scheme in each dtype, with whole groups and with a partial last one."""
    formats = subject.formats()
    served = {(spec.scheme, spec.dtype) for spec in formats}
    for scheme in SCHEMES:
        for dtype in DTYPES:
            if (scheme, dtype) not in served:
                subject.accepts(LayerSpec(scheme, 256, 64, subject.device, dtype))
    for spec in subject.some(formats, 14):
        group = spec.scheme.group_size or 64
        whole = subject.near(spec, subject.pick(3, 2) * group, 32)
        _try(subject, whole, *subject.pick((1, 6, 70), (1,)))
        _try(subject, resized(whole, group + group // 2, whole.out_features), 3)


def _sweep(subject: Subject, inputs: list[int], outputs: list[int]) -> None:
    """Vary one size at a time from an accepted layer. The dtypes take turns."""
    bases = subject.families(dtypes=True)
    for turn, scheme in enumerate(dict.fromkeys(base.scheme for base in bases)):
        typed = [base for base in bases if base.scheme == scheme]
        sizes = [(k, 0) for k in inputs] + [(0, n) for n in outputs]
        for index, (k, n) in enumerate(sizes, turn):
            # The two commonest schemes get every dtype at every size.
            every = subject.pick(turn < 2 and not subject.variant, False, True)
            for base in typed if every else [typed[index % len(typed)]]:
                spec = resized(base, k or base.in_features, n or base.out_features)
                _try(subject, spec, *subject.pick((1, 5, 35), ((1, 5, 35)[index % 3],)))


@check("shapes", kernel=True)
@poisoned()
def test_inputs(subject: Subject) -> None:
    """Input widths on both sides of every power of two, and the odd ones of real models."""
    _sweep(subject, subject.pick(_SIZES + _LONG, [1, 7, 33, 100, 129, 192, 257]), [])
    for spec in subject.pick(subject.families(_WIDEST, 16, limit=2), []):
        _try(subject, spec, 1, 5)


@check("shapes", kernel=True)
@poisoned()
def test_outputs(subject: Subject) -> None:
    """Output counts likewise, and a head of more than 2**16 outputs."""
    _sweep(subject, [], subject.pick([*_SIZES, 2049, 4096], [1, 7, 33, 65, 100, 129]))
    for spec in subject.pick(subject.families(64, 2**16 + 257, limit=2), []):
        _try(subject, spec, 1, 5)


@check("shapes", kernel=True)
@poisoned()
def test_rows(subject: Subject) -> None:
    """Every small batch, and large ones: kernels change their method with the row count."""
    specs = subject.families(128, 32, limit=2, dtypes=True) + subject.families(128, 32)
    specs += subject.pick(subject.families(100, 37, limit=3), [])
    for turn, spec in enumerate(dict.fromkeys(specs)):
        many = _MANY_ROWS if turn < (1 if subject.variant else 6) else [1025, 4097]
        counts = subject.pick(_ROWS + many, [1, 2, 5, 17, 65, 257], _ROWS + _MANY_ROWS)
        if spec.in_features * spec.out_features > 2**18:
            counts = [count for count in counts if count < 10 or count % 32 == 1]
        if turn == 0:
            counts = [*counts, subject.pick(2**16 + 1 if spec.in_features <= 128 else 8191, 1025)]
        bench = Bench(subject, spec)
        pool = bench.input(max(counts) + 7)
        exact, bound = bench.expected(pool)
        for count in counts:
            part = slice(count % 7, count % 7 + count)
            within(bench.call(pool[part]), exact[part], bound[part])


@check("shapes", kernel=True)
@poisoned()
def test_prompts(subject: Subject) -> None:
    """All three sizes large at once, so that a kernel goes round each of its blocking loops."""
    for spec in subject.families(
        *subject.pick((1152, 1040), (320, 80)), limit=3 - 2 * subject.variant
    ):
        bench, period = Bench(subject, spec), 61
        pool, rows = bench.input(period), torch.arange(subject.pick(1031, 70)) % period
        exact, bound = bench.expected(pool)
        with threads(2):
            within(bench.call(pool[rows]), exact[rows], bound[rows])


@check("shapes", kernel=True)
@poisoned()
def test_alignment(subject: Subject) -> None:
    """A contiguous input need not start on a vector boundary."""
    for spec in subject.families(limit=3, dtypes=True):
        bench = Bench(subject, spec)
        for count, offset in subject.pick([(1, 1), (7, 3), (40, 2)], [(2, 1)]):
            x = bench.input(count)
            bench.compare(bench.call(x, f"{offset} values off alignment", offset), x)


@check("shapes")
def test_ranks_and_strides(subject: Subject) -> None:
    """The whole ``Linear``, with a bias: any rank, sliced, transposed, expanded and empty input."""
    for spec in subject.some(subject.families(limit=3, dtypes=True), 2):
        bench = Bench(subject, spec)
        k, n = spec.in_features, spec.out_features
        bias = bench.normal(1, width=n)[0] / 64
        layer, x = bench.linear(bias), bench.input(12)
        views = {
            "a vector": x[0],
            "rank 3": x.view(3, 4, k),
            "rank 4": x.view(2, 2, 3, k),
            "every other row": x[::2],
            "every other column": x.repeat_interleave(2, dim=1)[:, ::2],
            "a slice of wider rows": torch.cat([x, x], dim=1)[:, k:],
            "transposed": x.T.contiguous().T,
            "permuted": x.view(3, 4, k).transpose(0, 1),
            "expanded": x[:1].expand(5, k),
            "empty": x[:0],
            "empty in the middle": x.new_empty(2, 0, k),
        }
        for what, view in views.items():
            subject.case(f"{spec}, Linear, {what} {list(view.shape)}")
            before = view.clone()
            y = layer(view)
            require(y.shape == (*view.shape[:-1], n), f"the result has shape {list(y.shape)}")
            require(y.dtype == spec.dtype, f"the result is {y.dtype}")
            identical(view, before, "the input before the call")
            if view.numel():
                exact, bound = bench.expected(view.reshape(-1, k))
                exact = exact + bias.cpu()
                within(y.reshape(-1, n), exact, bound + exact.abs() * torch.finfo(y.dtype).eps)


@check("shapes")
def test_weight_layouts(subject: Subject) -> None:
    """The whole ``Linear`` on strided weight tensors, and on shuffled columns (act-order)."""
    for spec in subject.families(256, 32, limit=3):
        bench = Bench(subject, spec)
        plain, x = bench.weight, bench.input(3)
        strided = {name: t.T.contiguous().T for name, t in plain.tensors().items()}
        bench.weight = type(plain)(plain.scheme, plain.in_features, **strided)
        layer = bench.linear()
        subject.case(f"{spec}, Linear, transposed weight tensors")
        bench.compare(layer(x), x)

        perm = bench.normal(1)[0].float().argsort()
        decades = 10.0 ** (torch.arange(plain.scales.shape[1]) % 4 - 1)
        bench.weight = replace(rescaled(plain, decades), perm=perm)
        layer, x = bench.linear(), x[:, perm.argsort()]
        subject.case(f"{spec}, Linear, act-order")
        bench.compare(layer(x), x)


@check("shapes", kernel=True)
@poisoned()
def test_generated(subject: Subject) -> None:
    """Layers drawn by hypothesis, with the sizes and the group odd at once. A failure is shrunk."""
    formats = subject.families(dtypes=True)
    if not formats:
        return
    size = subject.pick(700, 150)
    sizes = strategies.integers(1, size) | strategies.integers(1, size // 16).map(lambda n: 16 * n)

    @hypothesis.seed(subject.seed)
    @hypothesis.settings(
        max_examples=subject.pick(50 if subject.variant else 150, 10, 2000),
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate, *subject.pick([hypothesis.Phase.shrink], [])],
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(
        strategies.sampled_from(formats) | strategies.sampled_from(subject.formats()),
        sizes,
        sizes,
        strategies.integers(1, size // 3),
        strategies.none() | strategies.sampled_from([8, 48, 96, 192, 512, 1024]) | sizes,
    )
    def draw(base: LayerSpec, k: int, n: int, count: int, group: int | None) -> None:
        if group and base.scheme.group_size and not (base.scheme.multipliers and 256 % group):
            regrouped = replace(base, scheme=replace(base.scheme, group_size=group))
            base = regrouped if subject.accepts(regrouped) else base
        spec = resized(base, k, n)
        _try(subject, spec if subject.accepts(spec) else subject.near(base, k, n), count)

    try:
        draw()
    except hypothesis.errors.Flaky as error:
        raise next(iter(getattr(error, "exceptions", ())), error) from None


@check("shapes")
def test_founding(subject: Subject) -> None:
    """The layers of the founding reports: each size whole in turn, or with --full both at once."""
    bases = subject.families(128, 32)[: subject.pick(2, 1)]
    for turn, base in enumerate(bases):
        for count, layers in FOUNDING.values():
            if subject.backend.interpreted:
                k, n = layers[0]
                _try(subject, subject.near(base, k // 16, n // 128), 1, count)
                continue
            for k, n in layers if subject.full or turn == 0 else layers[:1]:
                if subject.full or (turn == 0 and k == n):
                    with threads(2):
                        _try(subject, resized(base, k, n), 1, count)
                else:
                    _try(subject, resized(base, k, base.out_features), 1, count)
                    _try(subject, resized(base, base.in_features, n), 1, 3)
