"""The optional methods of a backend. Each is checked only where it is overridden."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from qbackends import QuantLinear
from qbackends.interface import declined

from ..bench import Bench, gradient_is_right, identical, overlaps, within
from ..catalog import check
from ..interleave import together
from ..subject import DTYPES, Failure, Subject, require

_WIDTHS = (2, 6, 30, 64, 80, 128, 130, 576, 1026, 5120)


def _overrides(name: str) -> Callable[[type[QuantLinear]], bool]:
    return lambda backend: getattr(backend, name) is not getattr(QuantLinear, name)


@check("tolerance", when=_overrides("shortcut"))
def test_shortcut(subject: Subject) -> None:
    """It gives ``matmul``'s bits or passes, and never answers a bad input."""
    specs = subject.families(limit=3, dtypes=True) + subject.families(100, 37, limit=3)
    for spec in subject.some(specs, 2):
        bench, k = Bench(subject, spec), spec.in_features
        x = bench.normal(12)
        strided = (x[::2], x.T.contiguous().T, x[:1].expand(5, k), torch.cat([x, x], 1)[:, k:])
        for view in (x[0], x, x.view(3, 4, k), x.view(2, 2, 3, k), *strided):
            wanted, before = bench.call(view.reshape(-1, k)).clone(), view.clone()
            subject.case(f"{spec}, shortcut of {list(view.shape)} with strides {view.stride()}")
            if (y := bench.kernel.shortcut(view)) is not None:
                identical(y, wanted.reshape(*view.shape[:-1], -1), "matmul's result")
            identical(view, before, "the input before the call")
        for bad in (x[:, 1:], torch.cat([x, x], 1), x.int(), x[0, 0], x.to("meta")):
            subject.case(f"{spec}, shortcut of {bad.dtype} {list(bad.shape)} on {bad.device}")
            y = None
            with suppress(Exception):  # the core takes this for a pass
                y = bench.kernel.shortcut(bad)
            require(y is None, "it answered a bad input")


@check("tolerance", when=_overrides("input_gradient"))
def test_input_gradient(subject: Subject) -> None:
    """It gives dy times W as new memory, or passes, at odd sizes and for each dtype it takes."""
    specs = subject.families(dtypes=True) + subject.families(333, 37) + subject.families(1, 1)
    for turn, spec in enumerate(subject.some(specs, 3)):
        bench = Bench(subject, spec)
        for count in subject.pick((1, 9, 150), (3,)):
            dtype = DTYPES[turn % 3] if subject.backend.mixed_dtypes and count == 9 else spec.dtype
            dy = bench.normal(count, width=spec.out_features).to(dtype)
            subject.case(f"{spec}, input_gradient of {count} rows in {dtype}")
            before = dy.clone()
            if (dx := bench.kernel.input_gradient(dy)) is None:
                continue
            require(dx.dtype == dtype and not overlaps(dx, dy), f"the result is not a new {dtype}")
            identical(dy, before, "the input before the call")
            gradient_is_right(bench, dx, dy)
            kept = dx.clone()
            calls = [partial(bench.kernel.input_gradient, each) for each in (dy, -dy) * 2]
            for result in (dx, *together(calls)[::2]):
                identical(dy[:0] if result is None else result, kept, "the serial result")


