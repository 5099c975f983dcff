"""What is under test, the layers that it accepts, and the tally of one check."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby, product
from typing import Any, TypeVar, cast

import torch

from qbackends import LayerSpec, QuantLinear, Scheme
from qbackends.interface import declined

from .results import tally

T = TypeVar("T")

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_COMMON = ("int8", "int4-g64", "nf4", "int4-g32-sym", "int4-g128", "int8-g32", "int2-g32")
COMMON = tuple(map(Scheme.parse, _COMMON))
_GROUPS = (64, 128, 32, None, 16, 256, 24)
_LINEAR = [Scheme(*scheme) for scheme in product((4, 8, 2, 3), _GROUPS, (False, True))]
_TABLES = [Scheme(4, size, True, book) for size in (64, 128, 32, None) for book in ("nf4", "fp4")]
_WITH_FEATURES = (
    *("q4_k", "q6_k", "fp8", "nvfp4", "mxfp4", "iq4_xs", "q5_1", "q2_k", "q3_k", "q5_k", "q5_0"),
    *("int5-g128", "int6-g128", "int6-g24", "int4-g64-offset", "int8-g64-offset"),
    *("iq4_nl", "e2m1-g32", "e4m3-g128"),
)
SCHEMES = tuple(dict.fromkeys([*COMMON, *_LINEAR, *_TABLES, *map(Scheme.parse, _WITH_FEATURES)]))
_STEPS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)


class Failure(AssertionError):
    """The subject is wrong. The message says what differed."""


def require(condition: object, message: str) -> None:
    __tracebackhide__ = True
    if not condition:
        raise Failure(message)


@dataclass(kw_only=True, repr=False)
class Tally:
    """What one check has run, and what its subject declined."""

    full: bool = False
    seed: int = 0
    heartbeat: Callable[[str, float], None] = lambda case, patience: None
    current: str = ""
    cases: int = 0
    declined: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<at {self.current}>"

    @property
    def is_slow(self) -> bool:
        return self.full

    def doing(self, text: str, patience: float = 1) -> None:
        """Name the work in hand, for a failure to quote. It may take ``patience`` timeouts."""
        self.current = text
        self.heartbeat(text, patience * (5 if self.is_slow else 1))

    def case(self, text: str, patience: float = 1) -> None:
        """Count a case that is about to run the subject."""
        self.cases += 1
        self.doing(text, patience)

    def takes(self, refusal: object) -> bool:
        """Whether the subject's answer is None. Any other must be a reason, which is kept."""
        if refusal is not None:
            is_reason = isinstance(refusal, str) and refusal.strip()
            require(is_reason, f"it answered {refusal!r}, which is neither None nor a reason")
            tally(self.declined, str(refusal))
        return refusal is None


@dataclass(repr=False)
class Part(Tally):
    """A format or a method. ``samples`` are checkpoints that the user has named."""

    part: Any
    device: torch.device
    samples: Sequence[str] = ()

    def __post_init__(self) -> None:
        self._generator = torch.Generator().manual_seed(self.seed)

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device)


@dataclass(repr=False)
class Subject(Tally):
    """A backend on a device.

    Interpreted kernels are some thousand times slower, so for them ``pick`` and ``some`` choose
    less work.
    """

    backend: type[QuantLinear]
    device: torch.device
    variant: bool = False
    """This is another code path of a backend that has had the whole suite."""

    @property
    def is_slow(self) -> bool:
        return self.full or self.backend.interpreted or self.device.type != "cpu"

    def pick(self, usual: T, interpreted: T, full: T | None = None) -> T:
        if self.backend.interpreted:
            return interpreted
        return full if self.full and full is not None else usual

    def some(self, items: Sequence[T], interpreted: int) -> list[T]:
        """All of ``items``; when interpreted, only so many, evenly spread."""
        count = interpreted * (3 if self.full else 1)
        if not self.backend.interpreted or len(items) <= count:
            return list(items)
        return [items[i * (len(items) - 1) // max(count - 1, 1)] for i in range(count)]

    def accepts(self, spec: LayerSpec) -> bool:
        """Ask the backend, and keep its reason if it declines."""
        return self.takes(declined(self.backend, spec))

    def formats(self) -> list[LayerSpec]:
        """A small accepted layer for each scheme and dtype that has one.

        On a card each may need compiling, so without ``full`` the rarer schemes get one dtype each.
        """
        found = list(_formats(cast(type, self.backend), self.device))
        if self.full or self.device.type == "cpu":
            return found
        typed = [list(specs) for _, specs in groupby(found, lambda spec: spec.scheme)]
        return [
            spec
            for turn, specs in enumerate(typed)
            for spec in (specs if specs[0].scheme in COMMON else [specs[turn % len(specs)]])
        ]

    def near(self, spec: LayerSpec, inputs: int, outputs: int) -> LayerSpec:
        """The accepted layer like ``spec`` that is next above these sizes, or else ``spec``."""
        return _near(cast(type, self.backend), resized(spec, inputs, outputs)) or spec

    def families(
        self,
        inputs: int = 128,
        outputs: int = 48,
        *,
        limit: int | None = None,
        dtypes: bool = False,
    ) -> list[LayerSpec]:
        """Accepted layers of about these sizes, one for each kind of scheme.

        They are in the widest dtype accepted, or with ``dtypes`` in each one. Sizes grow until
        the backend accepts them, so that one which needs whole tiles is still tested.
        """
        formats = self.formats()
        if not formats:
            for scheme in COMMON:
                self.accepts(LayerSpec(scheme, inputs, outputs, self.device, DTYPES[0]))
        schemes: list[Scheme] = []
        for scheme in dict.fromkeys(spec.scheme for spec in formats):
            if scheme in COMMON or _kind(scheme) not in map(_kind, schemes):
                schemes.append(scheme)
        if self.backend.interpreted:
            limit = min(limit or 2, 2)
        elif self.full:
            limit = None
        specs: list[LayerSpec] = []
        for scheme in schemes[:limit]:
            accepted = [spec for spec in formats if spec.scheme == scheme]
            specs += [self.near(spec, inputs, outputs) for spec in accepted[: 3 if dtypes else 1]]
        return specs


def _kind(scheme: Scheme) -> tuple[object, ...]:
    """Schemes of one kind tend to share a kernel."""
    return scheme.bits, scheme.codebook, scheme.offsets and scheme.bits in (4, 8)


def resized(spec: LayerSpec, inputs: int, outputs: int) -> LayerSpec:
    return LayerSpec(spec.scheme, inputs, outputs, spec.device, spec.dtype)


@cache
def _formats(backend: type[QuantLinear], device: torch.device) -> tuple[LayerSpec, ...]:
    specs = (LayerSpec(s, 64, 16, device, dtype) for s in SCHEMES for dtype in DTYPES)
    return tuple(found for spec in specs if (found := _near(cast(type, backend), spec)))


@cache
def _near(backend: type[QuantLinear], spec: LayerSpec) -> LayerSpec | None:
    widths = {-(-spec.in_features // step) * step for step in (*_STEPS, 24)}
    heights = {-(-spec.out_features // step) * step for step in _STEPS}
    for sizes in sorted(product(widths, heights), key=lambda sizes: (sizes[0] * sizes[1], sizes)):
        if declined(backend, candidate := resized(spec, *sizes)) is None:
            return candidate
    return None
