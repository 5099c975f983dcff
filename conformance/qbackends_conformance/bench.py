"""One layer on the test bench: every call is checked against the contract as well as the sum."""

from dataclasses import replace

import torch
from torch import Tensor

import qbackends
from qbackends import LayerSpec, QuantLinear, QuantWeight, samples, tolerance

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
