"""One layer on the test bench: every call is checked against the contract as well as the sum."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import qbackends
from qbackends import LayerSpec, QuantLinear, QuantWeight, bitpack, samples, tolerance

from .subject import Failure, Subject, require

_GUARD = 64
"""NaNs on each side of an input: a whole number of cache lines, and wider than any vector."""


class Bench:
    """A weight, and the backend's kernel built on a copy of it."""

    def __init__(
        self, subject: Subject, spec: LayerSpec, weight: QuantWeight | None = None, seed: int = 0
    ) -> None:
        self.subject, self.spec = subject, spec
        self.seed = 1000 * subject.seed + seed + spec.in_features + spec.out_features
        self.weight = weight or samples.random_weight(spec, self.seed)
        subject.doing(f"{spec}, at construction")
        given = copied(self.weight)
        self.kernel = subject.backend(given, spec)
        for name, tensor in self.weight.tensors().items():
            require(same(tensor, getattr(given, name)), f"construction wrote to weight.{name}")

    def fresh(self) -> QuantLinear:
        """Another kernel for the same weight, never called."""
        return self.subject.backend(copied(self.weight), self.spec)

    def linear(self, bias: Tensor | None = None) -> qbackends.Linear:
        """The whole module. Its backend is strict, so a failure raises instead of falling back."""
        self.subject.doing(f"{self.spec}, building a Linear")
        backend, dtype = self.subject.backend, self.spec.dtype
        return qbackends.Linear(copied(self.weight), bias, backend=backend, dtype=dtype)

    def normal(self, rows: int, seed: int = 0, width: int | None = None) -> Tensor:
        """Standard normal [rows, in]."""
        generator = torch.Generator().manual_seed(self.seed + 7919 * seed + rows)
        x = torch.randn(rows, width or self.spec.in_features, generator=generator)
        return x.to(self.spec.device, self.spec.dtype)

    def exact(self, rows: int, seed: int = 0) -> Tensor:
        """[rows, in] that 8 bits hold exactly, with neighbouring rows on different scales."""
        x = samples.exact_input(self.spec, rows, self.seed + 7919 * seed + rows)
        x[1::3] *= 2
        x[2::3] *= 0.5
        return x

    def input(self, rows: int, seed: int = 0) -> Tensor:
        """The most searching input for which the tight bound holds."""
        rounds = self.subject.backend.activation_bits is not None
        return self.exact(rows, seed) if rounds else self.normal(rows, seed)

    def call(self, x: Tensor, what: str = "", offset: int = 0) -> Tensor:
        """``matmul`` on a copy of ``x`` that lies between NaNs, ``offset`` values off alignment."""
        self.subject.case(", ".join(filter(None, [str(self.spec), f"{len(x)} rows", what])))
        fenced = x.new_full((x.numel() + 2 * _GUARD + offset,), torch.nan)
        inside = fenced[_GUARD + offset : -_GUARD].view(x.shape).copy_(x)
        before, version = fenced.clone(), fenced._version
        y = self.kernel.matmul(inside)
        require(isinstance(y, Tensor), f"matmul returned {type(y).__name__}, not a tensor")
        require(same(fenced, before), "matmul wrote to its input, or next to it")
        require(
            fenced._version == version or self.subject.backend.interpreted,
            "matmul wrote to its input and put it back, but another thread may be reading it",
        )
        require(y.dtype == x.dtype, f"the result is {y.dtype}, but the input is {x.dtype}")
        require(y.device == x.device, f"the result is on {y.device}, not {x.device}")
        require(not overlaps(y, fenced), "the result shares memory with the input")
        return y

    def expected(self, x: Tensor, *, wide: bool = False) -> tuple[Tensor, Tensor]:
        """The exact product and its bound. ``wide`` allows for rounding x, if that is declared."""
        bits = self.subject.backend.activation_bits if wide else None
        return tolerance.expected(x, self.weight, bits)

    def compare(self, y: Tensor, x: Tensor, *, wide: bool = False) -> None:
        within(y, *self.expected(x, wide=wide))

    def verify(self, x: Tensor, what: str = "", *, wide: bool = False) -> Tensor:
        y = self.call(x, what)
        self.compare(y, x, wide=wide)
        return y


def within(result: Tensor, exact: Tensor, bound: Tensor) -> None:
    __tracebackhide__ = True
    if problem := tolerance.mismatch(result, exact, bound):
        raise Failure(problem)


def copied(weight: QuantWeight) -> QuantWeight:
    return QuantWeight(
        weight.scheme, weight.in_features, **{k: v.clone() for k, v in weight.tensors().items()}
    )


def rescaled(weight: QuantWeight, factor: Tensor | float) -> QuantWeight:
    """``weight`` with its scales and offsets multiplied, in float32."""
    if isinstance(factor, Tensor):
        factor = factor.to(weight.device)
    offsets = None if weight.offsets is None else weight.offsets.float() * factor
    return replace(weight, scales=weight.scales.float() * factor, offsets=offsets)


