"""Tolerance: inputs and weights chosen to find a kernel's arithmetic limits."""

from collections.abc import Iterator

import torch

from qbackends import samples

from ..bench import Bench, filled, variations, within
from ..catalog import check
from ..subject import DTYPES, Subject, require


def _benches(subject: Subject, inputs: int = 256, outputs: int = 32) -> Iterator[Bench]:
    """Each kind of scheme in each dtype."""
    for spec in subject.some(subject.families(inputs, outputs, dtypes=True), 3):
        yield Bench(subject, spec)


def _counts(subject: Subject) -> tuple[int, ...]:
    """A batch size from each of the regimes that kernels tend to have."""
    return subject.pick((1, 9, 150), (3,))


@check("tolerance", kernel=True)
def test_random_inputs(subject: Subject) -> None:
    """Normal inputs; inputs that 8 bits hold; rows and blocks of very different sizes."""
    for bench in _benches(subject, 512, 64):
        for count in _counts(subject):
            x = bench.normal(count)
            bench.verify(x, "normal input", wide=True)
            bench.verify(bench.exact(count), "input that 8 bits hold exactly")
            by_row = 8.0 ** -(torch.arange(count, device=x.device) % 4)
            bench.verify(x * by_row.unsqueeze(1).to(x.dtype), "rows of unlike sizes", wide=True)
            by_block = 2.0 ** -(torch.arange(x.shape[1], device=x.device) // 32 % 3)
            bench.verify(x * by_block.to(x.dtype), "blocks of unlike sizes", wide=True)
            bench.verify(-bench.input(count).abs(), "no positive input")


@check("tolerance", kernel=True)
def test_gain(subject: Subject) -> None:
    """Rounding errors average out over thousands of results. A wrong factor or a floor does not."""
    for bench in _benches(subject, 128, 256):
        # Room for one constant rounded to the dtype, and for the noise of 8-bit inputs.
        allowed = 0.75 * torch.finfo(bench.spec.dtype).eps + 2.0**-13
        allowed += 2.0**-9 if subject.backend.activation_bits else 0
        for count in subject.pick((1, 9, 150), (16,)):
            x = bench.normal(-(-16 // count) * count)
            y = torch.cat([bench.call(part).clone() for part in x.split(count)]).cpu().double()
            exact = bench.expected(x)[0]
            error = float((y * exact).sum() / exact.square().sum()) - 1
            require(
                abs(error) <= allowed,
                f"the results are {error:+.3%} off on average, and {allowed:.3%} is allowed",
            )


@check("tolerance", kernel=True)
def test_mixed_dtypes(subject: Subject) -> None:
    """A backend that declares ``mixed_dtypes`` takes each dtype, whichever it was built for."""
    for bench in _benches(subject):
        for dtype in DTYPES if subject.backend.mixed_dtypes else [bench.spec.dtype]:
            bench.verify(bench.input(3).to(dtype), f"{dtype} input")


@check("tolerance", kernel=True)
def test_one_hot(subject: Subject) -> None:
    """The identity as input gives back each weight singly, so one misread code shows."""
    for bench in _benches(subject, subject.pick(256, 64)):
        spec = bench.spec
        eye = torch.eye(spec.in_features, device=spec.device, dtype=spec.dtype) * (127 / 1024)
        bench.verify(eye[:1024], "identity input")


@check("tolerance", kernel=True)
def test_outliers(subject: Subject) -> None:
    """A few columns far larger than the rest, as in real activations."""
    for bench in _benches(subject):
        for count in _counts(subject):
            # 6 is the usual threshold, where one half of a kernel may say > and the other >=.
            for columns, size in subject.some([(13, 60.0), (1, -8.0), (29, 2000.0), (3, 6.0)], 1):
                x = bench.normal(count, columns)
                x[::2, bench.normal(1, columns)[0].float().argsort()[:columns]] = size
                bench.verify(x, f"{columns} columns of {size:g}", wide=True)


@check("tolerance", kernel=True)
def test_extremes(subject: Subject) -> None:
    """Inputs beyond float16's range on both sides, and zeros."""
    for bench in _benches(subject):
        half = bench.spec.dtype == torch.float16
        # A backend that rounds rows may floor their scales, so it is spared the smallest inputs.
        tiny = [-15] if subject.backend.activation_bits else [-16, -60]
        for count in _counts(subject):
            for power in [10] if half else subject.some([17, 40], 1):
                bench.verify(bench.normal(count) * 2.0**power, f"input near 2**{power}", wide=True)
            for power in [-8] if half else tiny:
                bench.verify(bench.input(count) * 2.0**power, f"input scaled by 2**{power}")
            x = bench.normal(count)
            x[0, x.shape[1] // 3] = large = 6e4 if half else 1e5
            bench.verify(x, f"one input of {large:g}", wide=True)
            x = bench.input(count)
            x[::2] = 0
            x[:, 64:128] = 0
            bench.verify(x, "rows and blocks of zeros")


@check("tolerance", kernel=True)
def test_not_finite(subject: Subject) -> None:
    """NaN and inf reach the results of their own row, and no other row or later call."""
    for bench in _benches(subject):
        values = bench.weight.dequantize()
        for count in _counts(subject):
            x, row = bench.input(count), count // 2
            exact, bound = bench.expected(x)
            others = torch.arange(count) != row
            for bad, column in subject.some([(torch.nan, 5), (torch.inf, -1), (torch.nan, -2)], 2):
                spoiled = x.clone()
                spoiled[row, column] = bad
                y = bench.call(spoiled, f"{bad} at [{row}, {column}]")
                require(y.shape == exact.shape, f"the result has shape {list(y.shape)}")
                within(y.cpu()[others], exact[others], bound[others])
                hidden = int((y[row].isfinite() & (values[:, column] != 0)).sum())
                require(not hidden, f"{hidden} results of that row are finite: {bad} was lost")
            within(bench.call(x, "the call after a NaN"), exact, bound)


@check("tolerance", kernel=True)
def test_saturation(subject: Subject) -> None:
    """The largest codes times the largest inputs, of each sign: integer sums must not clip."""
    for spec in subject.some(subject.families(subject.pick(2048, 512), 16, dtypes=True), 2):
        top = (1 << spec.scheme.bits) - 1
        codes = torch.arange(spec.out_features).unsqueeze(1) % 2 * top
        for zero in [0] if spec.scheme.symmetric else [0, top]:
            bench = Bench(subject, spec, filled(spec, codes, zero))
            for count in _counts(subject):
                x = torch.full_like(bench.exact(count), 127 / 1024)
                x[1::2] *= -1
                x[2::3, 1::2] *= -1
                bench.verify(x, f"extreme codes and inputs, zero point {zero}")
            bench.verify(-x[:1], f"extreme codes and negative inputs, zero point {zero}")


@check("tolerance", kernel=True)
def test_long_sums(subject: Subject) -> None:
    """Thousands of terms of one sign, which a 16-bit running sum loses or overflows on."""
    specs = subject.families(subject.pick(16384, 2048), 16, limit=3, dtypes=True)
    for spec in subject.some(specs, 3):
        scheme = spec.scheme
        codes = samples.random_weight(spec, subject.seed).codes()
        sign = 1 << scheme.bits - 1
        positive = codes & sign - 1 if scheme.codebook in ("fp4", "e2m1", "e4m3") else codes | sign
        bench = Bench(subject, spec, filled(spec, positive, 1))
        for count in subject.pick((1, 9, 40), (1,)):
            bench.verify(bench.exact(count).abs(), "positive weights and inputs")
        bench.verify(bench.normal(2).abs() * 16, "sums of unscaled codes past 65504", wide=True)
        # The halves cancel, so the result fits float16 although the running sum does not.
        x = torch.full_like(bench.exact(2), 127)
        x[:, spec.in_features // 2 :] *= -1
        exact, bound = bench.expected(x, wide=True)
        if float(exact.abs().max()) < 3e4:
            # The bound takes partial sums to stay near the result. These reach half the total.
            peak = bench.expected(x.clamp(min=0))[0].abs()
            bound += 2.0**-24 * 2 * spec.in_features**0.5 * peak
            within(bench.call(x, "large sums that cancel"), exact, bound)


@check("tolerance", kernel=True)
def test_unusual_weights(subject: Subject) -> None:
    """Scales of each dtype and sign, zero points at both ends, and rows that are all zero."""
    for plain in _benches(subject):
        for what, weight in subject.some(list(variations(plain.weight, plain.spec).items()), 4):
            bench = Bench(subject, plain.spec, weight)
            for count in _counts(subject):
                bench.verify(bench.input(count), what)