@check("tolerance", when=_overrides("fused_matmuls"))
def test_fused_matmuls(subject: Subject) -> None:
    """It gives the bits of its separate steps or passes, and never answers a bad input."""
    specs = subject.families(limit=3, dtypes=True) + subject.families(100, 37, limit=3)
    for spec in subject.some(specs, 2):
        alike = [other for other in specs if replace(other, scheme=spec.scheme) == spec]
        narrow = replace(spec, out_features=spec.out_features // 2)
        alike += [narrow] if declined(subject.backend, narrow) is None else []
        own, *others = (Bench(subject, each) for each in (spec, *alike))
        x, times = own.normal(6).view(2, 3, 1, -1)
        norm, plus = (times[0, 0] + 1, 1e-5), own.call(times[:, 0]).clone()[:, None]
        for benches, *given in (
            ([own, others[-1], others[0]], x, norm, None, None),
            (others[::-1], x[:1], None, None, None),
            ([own], x, None, times, plus),
            ([own, own], x[::2], norm, times[::2], plus[::2]),
        ):
            _projection(subject, benches, *given)
        for bad in (x[..., 1:], x.int(), x[0, 0, 0], x.to("meta")):
            subject.case(f"{spec}, fused_matmuls of {bad.dtype} {list(bad.shape)} on {bad.device}")
            found = None
            with suppress(Exception):  # the core takes this for a pass
                found = subject.backend.fused_matmuls([own.kernel], bad)
            require(found is None, "it answered a bad input")


def _projection(
    subject: Subject,
    benches: list[Bench],
    x: Tensor,
    norm: tuple[Tensor, float] | None,
    times: Tensor | None,
    plus: Tensor | None,
) -> None:
    given = [t for t in (x, norm and norm[0], times, plus) if isinstance(t, Tensor)]
    before = [t.clone() for t in given]
    specs = " and ".join(str(bench.spec) for bench in benches)
    subject.case(f"{specs}, fused_matmuls of {list(x.shape)} with strides {x.stride()}")
    kernels = [bench.kernel for bench in benches]
    fused = partial(subject.backend.fused_matmuls, kernels, norm=norm, times=times, plus=plus)
    call, other = partial(fused, x), partial(fused, -x)
    if (first := call()) is None:
        return
    normed = x if norm is None else subject.backend.rms_norm(x, *norm)
    if normed is None:
        raise Failure("it took a norm that rms_norm passes on")
    rows = (normed if times is None else normed * times).flatten(0, 1)
    wanted = [bench.call(rows).clone()[:, None] for bench in benches]
    for results in (first, *together([call, other] * 2)[::2]):
        require(len(results or ()) == len(wanted), "it did not give a result for each kernel")
        for y, product in zip(results or (), wanted, strict=True):
            identical(y, product if plus is None else plus + product, "its separate steps' result")
            require(not any(overlaps(y, t) for t in given), "a result is not new memory")
    for tensor, old in zip(given, before, strict=True):
        identical(tensor, old, "the input before the call")


def _normal(subject: Subject, dtype: torch.dtype, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(subject.seed + subject.cases + sum(shape))
    return torch.randn(shape, generator=generator).to(subject.device, dtype)


def _step(subject: Subject, call: Callable[..., Tensor | None], x: Tensor, wanted: Tensor) -> None:
    """The core decides whether the last bit is torch's. Here it need only be near, and safe."""
    subject.case(f"{x.dtype} {list(x.shape)} with strides {x.stride()}")
    before, other = x.clone(), x.flip(0)
    if (y := call(x)) is None:
        return
    require(y.dtype == x.dtype and not overlaps(y, x), f"the result is not a new {x.dtype}")
    identical(x, before, "the input before the call")
    exact = wanted.cpu().double()
    within(
        y, exact, torch.full_like(exact, 8 * torch.finfo(x.dtype).eps * exact.abs().max().item())
    )
    kept = y.clone()
    for result in (y, *together([partial(call, t) for t in (x, other) * 2])[::2]):
        if result is not None:
            identical(result, kept, "the serial result")


@check("tolerance", when=_overrides("rms_norm"))
def test_rms_norm(subject: Subject) -> None:
    for dtype in DTYPES if subject.formats() else ():
        for width in subject.some(_WIDTHS, 2):
            x, weight = _normal(subject, dtype, 3, 5, width), _normal(subject, dtype, width)
            for view in (x, x[:1, :1] / 1024, x[:, ::2] * 300, x.transpose(0, 1)):
                wide = view.float()
                wanted = weight * (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt())
                _step(
                    subject, partial(_first, subject.backend.rms_norm, weight, 1e-6), view, wanted
                )


@check("tolerance", when=_overrides("rotate"))
def test_rotate(subject: Subject) -> None:
    for dtype in DTYPES if subject.formats() else ():
        for width in subject.some(_WIDTHS[:7], 2):
            x = _normal(subject, dtype, 2, 5, 3, 2 * width)[..., width:].transpose(1, 2)
            for view, batch in ((x, 1), (x, 2), (x.contiguous(), 2)):
                cos, sin = _normal(subject, dtype, 2, batch, 5, width)
                low, high = view.float().chunk(2, -1)
                wanted = view * cos.unsqueeze(1) + torch.cat([-high, low], -1) * sin.unsqueeze(1)
                _step(subject, partial(_first, subject.backend.rotate, cos, sin), view, wanted)


def _first(step: Callable[..., Tensor | None], a: object, b: object, x: Tensor) -> Tensor | None:
    return step(x, a, b)