def same(a: Tensor, b: Tensor) -> bool:
    """Equal bit for bit, so that NaN equals NaN."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    kind = {2: torch.int16, 4: torch.int32, 8: torch.int64}.get(a.element_size(), a.dtype)
    return torch.equal(a.detach().view(kind), b.detach().view(kind))


def identical(result: Tensor, wanted: Tensor, twin: str) -> None:
    """Fail, saying how, unless ``result`` has the values of ``wanted``, which is ``twin``."""
    __tracebackhide__ = True
    if same(result, wanted):
        return
    require(
        (result.shape, result.dtype) == (wanted.shape, wanted.dtype),
        f"the result is {result.dtype} {list(result.shape)}, but {twin} is "
        f"{wanted.dtype} {list(wanted.shape)}",
    )
    wrong = (result != wanted).nonzero()
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise Failure(
            f"{len(wrong)} of {result.numel()} values differ from {twin}: at {list(at)} it gave "
            f"{result[at].item():.9g}, not {wanted[at].item():.9g}"
        )


def raw_bytes(tensor: Tensor) -> Tensor:
    """The whole of a tensor's storage, as uint8."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def overlaps(a: Tensor, b: Tensor) -> bool:
    first, second = a.untyped_storage(), b.untyped_storage()
    start, other = first.data_ptr(), second.data_ptr()
    return start < other + second.nbytes() and other < start + first.nbytes()


def unpacks_to(kernel: QuantLinear, weight: QuantWeight) -> None:
    """Scales may come back in another dtype, but with the same values."""
    back = kernel.unpack()
    require(isinstance(back, QuantWeight), f"unpack returned {type(back).__name__}")
    described = [(w.scheme, w.in_features, w.out_features, w.device) for w in (back, weight)]
    require(described[0] == described[1] and back.perm is None, f"unpack returned {back!r}")
    identical(back.codes(), weight.codes(), "the codes that it was given")
    identical(back.packed, weight.packed, "the packed words that it was given")
    identical(back.scales.float(), weight.scales.float(), "the scales that it was given")
    if back.zeros is not None and weight.zeros is not None:
        identical(back.zeros, weight.zeros, "the zero points that it was given")
    for name in weight.tensors().keys() & {"offsets", "multipliers", "offset_multipliers"}:
        pair = (getattr(each, name) for each in (back, weight))
        ours, theirs = (t.float() if t.is_floating_point() else t for t in pair)
        identical(ours, theirs, f"the {name} that it was given")


def gradient_is_right(bench: Bench, dx: Tensor | None, dy: Tensor) -> None:
    require(dx is not None, "the input got no gradient")
    assert dx is not None
    dy, values = dy.cpu().double(), bench.weight.dequantize().cpu().double()
    rounding = max(torch.finfo(dx.dtype).eps, 2.0**-16)
    within(dx, dy @ values, rounding * (dy.abs() @ values.abs()))


def with_outliers(bench: Bench, rows: int, columns: int, seed: int) -> Tensor:
    """Normal input with so many outlier columns, which differ from seed to seed."""
    x = bench.normal(rows, seed)
    x[:, bench.normal(1, seed)[0].float().argsort()[:columns]] *= 8
    x[0, bench.normal(1, seed)[0].float().argsort()[:columns]] = 20
    return x


def on(
    kernel: Callable[[], QuantLinear], a: Tensor, b: Tensor
) -> tuple[Callable[[], Tensor], Callable[[], Tensor]]:
    """Two calls on one kernel. They share an input only if ``a`` is ``b``."""
    matmul, first = kernel().matmul, a.clone()
    return partial(matmul, first), partial(matmul, first if a is b else b.clone())


def variations(weight: QuantWeight, spec: LayerSpec) -> dict[str, QuantWeight]:
    """Legal weights that a quantizer seldom makes, but that checkpoints hold."""
    scales, scheme = weight.scales, spec.scheme
    index = torch.arange(scales.numel()).view(scales.shape)
    holes = (index % 3 != 1) & (torch.arange(len(scales)).unsqueeze(1) % 5 != 0)
    found = {
        "float32 scales": rescaled(weight, 1 + (index % 13 + 1) / 4099),
        "float16 scales": replace(weight, scales=scales.half()),
        "bfloat16 scales": replace(weight, scales=scales.bfloat16()),
        "negative scales": replace(weight, scales=scales * (1 - index % 3 // 2 * 2).to(scales)),
        "scales of 1 to 1000 times": rescaled(weight, 10.0 ** (index % 4 - 1)),
        "zero scales": replace(weight, scales=scales * holes.to(scales)),
        "small scales": rescaled(weight, 1.37e-3),
    }
    if spec.dtype != torch.float16:
        found["scales below float16's range"] = rescaled(weight, 1e-9)
        found["scales above float16's range"] = rescaled(weight, 1e9)
    if weight.zeros is not None:
        ends = index % 2 * ((1 << scheme.bits) - 1)
        found["zero points at both ends"] = replace(weight, zeros=ends.to(weight.zeros))
    if weight.offsets is not None:
        found["offsets of both signs, in bfloat16"] = replace(
            weight, offsets=(weight.offsets * (1 - index % 2 * 2).to(scales)).bfloat16()
        )
    if not scheme.codebook:
        middle = 1 << scheme.bits - 1
        found["weights that are all zero"] = filled(spec, torch.tensor(middle), middle)
    return found


def filled(spec: LayerSpec, codes: Tensor, zero: int) -> QuantWeight:
    """A weight with these codes, broadcast to [out, in], and one zero point throughout."""
    weight = samples.random_weight(spec)
    codes = codes.expand(spec.out_features, spec.in_features).to(spec.device)
    zeros = None if weight.zeros is None else torch.full_like(weight.zeros, zero)
    if spec.scheme.codebook == "e4m3":
        codes = torch.where((codes & 127) == 127, codes - 1, codes)  # the largest that is not NaN
    return replace(weight, packed=bitpack.pack(codes, spec.scheme.bits), zeros=zeros)
